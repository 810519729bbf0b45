"""What PyTorch's functions and tensor methods mean. One that is not here cannot be read."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fusedformer.transformer.swap.reader import layout
from fusedformer.transformer.swap.reader.algebra import Expr, atom, broadcast

# A finite score so low that softmax hides it, unless the whole row is like that.
HIDDEN_SCORE = -1e9
LOWEST = atom("finfo.min")


def _elementwise(op: str, x: Expr, *others: Any) -> Expr:
    return atom(op, x, *others, shape=x.shape)


def _reduction(op: str, x: Expr, dim: Any, keepdim: bool, *options: Any) -> Any:
    dims = {layout.axis(x, each) for each in (dim if isinstance(dim, tuple) else [dim])}
    shape = tuple(1 if i in dims else n for i, n in enumerate(x.dims))
    reduced = atom(op, x, frozenset(dims), *options, shape=shape)
    if keepdim:
        return reduced
    return layout.reshape(reduced, tuple(n for i, n in enumerate(x.dims) if i not in dims))


def _mean(x: Expr, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Any:
    return _reduction("mean", x, axis if dim is None else dim, keepdim)


def _var(
    x: Expr, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    correction = int(unbiased) if correction is None else correction
    if correction:
        return _reduction("var", x, dim, keepdim, correction)
    return _mean((x - _mean(x, dim, True)) ** 2, dim, keepdim)


def _trailing(normalized_shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(range(-len(normalized_shape), 0))


def _rms_norm(x: Expr, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    out = x * (_mean(x**2, _trailing(normalized_shape), True) + eps) ** -0.5
    return out if weight is None else out * weight


def _layer_norm(
    x: Expr, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    out = _rms_norm(x - _mean(x, _trailing(normalized_shape), True), normalized_shape, weight, eps)
    return out if bias is None else out + bias


def _gelu(x: Expr, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + _elementwise("tanh", (x + 0.044715 * x**3) * math.sqrt(2 / math.pi)))
    return x / 2 * (1 + _elementwise("erf", x / math.sqrt(2)))


def _matmul(a: Expr, b: Expr) -> Any:
    (f, a), (g, b) = a.split_factor(), b.split_factor()
    batches = [atom("batch", shape=x.dims[:-2]) for x in (a, b)]
    shape = (*(broadcast(*batches) or ()), a.dims[-2], b.dims[-1])
    return f * g * atom("matmul", a, b, shape=shape)


def _cast(x: Expr, *args: Any, **kwargs: Any) -> Expr:
    return _elementwise("cast", x, *args, *kwargs.values())


def _promote_types(*dtypes: Any) -> Expr:
    return atom("promoted", frozenset(dtypes))


def _softmax(x: Expr, dim: int, *, dtype: Any = None) -> Expr:
    # Subtracting each row's maximum is the first thing that softmax does itself.
    for product, factor in x.terms.items():
        rest = Expr({p: f for p, f in x.terms.items() if p != product}, x.shape)
        if factor == -1 and _reduction("max", rest, dim, True).terms == {product: 1}:
            x = rest
            break
    out = _elementwise("softmax", x, layout.axis(x, dim))
    return out if dtype is None else _cast(out, dtype)


def _masked_fill(x: Expr, mask: Expr, value: Any) -> Expr:
    hides = isinstance(value, int | float) and -math.inf < value <= HIDDEN_SCORE
    return _elementwise("masked_fill", x, mask, LOWEST if hides else value)


def _equals(x: Expr, other: Any) -> Any:
    if reshaped := x.operands_of("reshape"):
        return layout.reshape(_equals(reshaped[0], other), x.dims)
    return _elementwise("==", x, other)


def _dropout(x: Expr, p: Any = 0.5, training: bool = True) -> Expr:
    return _elementwise("dropout", x, p) if training else x


def _size(x: Expr, dim: int | None = None) -> Any:
    return x.dims if dim is None else x.dims[dim]


# These allocate their results.
COMPUTING: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "neg": operator.neg,
    "pow": operator.pow,
    "square": lambda x: x**2,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: x**-1,
    **{op: functools.partial(_elementwise, op) for op in ("relu", "sigmoid", "tanh", "erf")},
    "silu": lambda x: x * _elementwise("sigmoid", x),
    "gelu": _gelu,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **kwargs: _var(*args, **kwargs) ** 0.5,
    "max": lambda x, dim, keepdim=False: (_reduction("max", x, dim, keepdim),),
    "logsumexp": lambda x, dim, keepdim=False: _reduction("logsumexp", x, dim, keepdim),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "matmul": _matmul,
    "softmax": _softmax,
    "masked_fill": _masked_fill,
    "eq": _equals,
}
# These may return their operand, or a view of it.
ALIASING: dict[str, Callable[..., Any]] = {
    "to": _cast,
    "type": _cast,
    "type_as": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "contiguous": lambda x: x,
    "detach": functools.partial(_elementwise, "detach"),
    "dropout": _dropout,
    "view": layout.reshape,
    "reshape": layout.reshape,
    "unsqueeze": layout.unsqueeze,
    "flatten": layout.flatten,
    "unflatten": layout.unflatten,
    "permute": layout.permute,
    "transpose": layout.transpose,
    "expand": layout.expand,
    "repeat_interleave": layout.repeat_interleave,
    "getitem": layout.getitem,
    "view_as_complex": lambda x: atom("complex", x, shape=x.dims[:-1]),
    "view_as_real": lambda x: atom("real", x, shape=(*x.dims, 2)),
    "promote_types": _promote_types,
    "unbind": layout.unbind,
    "split": layout.split,
    "chunk": layout.chunk,
    "cat": layout.cat,
    "concat": layout.cat,
    "stack": layout.stack,
}
MEANINGS = {**COMPUTING, **ALIASING, "size": _size, "dim": lambda x: len(x.dims)}
