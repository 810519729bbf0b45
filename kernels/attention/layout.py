"""How attention's tensors lie in memory, and copies of those that would be read slowly."""

import torch
from torch import Tensor

from fusedformer.kernels.common.strided import broadcast_strides

# In elements. Triton loads whole vectors only if strides and bounds are multiples of this.
ALIGNMENT = 16


def aligned(length: int) -> int:
    return (length + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether the last axis is dense, and each row along it starts and ends on a whole vector."""
    *strides, last = broadcast_strides(tensor)
    sizes = (*strides, tensor.shape[-1], tensor.storage_offset())
    return last == 1 and all(size % ALIGNMENT == 0 for size in sizes)


def compact(mask_or_bias: Tensor) -> Tensor:
    """Undo `expand`, so that each value is read once."""
    for axis in range(4):
        if mask_or_bias.stride(axis) == 0 and mask_or_bias.shape[axis] > 1:
            mask_or_bias = mask_or_bias.narrow(axis, 0, 1)
    return mask_or_bias


def with_aligned_rows(bias: Tensor) -> Tensor:
    """`bias` if it is one column or has aligned rows, else a copy whose padding is not written."""
    bias = compact(bias)
    keys = bias.shape[3]
    if keys == 1 or has_aligned_rows(bias):
        return bias
    padded = bias.new_empty((*bias.shape[:3], aligned(keys)))
    padded[..., :keys].copy_(bias)
    return padded


def heads_inside_rows(tensor: Tensor) -> bool:
    """Whether `tensor` is a `[B, L, H, D]` that was transposed, as projections give."""
    return tensor.stride(1) < tensor.stride(2)


def empty_like_heads(like: Tensor, width: int) -> Tensor:
    """An uninitialised `[B, H, L, width]`, with heads inside rows if `like` is laid out so."""
    order = (0, 2, 1, 3) if heads_inside_rows(like) else (0, 1, 2, 3)
    return torch.empty_permuted(
        (*like.shape[:3], width), order, dtype=like.dtype, device=like.device
    )
