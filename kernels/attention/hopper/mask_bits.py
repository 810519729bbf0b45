"""A plain Triton kernel that packs a mask into bits, in the order in which consumers hold scores.

A block of 64 by 64 scores is 32 for each thread of a warpgroup, and so one word of mask. Reading
the mask itself would take each thread 16 or 32 loads, and the registers for their addresses.
"""

from fusedformer.kernels.attention.device.block_mask import ALTERED, MASK_BLOCK, VISIBLE
from fusedformer.kernels.attention.device.scores import ScoreParams, scores_of
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.common.strided import Strided, address
from fusedformer.kernels.runtime.language import tl, triton

THREADS = tl.constexpr(128)


@triton.jit(do_not_specialize=["heads", "q_rows", "k_rows", "block_rows"])
def attention_hopper_mask_bits(
    bits: Strided,
    block_mask: Strided,
    batch: BatchInfo,
    scoring: ScoreParams,
    heads: int,
    q_rows: int,
    k_rows: int,
    block_rows: int,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One block of `bits`, `[batch, head, query block, key block, thread]`, without a band."""
    block_columns = tl.cdiv(k_rows, MASK_BLOCK)
    strip, column = tl.program_id(0) // block_columns, tl.program_id(0) % block_columns
    pair, row = strip // block_rows, strip % block_rows
    sample, head = pair // heads, pair % heads
    flags = tl.load(address(block_mask, sample, head, row, column))
    words = address(bits, sample, head, row, column) + tl.arange(0, THREADS)
    if (flags & VISIBLE) == 0:
        tl.store(words, 0)
    elif ((flags & ALTERED) == 0) & ((column + 1) * MASK_BLOCK <= k_rows):
        tl.store(words, -1)
    else:
        sequence = locate(batch, sample, q_rows, k_rows, 0)
        queries, keys = (
            row * MASK_BLOCK + tl.arange(0, MASK_BLOCK),
            column * MASK_BLOCK + tl.arange(0, MASK_BLOCK),
        )
        zeros = tl.zeros([MASK_BLOCK, MASK_BLOCK], tl.float32)
        seen = scores_of(zeros, scoring, sequence, head, queries[:, None], keys[None, :], True) == 0
        if TRANSPOSED:
            seen = tl.trans(seen)
        # See `in_thread_order` for the digits.
        # Triton 3.6 sums over the wrong lanes if they are permuted and merged first.
        rows, columns = tl.arange(0, MASK_BLOCK)[:, None], tl.arange(0, MASK_BLOCK)[None, :]
        places = (columns >> 3) * 4 + ((rows >> 3) & 1) * 2 + (columns & 1)
        digits = (seen.to(tl.int32) << places).reshape(4, 2, 8, 8, 4, 2)
        tl.store(words, digits.sum(5).sum(3).sum(1).reshape(THREADS))
