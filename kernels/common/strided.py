"""A four-dimensional tensor as one kernel argument."""

from typing import NamedTuple

import torch

from fusedformer.kernels.runtime.language import tl, triton


class Strided(NamedTuple):
    """A `[batch, head, seq, dim]` tensor: its pointer, then its strides in elements."""

    ptr: tl.tensor
    batch: int
    head: int
    seq: int
    dim: int


def strided(tensor: torch.Tensor) -> Strided:
    """Describe a four-dimensional `tensor`, without copying it."""
    return Strided(tensor, *tensor.stride())


def broadcast_strides(tensor: torch.Tensor) -> list[int]:
    """The strides of `tensor`, with 0 on the axes of size 1."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride if size > 1 else 0 for size, stride in pairs]


def broadcast(tensor: torch.Tensor | None) -> Strided | None:
    """Describe the first four axes of `tensor`, such that any index serves on one of size 1."""
    return None if tensor is None else Strided(tensor, *broadcast_strides(tensor)[:4])


@triton.jit
def wide(index: tl.tensor) -> tl.tensor:
    """`index` in 64 bits. Unlike `.to`, this also takes constants and loop variables."""
    return tl.cast(index, tl.int64)


@triton.jit
def address(
    t: Strided, batch: tl.tensor, head: tl.tensor, seq: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    """Pointers to `t[batch, head, seq, dim]`, computed in 64 bits. The indices broadcast."""
    rows = t.ptr + (tl.cast(batch, tl.int64) * t.batch + tl.cast(head, tl.int64) * t.head)
    return rows + tl.cast(seq, tl.int64) * t.seq + tl.cast(dim, tl.int64) * t.dim
