"""A plain Triton kernel that packs a mask into bits, in the order in which consumers hold scores.

A cell of 64 by 64 scores is 32 for each thread of a warpgroup, and so one word of mask. Reading the
mask itself would take each thread 16 or 32 loads, and the registers for their addresses.
"""

from fusedformer.kernels.attention.device.block_mask import ALTERED, CELL, VISIBLE
from fusedformer.kernels.attention.device.scores import Rules, scores_of
from fusedformer.kernels.attention.device.seqlen import Batch, locate
from fusedformer.kernels.common.strided import Strided, address
from fusedformer.kernels.runtime.language import tl, triton

THREADS = tl.constexpr(128)


@triton.jit(do_not_specialize=["heads", "q_rows", "k_rows", "cell_rows"])
def attention_hopper_mask_bits(
    bits: Strided,
    summary: Strided,
    batch: Batch,
    rules: Rules,
    heads: int,
    q_rows: int,
    k_rows: int,
    cell_rows: int,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One cell of `bits`, `[batch, head, query cell, key cell, thread]`. `rules` has no band."""
    cell_columns = tl.cdiv(k_rows, CELL)
    strip, column = tl.program_id(0) // cell_columns, tl.program_id(0) % cell_columns
    pair, row = strip // cell_rows, strip % cell_rows
    sample, head = pair // heads, pair % heads
    flags = tl.load(address(summary, sample, head, row, column))
    words = address(bits, sample, head, row, column) + tl.arange(0, THREADS)
    if (flags & VISIBLE) == 0:
        tl.store(words, 0)
    elif ((flags & ALTERED) == 0) & ((column + 1) * CELL <= k_rows):
        tl.store(words, -1)
    else:
        sequence = locate(batch, sample, q_rows, k_rows, 0)
        queries, keys = row * CELL + tl.arange(0, CELL), column * CELL + tl.arange(0, CELL)
        zeros = tl.zeros([CELL, CELL], tl.float32)
        seen = scores_of(zeros, rules, sequence, head, queries[:, None], keys[None, :], True) == 0
        if TRANSPOSED:
            seen = tl.trans(seen)
        # See `in_thread_order` for the digits.
        by_thread = seen.reshape(4, 2, 8, 8, 4, 2).permute(0, 2, 4, 3, 1, 5).reshape(THREADS, 32)
        tl.store(words, tl.sum(by_thread.to(tl.int32) << tl.arange(0, 32)[None, :], 1))
