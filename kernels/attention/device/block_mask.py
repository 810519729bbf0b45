"""One pass over a mask or bias that tells the attention kernels which tiles to skip or not mask.

The block mask has a byte of flags for each block of 64 queries by 64 keys.
"""

import torch
from torch import Tensor

from fusedformer.kernels.common.strided import Strided, address, strided
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.runtime.op import opaque

MASK_BLOCK_SIZE = 64
MASK_BLOCK = tl.constexpr(MASK_BLOCK_SIZE)
VISIBLE = tl.constexpr(1)  # Some pair is True in a mask, or above -inf in a bias.
ALTERED = tl.constexpr(2)  # Some pair is False in a mask, or not 0 in a bias.


@triton.jit
def _score_flags(
    mask_or_bias: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_len: int,
    k_len: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each pair is visible, and whether it is altered. Pairs out of range are neither."""
    inside = (queries < q_len) & (keys < k_len)
    values = tl.load(address(mask_or_bias, batch, head, queries, keys), inside, 0)
    if values.dtype.is_floating():
        values = values.to(tl.float32)
        visible, altered = ~(values == float("-inf")), ~(values == 0.0)
    else:
        visible, altered = values != 0, values == 0
    return (visible & inside).to(tl.int32), (altered & inside).to(tl.int32)


@triton.jit(do_not_specialize=["heads", "q_len", "strips", "steps"])
def attention_block_mask(
    mask_or_bias: Strided,
    block_mask: Strided,
    heads: int,
    q_len: int,
    k_len: int,
    strips: int,
    steps: int,
    BLOCK_M: tl.constexpr,
    BLOCKS: tl.constexpr,
    AVERAGE_MASKED_ROWS: tl.constexpr,
) -> None:
    """Each program covers one row of blocks along a strip: `steps` times `BLOCKS` blocks."""
    strip = tl.program_id(0) % strips
    block_rows = tl.cdiv(q_len, MASK_BLOCK)
    row = tl.program_id(0) // strips % block_rows
    pair = tl.program_id(0) // strips // block_rows
    batch, head = pair // heads, pair % heads
    queries = row * MASK_BLOCK + tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, BLOCKS * MASK_BLOCK)[None, :]

    forced = 0
    if AVERAGE_MASKED_ROWS:
        # A row that sees nothing averages all keys, so no tile may be skipped under it.
        sees = (queries >= q_len).to(tl.int32)
        for step in range(steps):
            keys = step * BLOCKS * MASK_BLOCK + lanes
            seen = _score_flags(mask_or_bias, batch, head, queries[:, None], keys, q_len, k_len)[0]
            sees |= tl.max(seen, 1)
        forced = 1 - tl.min(sees)

    for step in range(strip * steps, strip * steps + steps):
        keys = step * BLOCKS * MASK_BLOCK + lanes
        visible, altered = _score_flags(
            mask_or_bias, batch, head, queries[:, None], keys, q_len, k_len
        )
        visible = tl.max(tl.max(tl.reshape(visible, (BLOCK_M, BLOCKS, MASK_BLOCK)), 2), 0) | forced
        altered = tl.max(tl.max(tl.reshape(altered, (BLOCK_M, BLOCKS, MASK_BLOCK)), 2), 0)
        blocks = address(block_mask, batch, head, row, step * BLOCKS + tl.arange(0, BLOCKS))
        tl.store(blocks, (visible * VISIBLE + altered * ALTERED).to(tl.int8))


def _allocate(mask_or_bias: Tensor, k_len: int, average_masked_rows: bool) -> Tensor:
    batch, heads, q_len, _ = mask_or_bias.shape
    # Rows of a multiple of 16 blocks keep the strides' alignment, and so the compiled code, fixed.
    blocks = (k_len + 16 * MASK_BLOCK_SIZE - 1) // (16 * MASK_BLOCK_SIZE) * 16
    block_rows = (q_len + MASK_BLOCK_SIZE - 1) // MASK_BLOCK_SIZE
    return mask_or_bias.new_empty((batch, heads, block_rows, blocks), dtype=torch.int8)


def _build(mask_or_bias: Tensor, k_len: int, average_masked_rows: bool) -> Tensor:
    block_mask = _allocate(mask_or_bias, k_len, average_masked_rows)
    batch, heads, q_len, _ = mask_or_bias.shape
    blocks = 16 if q_len == 1 else 4 // min(mask_or_bias.element_size(), 4)
    groups = ceil_div(block_mask.shape[3], blocks)
    strips, steps = (1, groups) if average_masked_rows else (groups, 1)
    launch(
        attention_block_mask,
        (batch * heads * block_mask.shape[2] * strips,),
        mask_or_bias.device,
        strided(mask_or_bias.expand(-1, -1, -1, k_len)),
        strided(block_mask),
        heads,
        q_len,
        k_len,
        strips,
        steps,
        BLOCK_M=1 if q_len == 1 else MASK_BLOCK_SIZE,
        BLOCKS=blocks,
        AVERAGE_MASKED_ROWS=average_masked_rows,
        warps=4 if q_len == 1 else 8,
    )
    return block_mask


# (`[B or 1, H or 1, Lq or 1, Lk or 1]`, Lk, whether fully masked rows average all keys) -> flags
build_block_mask = opaque("attention_block_mask", _build, _allocate)
