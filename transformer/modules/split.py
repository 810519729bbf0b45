"""Splitting a joined projection, with no copy in the backward pass where attention allows it."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.context import one_step
from fusedformer.kernels.runtime.op import is_traced
from fusedformer.kernels.runtime.torch_compat import bare_function, in_functorch_transform


def split_evenly(x: Tensor, parts: int, heads: int | None = None) -> tuple[Tensor, ...]:
    """`x.chunk(parts, dim=-1)`, for results that are not modified in place.

    With `heads`, `x` is `[B, L, parts * heads * D]` and each part is `[B, heads, L, D]`.

    Attention writes the gradients of q, k and v side by side when they came that way. `chunk` would
    copy them together all the same.
    """
    saves_a_copy = x.requires_grad and (parts == 3 or (parts > 1 and heads is not None))
    if saves_a_copy and uses_kernels(x) and not (is_traced(x) or in_functorch_transform()):
        pieces: tuple[Tensor, ...] = _split(x, parts, heads)
        return pieces
    return _pieces(x, parts, heads)


def _pieces(x: Tensor, parts: int, heads: int | None) -> tuple[Tensor, ...]:
    if heads is None:
        return (x,) if parts == 1 else x.chunk(parts, dim=-1)
    batch, length, width = x.shape
    if parts == 1:
        return (x.view(batch, length, heads, width // heads).transpose(1, 2),)
    by_head = x.view(batch, length, parts, heads, width // (parts * heads))
    return by_head.permute(2, 0, 3, 1, 4).unbind()


def _forward(ctx: Any, x: Tensor, parts: int, heads: int | None) -> tuple[Tensor, ...]:
    ctx.heads = heads
    return _pieces(x, parts, heads)


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
    if ctx.heads is not None:
        gradients = tuple([piece.transpose(1, 2).flatten(2) for piece in gradients])
    first = gradients[0]
    if torch.is_grad_enabled() or not _side_by_side(gradients):
        return torch.cat(gradients, dim=-1), None, None
    shape = (*first.shape[:-1], len(gradients) * first.size(-1))
    return first.as_strided(shape, (*first.stride()[:-1], 1)), None, None


_split = one_step(bare_function("split_evenly", _forward, _backward))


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
