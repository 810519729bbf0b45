"""One pass over a mask or bias that tells the attention kernels which tiles to skip or not mask.

The summary has a byte of flags for each cell of 64 queries by 64 keys.
"""

import torch
from torch import Tensor

from fusedformer.kernels.common.strided import Strided, address, strided
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.runtime.op import opaque

CELL_SIZE = 64
CELL = tl.constexpr(CELL_SIZE)
VISIBLE = tl.constexpr(1)  # Some pair is True in a mask, or above -inf in a bias.
ALTERED = tl.constexpr(2)  # Some pair is False in a mask, or not 0 in a bias.


@triton.jit
def _pair_flags(
    pairs: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_len: int,
    k_len: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each pair is visible, and whether it is altered. Pairs out of range are neither."""
    inside = (queries < q_len) & (keys < k_len)
    values = tl.load(address(pairs, batch, head, queries, keys), inside, 0)
    if values.dtype.is_floating():
        values = values.to(tl.float32)
        visible, altered = ~(values == float("-inf")), ~(values == 0.0)
    else:
        visible, altered = values != 0, values == 0
    return (visible & inside).to(tl.int32), (altered & inside).to(tl.int32)


@triton.jit(do_not_specialize=["heads", "q_len", "strips", "steps"])
def attention_mask_summary(
    pairs: Strided,
    summary: Strided,
    heads: int,
    q_len: int,
    k_len: int,
    strips: int,
    steps: int,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
    KEEP_BLIND: tl.constexpr,
) -> None:
    """Each program covers one row of cells along a strip: `steps` times `CELLS` cells."""
    strip = tl.program_id(0) % strips
    cell_rows = tl.cdiv(q_len, CELL)
    row = tl.program_id(0) // strips % cell_rows
    pair = tl.program_id(0) // strips // cell_rows
    batch, head = pair // heads, pair % heads
    queries = row * CELL + tl.arange(0, ROWS)
    lanes = tl.arange(0, CELLS * CELL)[None, :]

    forced = 0
    if KEEP_BLIND:
        # A row that sees nothing averages all keys, so no tile may be skipped under it.
        sees = (queries >= q_len).to(tl.int32)
        for step in range(steps):
            keys = step * CELLS * CELL + lanes
            seen = _pair_flags(pairs, batch, head, queries[:, None], keys, q_len, k_len)[0]
            sees |= tl.max(seen, 1)
        forced = 1 - tl.min(sees)

    for step in range(strip * steps, strip * steps + steps):
        keys = step * CELLS * CELL + lanes
        visible, altered = _pair_flags(pairs, batch, head, queries[:, None], keys, q_len, k_len)
        visible = tl.max(tl.max(tl.reshape(visible, (ROWS, CELLS, CELL)), 2), 0) | forced
        altered = tl.max(tl.max(tl.reshape(altered, (ROWS, CELLS, CELL)), 2), 0)
        cells = address(summary, batch, head, row, step * CELLS + tl.arange(0, CELLS))
        tl.store(cells, (visible * VISIBLE + altered * ALTERED).to(tl.int8))


def _allocate(pairs: Tensor, k_len: int, keep_blind: bool) -> Tensor:
    batch, heads, q_len, _ = pairs.shape
    # Rows of a multiple of 16 cells keep the strides' alignment, and so the compiled code, fixed.
    cells = (k_len + 16 * CELL_SIZE - 1) // (16 * CELL_SIZE) * 16
    cell_rows = (q_len + CELL_SIZE - 1) // CELL_SIZE
    return pairs.new_empty((batch, heads, cell_rows, cells), dtype=torch.int8)


def _summarise(pairs: Tensor, k_len: int, keep_blind: bool) -> Tensor:
    summary = _allocate(pairs, k_len, keep_blind)
    batch, heads, q_len, _ = pairs.shape
    cells = 16 if q_len == 1 else 4 // min(pairs.element_size(), 4)
    groups = ceil_div(summary.shape[3], cells)
    strips, steps = (1, groups) if keep_blind else (groups, 1)
    launch(
        attention_mask_summary,
        (batch * heads * summary.shape[2] * strips,),
        pairs.device,
        strided(pairs.expand(-1, -1, -1, k_len)),
        strided(summary),
        heads,
        q_len,
        k_len,
        strips,
        steps,
        ROWS=1 if q_len == 1 else CELL_SIZE,
        CELLS=cells,
        KEEP_BLIND=keep_blind,
        warps=4 if q_len == 1 else 8,
    )
    return summary


# (pairs `[B or 1, H or 1, Lq or 1, Lk or 1]`, Lk, whether blind rows average all keys) -> summary
summarise = opaque("attention_mask_summary", _summarise, _allocate)
