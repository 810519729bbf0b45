"""Which sequence a program works on, and where that sequence lies in its tensors."""

from typing import NamedTuple

from fusedformer.kernels.runtime.language import tl, triton

# Lengths, offsets and windows stay near this, so that their sums fit in 32 bits.
POSITION_LIMIT = 2**28
_POSITION_LIMIT = tl.constexpr(POSITION_LIMIT)


class Varlen(NamedTuple):
    """Sequences laid end to end, as one batch element. `cu_seqlens` are contiguous."""

    cu_seqlens_q: tl.tensor
    cu_seqlens_k: tl.tensor
    bottom_right: int  # 1 if the last query lines up with the last key, else 0.


class BatchInfo(NamedTuple):
    """The heads, and what differs from sample to sample. Per-sample tensors are contiguous."""

    heads: int
    group: int  # Query heads per key head.
    offsets: tl.tensor | None
    kv_lengths: tl.tensor | None
    varlen: Varlen | None
    END: None = None  # See `offline.memory.check_nesting`.


class SeqlenInfo(NamedTuple):
    """One sample. Query `i` is row `q_start + i` and sits at position `offset + i`."""

    sample: tl.tensor
    batch: tl.tensor  # Its index on the tensors' first axis.
    q_start: tl.tensor
    k_start: tl.tensor
    q_len: tl.tensor
    k_len: tl.tensor
    k_stored: tl.tensor  # The key rows it owns; those past `k_len` are never read.
    offset: tl.tensor
    fault: tl.tensor  # NaN if its lengths are impossible, else 0. Kernels add it to their results.
    first_row: tl.tensor  # Where its first head starts in `[batch, head, query]` buffers,
    head_rows: tl.tensor  # and the step from head to head.


@triton.jit
def _bounds(cu_seqlens: tl.tensor, sample: tl.tensor, rows: int) -> tuple[tl.tensor, tl.tensor]:
    """A packed sequence's start and length, forced inside the tensor. See `varlen_fill.py`."""
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample), 0), rows).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample + 1), start), rows).to(tl.int32)
    return start, end - start


@triton.jit
def locate(
    batch: BatchInfo, sample: tl.tensor, q_rows: int, k_rows: int, offset: int
) -> SeqlenInfo:
    """Find `sample` in tensors that hold `q_rows` queries and `k_rows` keys per batch element."""
    index = sample
    q_start = 0
    k_start = 0
    q_len = q_rows
    k_stored = k_rows
    fault = 0.0
    if batch.varlen is not None:
        index = 0
        q_start, q_len = _bounds(batch.varlen.cu_seqlens_q, sample, q_rows)
        k_start, k_stored = _bounds(batch.varlen.cu_seqlens_k, sample, k_rows)
    k_len = k_stored
    if batch.kv_lengths is not None:
        length = tl.load(batch.kv_lengths + sample)
        possible = (length >= 0) & (length <= k_stored)
        k_len = tl.where(possible, length, 0).to(tl.int32)
        fault = tl.where(possible, fault, float("nan"))
    if batch.varlen is not None:
        offset = (k_len - q_len) * batch.varlen.bottom_right
    if batch.offsets is not None:
        given = tl.load(batch.offsets + sample)
        possible = (given > -_POSITION_LIMIT) & (given < _POSITION_LIMIT)
        offset = tl.where(possible, given, 0).to(tl.int32)
        fault = tl.where(possible, fault, float("nan"))
    first_row = tl.cast(index, tl.int64) * batch.heads * q_rows + q_start
    return SeqlenInfo(
        sample, index, q_start, k_start, q_len, k_len, k_stored, offset, fault, first_row, q_rows
    )


@triton.jit
def row_index(sequence: SeqlenInfo, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Where `queries` are in a contiguous `[batch, head, query]` buffer."""
    return sequence.first_row + tl.cast(head, tl.int64) * sequence.head_rows + queries


@triton.jit
def schedule(
    work: tl.tensor, total: tl.tensor, tiles: int, heads: int, l2_swizzle: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Turn the index of a piece of work, out of `total`, into `(sample, head, rank)`.

    Heads run in cohorts whose operands fit the L2 cache. Within a cohort all tiles of rank 0 come
    first, so a caller that gives its longest tile rank 0 leaves only short work for the end.
    """
    first = work // (l2_swizzle * tiles) * l2_swizzle
    size = tl.minimum(l2_swizzle, total // tiles - first)
    within = work - first * tiles
    sample_head = first + within % size
    return sample_head // heads, sample_head % heads, within // size
