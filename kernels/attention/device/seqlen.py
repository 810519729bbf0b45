"""Where a sequence lies in its tensors, whether they are padded, packed or paged."""

from typing import NamedTuple

from fusedformer.kernels.runtime.language import tl, triton

# Lengths, offsets and windows stay near this, so that their sums fit in 32 bits.
POSITION_LIMIT = 2**28
_POSITION_LIMIT = tl.constexpr(POSITION_LIMIT)
_PAGES_AT_ONCE = tl.constexpr(1024)


class PageTable(NamedTuple):
    """Which page of a paged KV cache holds each run of `PAGE_SIZE` keys of each sample."""

    ptr: tl.tensor  # Contiguous `[samples, k_rows // PAGE_SIZE]`.
    pages: int  # In the cache.
    PAGE_SIZE: tl.constexpr


class BatchInfo(NamedTuple):
    """The heads, and what differs from sample to sample. Per-sample tensors are contiguous."""

    heads: int
    group: int  # Query heads per key head.
    offsets: tl.tensor | None = None
    kv_lengths: tl.tensor | None = None
    # With these, the samples are laid end to end as one batch element. Paged keys need none.
    cu_seqlens_q: tl.tensor | None = None
    cu_seqlens_k: tl.tensor | None = None
    BOTTOM_RIGHT: tl.constexpr = tl.constexpr(False)  # Line up the last query and key.
    page_table: PageTable | None = None
    END: None = None  # Triton 3.6 needs a constant after nested tuples.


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
def _pages_of(table: PageTable, sample: tl.tensor, k_rows: int) -> tl.tensor:
    """A pointer to the row of `sample`."""
    return table.ptr + tl.cast(sample, tl.int64) * (k_rows // table.PAGE_SIZE)


@triton.jit
def page_at(table: PageTable, sequence: SeqlenInfo, key: tl.tensor) -> tl.tensor:
    """The page of one `key`. Page 0 stands in past the sequence's end, and for a stray index."""
    entry = _pages_of(table, sequence.sample, sequence.k_stored) + key // table.PAGE_SIZE
    page = tl.load(entry, key < sequence.k_len, 0)
    return tl.where((page >= 0) & (page < table.pages), page, 0).to(tl.int32)


@triton.jit
def _pages_exist(table: PageTable, sample: tl.tensor, k_len: tl.tensor, k_rows: int) -> tl.tensor:
    """Whether the pages in use all lie in the cache."""
    used = tl.cdiv(k_len, table.PAGE_SIZE)
    strays = tl.zeros([_PAGES_AT_ONCE], tl.int32)
    for first in range(0, used, _PAGES_AT_ONCE):
        entries = first + tl.arange(0, _PAGES_AT_ONCE)
        pages = tl.load(_pages_of(table, sample, k_rows) + entries, entries < used, 0)
        strays |= ((entries < used) & ((pages < 0) | (pages >= table.pages))).to(tl.int32)
    return tl.max(strays) == 0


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
    if batch.cu_seqlens_q is not None:
        index = 0
        q_start, q_len = _bounds(batch.cu_seqlens_q, sample, q_rows)
    if batch.cu_seqlens_k is not None:
        k_start, k_stored = _bounds(batch.cu_seqlens_k, sample, k_rows)
    k_len = k_stored
    if batch.kv_lengths is not None:
        length = tl.load(batch.kv_lengths + sample)
        possible = (length >= 0) & (length <= k_stored)
        k_len = tl.where(possible, length, 0).to(tl.int32)
        fault = tl.where(possible, fault, float("nan"))
    if batch.page_table is not None:
        possible = _pages_exist(batch.page_table, sample, k_len, k_rows)
        fault = tl.where(possible, fault, float("nan"))
        # `page_at` needs a page to fall back on. Were `k_len` to depend on the loop above, Triton
        # 3.8 would lose the alignment of every tile, and load it element by element.
        k_len = tl.where(batch.page_table.pages > 0, k_len, 0)
    if batch.BOTTOM_RIGHT:
        offset = k_len - q_len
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
