"""What rewritten statements call. `owner` is the layer, and a name is one of its children's."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import Dropout, Linear
from torch.nn import functional as F

from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from fusedformer.kernels.runtime.backend import autocast_dtype, expects_kernels
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import bare_child, own_children, own_parameters
from fusedformer.transformer.fused.guard import is_stock
from fusedformer.transformer.fused.linears import STOCK_LINEAR, joined_affine
from fusedformer.transformer.fused.norm import Norm, call_in_pytorch, is_left_to_pytorch, norm_of
from fusedformer.transformer.fused.residual import add_then_norm, can_fuse
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.swap.reader.objects import is_linear
from fusedformer.transformer.swap.reader.reading import MAX_RANK

__all__ = [
    "add_norm",
    "call",
    "call_unless",
    "direct",
    "head_norms",
    "norm_rope",
    "project",
    "sparing",
]

_DROPOUT_FORWARD, _DROPOUT = (
    function if is_stock(function, name) else None
    for function, name in ((Dropout.forward, "Dropout.forward"), (F.dropout, "dropout"))
)


def direct(owner: nn.Module, name: str) -> Any:
    """What to call in place of `owner.name`."""
    child = bare_child(owner, name)
    return getattr(owner, name) if child is None else child.forward


def call(owner: nn.Module, name: str, x: Any) -> Any:
    """`owner.name(x)`."""
    if recompute.offers and recompute.is_offered(x) and is_linear(layer := getattr(owner, name)):
        return recompute.sparingly([x], layer, x)
    child = bare_child(owner, name)
    if child is None:
        return getattr(owner, name)(x)
    forward = type(child).forward
    if forward is STOCK_LINEAR and type(child) is Linear:
        parameters = own_parameters(child)
        if "weight" in parameters and "bias" in parameters:
            return F.linear(x, parameters["weight"], parameters["bias"])
    elif forward is _DROPOUT_FORWARD and F.dropout is _DROPOUT and type(x) is Tensor:
        return child.forward(x) if child.training and child.p else x
    return child.forward(x)


def call_unless(owner: nn.Module, name: str, x: Any, delayed: object) -> Any:
    """The same, unless `norm_rope` is going to see to it."""
    return x if delayed else call(owner, name, x)


def add_norm(owner: nn.Module, name: str, a: Any, b: Any) -> tuple[Any, Any]:
    """`(owner.name(a + b), a + b)`."""
    norm = own_children(owner).get(name)
    is_plain = type(a) is Tensor is type(b) and expects_kernels(a)
    if is_plain and norm is not None and name not in owner.__dict__:
        if is_left_to_pytorch(norm, a):
            total = a + b
            return call_in_pytorch(norm, total), total
        # The sum has the strides of its terms, and the kernel's results are dense.
        if a.dim() <= MAX_RANK and a.is_contiguous() and b.is_contiguous():
            return add_then_norm(norm, a, b)
    total = a + b
    return getattr(owner, name)(total), total


def project(owner: nn.Module, names: tuple[str, ...], x: Any, *shape: Any) -> Any:
    """Each `layer(x).view(*shape).transpose(1, 2)`, from one product. None if that is not to be."""
    match shape[0] if len(shape) == 1 else shape:
        case (batch, length, count, head_dim) if type(x) is Tensor and expects_kernels(x):
            are_ints = type(batch) is type(length) is type(count) is type(head_dim) is int
            if not are_ints or head_dim <= 0 or x.is_nested or x.shape[:-1] != (batch, length):
                return None
        case _:
            return None
    if not owner.__dict__.keys().isdisjoint(names):
        return None
    affine = joined_affine(x, [*map(own_children(owner).get, names)])
    if affine is None:
        return None
    weight, bias, widths = affine
    heads = []
    for width in widths:
        if width % head_dim or not (count == -1 or count * head_dim == width):
            return None
        heads.append(width // head_dim)
    # These slices may be modified in place. That is safe, because nobody else holds the whole.
    joined = F.linear(x.flatten(0, 1), weight, bias).view(batch, length, sum(heads), head_dim)
    if not joined.requires_grad:
        return joined.transpose(1, 2).unsafe_split_with_sizes(heads, 1)
    # This way round, the gradients are put together in the order that the product needs.
    return [part.transpose(1, 2) for part in joined.unsafe_split_with_sizes(heads, 2)]


def head_norms(owner: nn.Module, names: tuple[str, str]) -> tuple[Norm, Norm] | None:
    """The norms of q and k, if they differ only in weight, and nobody could tell when they run."""
    children = own_children(owner)
    if any(children.get(name) is None or name in owner.__dict__ for name in names):
        return None
    first, second = norm_of(children[names[0]]), norm_of(children[names[1]])
    if first is None or second is None or first.weight is None or second.weight is None:
        return None
    alike = first.eps == second.eps and first.weight_offset == second.weight_offset
    is_rms = first.kind == second.kind == "rms" and first.weight.ndim == second.weight.ndim == 1
    return (first, second) if alike and is_rms else None


def norm_rope(
    norms: tuple[Norm, Norm] | None,
    transposed: bool,
    rotate: Any,
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
) -> Any:
    """`rotate` of q and k, after the `norms` that they still lack.

    If `transposed`, the code had the norms before it exchanged axes 1 and 2.
    """
    if norms is None:
        return rotate(q, k, cos, sin)
    if (rotated := _fused_norm_rope(*norms, rotate, q, k, cos, sin)) is not None:
        return rotated
    if transposed:
        q, k = (
            n.module(x.transpose(1, 2)).transpose(1, 2) for n, x in zip(norms, (q, k), strict=True)
        )
    else:
        q, k = norms[0].module(q), norms[1].module(k)
    return rotate(q, k, cos, sin)


def _fused_norm_rope(q_norm: Norm, k_norm: Norm, rotate: Any, *tensors: Any) -> Any:
    q, k, cos, sin = tensors
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and expects_kernels(q)):
        return None
    pairs = getattr(rotate, "pairs_halves", None)  # Only a swapped rotation has this.
    per_feature = None if pairs is None else pairs(*tensors)
    if per_feature is None:
        return None
    # Under autocast they stay narrow, since attention would cast them back.
    widens = q_norm.result_dtype(q) != q.dtype or k_norm.result_dtype(k) != k.dtype
    if widens and autocast_dtype(q) is None:
        return None
    weights: Any = (q_norm.weight, k_norm.weight)
    options: Any = (q_norm.eps, q_norm.weight_offset, per_feature)
    rotated = _norm_rope(*tensors, *weights, *options)
    if rotated is not None and recompute.is_large(rotated[0]):
        recompute.offer(rotated, lambda *again: _norm_rope(*again, *options), tensors, weights)
    return rotated


@planned
def _norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    offset: float,
    per_feature: bool,
) -> Any:
    if not can_fuse(q, k, cos, sin, q_weight, k_weight) or cos.requires_grad or sin.requires_grad:
        return None
    options: Any = {"eps": eps, "weight_offset": offset, "per_feature": per_feature}
    try:
        return rms_norm_rope_qk(q, k, q_weight, k_weight, cos, sin, **options)
    except (ValueError, TypeError):  # The original may broadcast, or has its own error.
        return None


def sparing(attend: Callable[..., Any], q: Any, k: Any) -> Callable[..., Any]:
    """`attend`, which does not keep q and k if they can be made again."""
    if recompute.is_offered(q):
        return functools.partial(recompute.sparingly, (q, k), attend)
    return attend
