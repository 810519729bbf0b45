"""Splitting a joined projection, with no copy in the backward pass where attention allows it."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import uses_kernels


def split_evenly(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    """`x.chunk(parts, dim=-1)`, for results that are not modified in place.

    Attention writes the gradients of q, k and v side by side when they came that way. `chunk` would
    copy them together all the same.
    """
    eager = type(x) is Tensor and not torch.compiler.is_compiling()
    if parts == 3 and eager and x.requires_grad and uses_kernels(x):
        thirds: tuple[Tensor, ...] = _Split.apply(x, parts)
        return thirds
    return (x,) if parts == 1 else x.chunk(parts, dim=-1)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: int) -> tuple[Tensor, ...]:
        return x.chunk(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        first = gradients[0]
        if torch.is_grad_enabled() or not _side_by_side(gradients):
            return torch.cat(gradients, dim=-1), None
        shape = (*first.shape[:-1], len(gradients) * first.size(-1))
        return first.as_strided(shape, (*first.stride()[:-1], 1)), None


def _side_by_side(pieces: tuple[Tensor, ...]) -> bool:
    """Whether each row of each piece goes on, in memory, where the piece before it ends."""
    first = pieces[0]
    return all(
        type(piece) is Tensor
        and piece.untyped_storage() is first.untyped_storage()
        and piece.storage_offset() == first.storage_offset() + index * first.size(-1)
        and piece.shape == first.shape
        and piece.stride() == (*first.stride()[:-1], 1)
        for index, piece in enumerate(pieces)
    )
