"""Rows of a packed result that no sequence owns, and `cu_seqlens` that cannot be right.

The host never reads `cu_seqlens`. The attention kernels only keep their accesses in bounds; this
kernel runs after them, zeroes the unowned rows, and turns everything into NaN if an entry is bad.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.loads import TensorRef, padded, store_rows
from fusedformer.kernels.attention.device.seqlen import BatchInfo
from fusedformer.kernels.common.strided import wide
from fusedformer.kernels.runtime.language import tl, triton

_SCAN = tl.constexpr(1024)
_BLOCK_M = tl.constexpr(32)


class Packed(NamedTuple):
    """A result, `[1, heads, rows, width]`, and `cu_seqlens` that divide its rows."""

    tensor: TensorRef
    heads: int
    cu_seqlens: tl.tensor
    lse: tl.tensor | None = None  # With the output: contiguous `[heads, rows]`.
    END: None = None  # Triton 3.6 needs a constant after nested tuples.


@triton.jit
def _lengths(
    cu_seqlens: tl.tensor, samples: tl.tensor, count: int, rows: int, longest: int
) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(cu_seqlens + samples, samples < count, 0)
    end = tl.load(cu_seqlens + samples + 1, samples < count, 0)
    return end - start, (start < 0) | (end < start) | (end > rows) | (end - start > longest)


@triton.jit
def _fill(packed: Packed, count: int, rows: int, bad: tl.tensor, WIDTH: tl.constexpr) -> None:
    first = tl.where(bad, 0, tl.load(packed.cu_seqlens)).to(tl.int32)
    end = tl.where(bad, 0, tl.load(packed.cu_seqlens + count)).to(tl.int32)
    unused = rows - (end - first)
    tile = tl.zeros([_BLOCK_M, padded(WIDTH)], tl.float32) + tl.where(bad, float("nan"), 0.0)
    for start in range(tl.program_id(0) * _BLOCK_M, unused, tl.num_programs(0) * _BLOCK_M):
        index = start + tl.arange(0, _BLOCK_M)
        lanes = tl.where(index < first, index, index + (end - first))
        for head in range(packed.heads):
            store_rows(packed.tensor, 0, head, 0, lanes, index < unused, tile, WIDTH)
            if packed.lse is not None:
                lse = tl.where(bad, float("nan"), float("-inf"))
                tl.store(packed.lse + wide(head) * rows + lanes, lse, index < unused)


@triton.jit(do_not_specialize=["count", "q_rows", "k_rows", "max_seqlen_q", "max_seqlen_k"])
def attention_varlen_fill(
    by_query: Packed,
    dk: Packed,
    dv: Packed,
    batch: BatchInfo,
    count: int,
    q_rows: int,
    k_rows: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_V: tl.constexpr,
    EQUAL_LENGTHS: tl.constexpr,
) -> None:
    """Complete the output, or all three gradients. `dk.tensor` is `None` for the output."""
    faults = tl.zeros([_SCAN], tl.int32)
    for first in range(0, count, _SCAN):
        samples = first + tl.arange(0, _SCAN)
        q_lengths, bad_q = _lengths(batch.cu_seqlens_q, samples, count, q_rows, max_seqlen_q)
        faults |= bad_q.to(tl.int32)
        if batch.cu_seqlens_k is not None:
            k_lengths, bad_k = _lengths(batch.cu_seqlens_k, samples, count, k_rows, max_seqlen_k)
            faults |= bad_k.to(tl.int32)
            if EQUAL_LENGTHS:
                faults |= (q_lengths != k_lengths).to(tl.int32)
    bad = tl.max(faults) != 0
    if dk.tensor is None:
        _fill(by_query, count, q_rows, bad, HEAD_DIM_V)
    else:
        _fill(by_query, count, q_rows, bad, HEAD_DIM)
        _fill(dk, count, k_rows, bad, HEAD_DIM)
        _fill(dv, count, k_rows, bad, HEAD_DIM_V)
