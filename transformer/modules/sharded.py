"""Run an op on each rank's shard of DTensors, where that needs no communication."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor. Importing that class would take most of a second."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def split_dims(x: Any) -> list[int | None] | None:
    """For each mesh axis, the dimension of `x` that it splits (None: replicated).

    None if `x` is not a DTensor, or holds partial sums or strided shards.
    """
    from torch.distributed.tensor import Replicate, Shard

    if not is_sharded(x) or any(type(p) not in (Replicate, Shard) for p in x.placements):
        return None
    return [p.dim % x.dim() if type(p) is Shard else None for p in x.placements]


def splits_evenly(x: Any) -> bool:
    """Whether every rank holds an equal share of the DTensor `x`."""
    sizes = list(x.shape)
    for axis, dim in enumerate(split_dims(x) or []):
        if dim is not None:
            sizes[dim], rest = divmod(sizes[dim], x.device_mesh.size(axis))
            if rest:
                return False
    return True


def local_operand(operand: Any, x: Any) -> Any:
    """This rank's part of an operand that broadcasts against the DTensor `x`.

    It is split where `x` is. Where it broadcasts, each rank holds a part of its gradient's sum.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if operand is None:
        return None
    if not is_sharded(operand):
        operand = DTensor.from_local(operand, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    placements: list[Any] = []
    gradients: list[Any] = []
    for dim in split_dims(x) or []:
        own = -1 if dim is None else dim - x.dim() + operand.dim()
        split = own >= 0 and operand.shape[own] != 1
        placements.append(Shard(own) if split else Replicate())
        gradients.append(placements[-1] if split or dim is None else Partial())
    if tuple(placements) != tuple(operand.placements):
        operand = operand.redistribute(placements=placements)
    return operand.to_local(grad_placements=gradients)


def on_shards(op: Callable[..., Tensor], x: Any, *operands: Tensor | None) -> Tensor:
    """`op(x, *operands)`, for an op that treats the split dimensions of `x` as a batch.

    The result has the shape and placements of `x`, but for its last dimension.
    """
    from torch.distributed.tensor import DTensor

    out = op(x.to_local(), *(local_operand(operand, x) for operand in operands))
    if splits_evenly(x):
        return DTensor.from_local(out, x.device_mesh, x.placements)
    shape = x.shape[:-1] + out.shape[-1:]
    stride = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return DTensor.from_local(
        out.contiguous(), x.device_mesh, x.placements, shape=shape, stride=stride
    )


def splits_rows(x: Tensor, row_dims: int) -> bool:
    """Whether `x` is a DTensor whose last `row_dims` dimensions are whole on every rank."""
    dims = split_dims(x) if is_sharded(x) else None
    return dims is not None and all(dim is None or dim < x.dim() - row_dims for dim in dims)


def splits_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether these `[B, H, L, D]` DTensors are split alike, evenly, by sample and head only."""
    return splits_rows(q, 2) and all(
        x.dim() == 4 and split_dims(x) == split_dims(q) and splits_evenly(x) for x in (q, k, v)
    )
