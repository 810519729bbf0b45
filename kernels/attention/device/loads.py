"""Tiles of q, k, v and their gradients: loading, storing, and rotating on the way."""

from typing import NamedTuple, cast

import torch

from fusedformer.kernels.attention.device.matmul import Parts
from fusedformer.kernels.attention.device.seqlen import PageTable, SeqlenInfo, page_at
from fusedformer.kernels.common.strided import broadcast_strides
from fusedformer.kernels.rope.rotation import Angles, rotate_tile
from fusedformer.kernels.runtime.language import tl, triton

_EIGHT = tl.constexpr(8)


class TensorRef(NamedTuple):
    """A `[batch, head, seq, dim]` tensor. Its first three strides count `unit` elements."""

    ptr: tl.tensor
    batch: int
    head: int
    seq: int
    dim: int
    unit: int


def tensor_ref(tensor: torch.Tensor) -> TensorRef:
    """Describe `tensor` without copying it."""
    batch, head, seq, dim = broadcast_strides(tensor)
    # Triton notices only multiples of 16. Without the unit, head dims such as 40 and 72 would be
    # loaded one element at a time.
    if tensor.shape[3] % 16 == 8 and (batch | head | seq) % 8 == 0:
        return TensorRef(tensor, batch // 8, head // 8, seq // 8, dim, _EIGHT)
    return TensorRef(tensor, batch, head, seq, dim, 1)


def padded_width(width: int) -> int:
    """The tile width for a head dim: a power of two that the tensor cores take."""
    return max(16, 1 << (width - 1).bit_length())


padded = triton.constexpr_function(padded_width)


@triton.jit
def _tile(
    t: TensorRef,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to rows `first + lanes`. Only the scalar part changes from tile to tile."""
    origin = tl.cast(batch, tl.int64) * t.batch + tl.cast(first, tl.int64) * t.seq
    rows = tl.cast(head, tl.int64) * t.head + tl.cast(lanes, tl.int64) * t.seq
    dims = tl.cast(tl.arange(0, padded(WIDTH)), tl.int64) * t.dim
    return t.ptr + origin * t.unit + (rows[:, None] * t.unit + dims[None, :])


@triton.jit
def _inside(valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    inside = valid[:, None]
    if padded(WIDTH) != WIDTH:
        inside &= tl.arange(0, padded(WIDTH))[None, :] < WIDTH
    return inside


@triton.jit
def _paged_tile(
    t: TensorRef,
    table: PageTable,
    sequence: SeqlenInfo,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the keys `first + lanes` in a cache of `[page, head, key, dim]`."""
    if lanes.shape[0] <= table.PAGE_SIZE:
        page = page_at(table, sequence, first)
        pointers = _tile(t, page, head, first % table.PAGE_SIZE, lanes, WIDTH)
    else:
        # Loaded as a vector, the page indices would keep the tile's load out of the pipeline.
        pages = tl.zeros(lanes.shape, tl.int32)
        for start in tl.static_range(0, lanes.shape[0], table.PAGE_SIZE):
            pages = tl.where(lanes >= start, page_at(table, sequence, first + start), pages)
        pointers = _tile(t, 0, head, 0, lanes % table.PAGE_SIZE, WIDTH)
        pointers += (tl.cast(pages, tl.int64) * t.batch * t.unit)[:, None]
    return pointers


@triton.jit
def _load(
    pointers: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Padded with zeros. Without `RAGGED`, all rows are `valid`."""
    if RAGGED or padded(WIDTH) != WIDTH:
        tile = tl.load(pointers, _inside(valid, WIDTH), 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _load_parts(
    pointers: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> Parts:
    return Parts(
        _load(pointers, valid, padded(WIDTH), RAGGED),
        _load(pointers + padded(WIDTH), valid, padded(WIDTH), RAGGED),
        _load(pointers + 2 * padded(WIDTH), valid, padded(WIDTH), RAGGED),
    )


@triton.jit
def store_parts(
    t: TensorRef,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    valid: tl.tensor,
    parts: Parts,
) -> None:
    WIDTH: tl.constexpr = parts.high.shape[1]
    pointers = _tile(t, batch, head, first, lanes, WIDTH)
    for index in tl.static_range(3):
        tl.store(pointers + index * WIDTH, parts[index], valid[:, None])


@triton.jit
def store_rows(
    t: TensorRef,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    pointers = _tile(t, batch, head, first, lanes, WIDTH)
    tl.store(pointers, tile.to(t.ptr.dtype.element_ty), _inside(valid, WIDTH))


@triton.jit
def rotated(
    tile: tl.tensor,
    angles: Angles | None,
    sequence: SeqlenInfo,
    positions: tl.tensor,
    valid: tl.tensor,
    INVERSE: tl.constexpr = False,
) -> tl.tensor:
    """`tile` after RoPE, or a gradient before it, in the same dtype. No `angles`, no change."""
    if angles is not None:
        tile = rotate_tile(tile, angles, sequence.sample, positions, valid, INVERSE).to(tile.dtype)
    return tile


class Operand(NamedTuple):
    """A tensor, the angles by which to rotate it as it is loaded, and its pages if it has any."""

    tensor: TensorRef
    angles: Angles | None = None
    page_table: PageTable | None = None
    # If true, each row holds the three `Parts` of an fp32 row side by side, each of them padded.
    PRESPLIT: tl.constexpr = tl.constexpr(False)


def operand(
    tensor: torch.Tensor | None, angles: Angles | None = None, page_table: PageTable | None = None
) -> Operand:
    return ABSENT if tensor is None else Operand(tensor_ref(tensor), angles, page_table)


# Triton 3.6 cannot compare a tuple that holds `None` with `None`, so kernels test `.tensor`.
ABSENT = Operand(cast(TensorRef, None))


@triton.jit
def load_queries(
    source: Operand,
    sequence: SeqlenInfo,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr = True,
) -> tl.tensor:
    """Rows `first + lanes` of a tensor with one row per query."""
    valid = first + lanes < sequence.q_len
    pointers = _tile(source.tensor, sequence.batch, head, sequence.q_start + first, lanes, WIDTH)
    if source.PRESPLIT:
        tile = _load_parts(pointers, valid, WIDTH, RAGGED)
    else:
        tile = _load(pointers, valid, WIDTH, RAGGED)
        tile = rotated(tile, source.angles, sequence, sequence.offset + first + lanes, valid)
    return tile


@triton.jit
def load_keys(
    source: Operand,
    sequence: SeqlenInfo,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr = True,
) -> tl.tensor:
    """Rows `first + lanes` of a tensor with one row per key."""
    valid = first + lanes < sequence.k_len
    if source.page_table is None:
        pointers = _tile(
            source.tensor, sequence.batch, head, sequence.k_start + first, lanes, WIDTH
        )
    else:
        pointers = _paged_tile(
            source.tensor, source.page_table, sequence, head, first, lanes, WIDTH
        )
    if source.PRESPLIT:
        tile = _load_parts(pointers, valid, WIDTH, RAGGED)
    else:
        tile = _load(pointers, valid, WIDTH, RAGGED)
        tile = rotated(tile, source.angles, sequence, first + lanes, valid)
    return tile


@triton.jit
def store_queries(
    target: Operand,
    sequence: SeqlenInfo,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The way back from `load_queries`: an output, or a gradient that is rotated back."""
    valid = first + lanes < sequence.q_len
    tile = rotated(tile, target.angles, sequence, sequence.offset + first + lanes, valid, True)
    start = sequence.q_start + first
    store_rows(target.tensor, sequence.batch, head, start, lanes, valid, tile, WIDTH)


@triton.jit
def store_keys(
    target: Operand,
    sequence: SeqlenInfo,
    head: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The way back from `load_keys`. Stored rows past the sequence's length get zeros."""
    keys = first + lanes
    valid = keys < sequence.k_len
    tile = rotated(tile, target.angles, sequence, keys, valid, True)
    tile = tl.where(valid[:, None], tile, 0.0) + sequence.fault
    start, stored = sequence.k_start + first, keys < sequence.k_stored
    store_rows(target.tensor, sequence.batch, head, start, lanes, stored, tile, WIDTH)
