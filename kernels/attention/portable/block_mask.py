"""The one pass over a mask or bias that writes its block mask, and a mask's bits."""

from fusedformer.kernels.attention.device.block_mask import (
    ALTERED,
    MASK_BLOCK,
    THREADS,
    VISIBLE,
    bit_of,
    block_words,
)
from fusedformer.kernels.common.strided import Strided, address, wide
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit
def _classify(
    rows: tl.tensor, key_stride: int, inside: tl.tensor, block: tl.tensor, k_len: int
) -> tuple[tl.tensor, tl.tensor]:
    """Which pairs of a block are visible, and which altered. Those out of range are neither."""
    keys = block * MASK_BLOCK + tl.arange(0, MASK_BLOCK)[None, :]
    inside &= keys < k_len
    values = tl.load(rows + wide(keys) * key_stride, inside, 0)
    if values.dtype.is_floating():
        values = values.to(tl.float32)
        visible, altered = ~(values == float("-inf")), ~(values == 0.0)
    else:
        visible, altered = values != 0, values == 0
    return (visible & inside).to(tl.int32), (altered & inside).to(tl.int32)


@triton.jit
def _pack(visible: tl.tensor) -> tl.tensor:
    """The words of a block of zeros and ones."""
    lanes = tl.arange(0, MASK_BLOCK)
    # Rows are (thread, bit, thread), and columns (bit, thread, bit). Triton 3.6 sums over the wrong
    # lanes if these axes are permuted and merged first.
    digits = (visible << bit_of(lanes[:, None], lanes[None, :])).reshape(4, 2, 8, 8, 4, 2)
    return digits.sum(5).sum(3).sum(1).reshape(THREADS)


@triton.jit
def _store_bits(words: tl.tensor, visible: tl.tensor, flags: tl.tensor, whole: tl.tensor) -> None:
    words += tl.arange(0, THREADS)
    if (flags & VISIBLE) == 0 or (flags == VISIBLE and whole):
        uniform = -(flags & VISIBLE)
        tl.store(words, uniform)
        tl.store(words + THREADS, uniform)
    else:
        tl.store(words, _pack(visible))
        tl.store(words + THREADS, _pack(tl.trans(visible)))


_STRIDES = ["batch_stride", "head_stride", "query_stride", "key_stride"]


@triton.jit(do_not_specialize=[*_STRIDES, "heads", "q_len", "k_len", "block_rows", "block_columns"])
def attention_block_mask(
    source: tl.tensor,
    block_mask: Strided,
    bits: Strided | None,
    batch_stride: int,
    head_stride: int,
    query_stride: int,
    key_stride: int,
    heads: int,
    q_len: int,
    k_len: int,
    block_rows: int,
    block_columns: int,
    UNIT: tl.constexpr,
    AVERAGE_MASKED_ROWS: tl.constexpr,
) -> None:
    """One block, or with `AVERAGE_MASKED_ROWS` a row of them.

    `k_len` and the strides count `UNIT` elements. A unit above 1 promises that keys are adjacent.
    """
    k_len *= UNIT
    key_step = key_stride if UNIT == 1 else 1
    if AVERAGE_MASKED_ROWS:
        strip, first, end = tl.program_id(0), 0, block_columns
    else:
        strip, first = tl.program_id(0) // block_columns, tl.program_id(0) % block_columns
        end = first + 1
    row = strip % block_rows
    batch, head = strip // block_rows // heads, strip // block_rows % heads
    queries = row * MASK_BLOCK + tl.arange(0, MASK_BLOCK)[:, None]
    offsets = wide(batch) * batch_stride + wide(head) * head_stride + wide(queries) * query_stride
    rows, inside = source + offsets * UNIT, queries < q_len

    padding = block_columns + tl.arange(0, 16)  # Never read, but an op must write all its output.
    is_padding = (first == 0) & (padding < block_mask.seq)
    tl.store(address(block_mask, batch, head, row, padding), 0, is_padding)

    forced = 0
    if AVERAGE_MASKED_ROWS:
        # A fully masked row averages all keys, so no tile may be skipped under it.
        sees = (queries >= q_len).to(tl.int32)
        for column in range(first, end):
            sees |= tl.max(_classify(rows, key_step, inside, column, k_len)[0], 1, keep_dims=True)
        forced = (1 - tl.min(sees)) * VISIBLE

    for column in range(first, end):
        visible, altered = _classify(rows, key_step, inside, column, k_len)
        flags = tl.max(visible) * VISIBLE + tl.max(altered) * ALTERED
        tl.store(address(block_mask, batch, head, row, column), (flags | forced).to(tl.int8))
        if bits is not None:
            key = column * MASK_BLOCK
            words = block_words(bits, None, batch, head, row * MASK_BLOCK, key, True, False)
            _store_bits(words, visible, flags, key + MASK_BLOCK <= k_len)
