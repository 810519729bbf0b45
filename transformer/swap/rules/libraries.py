"""The attention functions of flash-attn 2, xFormers and FlexAttention, on our kernels."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention import flash
from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.kernels.attention.masks import PreparedMask, prepare_mask
from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.runtime.fallback import kernels_serve, report_route, warn_fallback
from fusedformer.kernels.runtime.torch_compat import version_of
from fusedformer.transformer.swap.reader.bytecode import names_in, outer_values, package_of
from fusedformer.transformer.swap.reader.symbols import is_plain

_XFORMERS = ("xformers", "mslk")  # Its attention has moved to the second.
PACKAGES = ("torch", "flash_attn", *_XFORMERS)


def replacement_for(original: Any, backend: Backend) -> Callable[..., Any] | None:
    """What to call in place of a library's attention function. None for anything else."""
    function = original
    if not isinstance(function, FunctionType):
        return None
    if function.__globals__.get("__name__") == "torch._dynamo.eval_frame":  # It is compiled.
        function = getattr(function, "__wrapped__", None)
    ours = _counterpart(function, backend) if isinstance(function, FunctionType) else None
    if ours is None:
        return None
    title, names = function.__name__, list(inspect.signature(function).parameters)
    if not set(names) <= inspect.signature(ours).parameters.keys():  # A later version.
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(names[0])
        if isinstance(x, Tensor) and len(args) <= len(names) and kernels_serve(x):
            try:
                out = ours(**dict(zip(names, args, strict=False)), **kwargs)
            except (ValueError, TypeError):
                out = "these arguments"
            if isinstance(out, str):
                warn_fallback(f"swapped {title}: the kernels do not take {out}")
            elif out is not None:
                return out
        return original(*args, **kwargs)

    return call


def _counterpart(function: FunctionType, backend: Backend) -> Callable[..., Any] | None:
    """It returns the result, or what the kernels do not take, or None to pass the call on."""
    package, name = package_of(function), function.__code__.co_name
    # Before it had windows, flash-attn aligned causal masks in another way.
    if package == "flash_attn" and "window_size" in function.__code__.co_varnames:
        return getattr(flash, name, None) if name.startswith("flash_attn_") else None
    if package in _XFORMERS and name == "memory_efficient_attention":
        return functools.partial(_xformers, backend)
    return _flex if (package, name) == ("torch", "flex_attention") else None


# By the class of xFormers' bias: whether the sequences are packed, and how it is causal.
_BIASES: dict[str, tuple[bool, Any]] = {
    "LowerTriangularMask": (False, "top_left"),
    "LowerTriangularFromBottomRightMask": (False, "bottom_right"),
    "BlockDiagonalMask": (True, None),
    "BlockDiagonalCausalMask": (True, "top_left"),
    "BlockDiagonalCausalFromBottomRightMask": (True, "bottom_right"),
}


def _xformers(
    backend: Backend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor | str:
    """The operands are `[B, L, D]`, `[B, L, H, D]` or `[B, L, groups, H, D]`."""
    kind = type(attn_bias)
    is_dense = attn_bias is None or kind in (Tensor, torch.nn.Parameter)
    if not is_dense and not (package_of(kind) in _XFORMERS and kind.__name__ in _BIASES):
        return f"a {kind.__name__}"
    if output_dtype not in (None, query.dtype):
        return "an `output_dtype`"
    packed, align = _BIASES.get(kind.__name__, (False, None))
    options: dict[str, Any] = {"causal": align is not None, "scale": scale, "dropout_p": p}
    q, k, v = (x[:, :, None] if x.ndim == 3 else x.flatten(2, -2) for x in (query, key, value))
    if packed:
        sides = attn_bias.q_seqinfo, attn_bias.k_seqinfo
        sequences = [x.seqstart.to(q.device) for x in sides] + [x.max_seqlen for x in sides]
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        out = varlen_attention(q, k, v, *sequences, align=align, **options)
    else:
        if is_dense and attn_bias is not None:
            options["bias"] = (
                attn_bias[:, None] if attn_bias.ndim == 3 else attn_bias.flatten(1, -3)
            )
        options["q_offset"] = k.shape[1] - q.shape[1] if align == "bottom_right" else 0
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = routed_attention(q, k, v, backend=backend, **options).transpose(1, 2)
    return out.contiguous().view(*query.shape[:-1], value.shape[-1])


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    return_aux: Any = None,
) -> Tensor | str | None:
    if score_mod is not None or return_lse or return_aux is not None:
        return "a `score_mod`, `return_lse` or `return_aux`"
    if block_mask is None:
        return attention(query, key, value, scale=scale)
    if torch.compiler.is_compiling() or (
        query.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        report_route("pytorch", "a BlockMask cannot be read in compiled or captured code")
        return None
    return attention(query, key, value, scale=scale, mask=prepared_block_mask(block_mask, query))


_prepared: weakref.WeakKeyDictionary[Any, tuple[Any, PreparedMask]] = weakref.WeakKeyDictionary()
_BLOCK_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def prepared_block_mask(block_mask: Any, query: Tensor) -> PreparedMask:
    """`prepare_mask`, done again only when something that the `mask_mod` reads has changed."""
    lists = [getattr(block_mask, name) for name in _BLOCK_LISTS]
    state = (query.shape[:2], [_Version(x) for x in lists], _state(block_mask.mask_mod, set(), 0))
    if block_mask not in _prepared or _prepared[block_mask][0] != state:
        # Flex gives `mask_mod` the real sample and head, also where they share their blocks.
        whole = copy.copy(block_mask)
        sizes = _sizes_that_matter(block_mask.mask_mod, query)
        for name, x in zip(_BLOCK_LISTS, lists, strict=True):
            setattr(whole, name, None if x is None else x.expand(*sizes, *x.shape[2:]))
        _prepared[block_mask] = state, prepare_mask(whole)
    return _prepared[block_mask][1]


def _sizes_that_matter(mask_mod: Any, query: Tensor) -> list[int]:
    """The batch size and the head count, with -1 for one on which `mask_mod` does not depend."""
    zeros = query.new_zeros(2, dtype=torch.int64)
    try:
        shape = mask_mod(zeros[:, None], zeros[None], zeros[:1, None], zeros[:1, None]).shape
    except (RuntimeError, IndexError):  # It only takes single indices.
        shape = None
    shape = {(): (1, 1), None: (2, 2)}.get(shape, shape)
    return [
        size if varies != 1 else -1 for size, varies in zip(query.shape, shape[:2], strict=False)
    ]


class _Version:
    """Equal for the same object with, if it is a tensor, no write in between."""

    def __init__(self, value: Any) -> None:
        self.value, self.version = value, version_of(value) if isinstance(value, Tensor) else 0

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is _Version and self.value is other.value and self.version == other.version
        )


_DEEPEST = 12


def _state(value: Any, names: set[str], depth: int) -> Any:
    """All that code with these `names` can read through `value`. If unknown, equal to nothing."""
    if is_plain(value):
        return value
    if isinstance(value, Tensor):
        return object() if value.is_inference() else _Version(value)
    if isinstance(value, ModuleType) or inspect.isbuiltin(value):
        return _Version(value)
    if isinstance(value, FunctionType):
        parts, names = outer_values(value), names | names_in(value)
    elif isinstance(value, MethodType):
        parts, names = [value.__func__, value.__self__], names | names_in(value.__func__)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
        names = names | names_in(value.func)
    elif isinstance(value, tuple | list):
        parts = list(value)
    elif hasattr(value, "__dict__") and not callable(value):
        parts = [getattr(value, name, None) for name in sorted(names)]
    else:
        return object()
    if depth == _DEEPEST:
        return object()
    return [getattr(value, "__code__", None), *(_state(each, names, depth + 1) for each in parts)]
