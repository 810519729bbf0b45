"""The plain Triton kernels before and after the backward kernel, and the buffers between them.

Both buffers hold whole tiles of queries, so that TMA moves them in fixed blocks:

- `fields`, int32 `[tile, part, field, 64]`: the bits of what the kernel needs of each query.
- `sums`, fp32 `[tile, 2, 128, 32]`: dQ, as two blocks of 64 by 64 in thread order.
"""

from fusedformer.kernels.attention.device.gradients import RowBuffers, complete_delta
from fusedformer.kernels.attention.device.loads import Operand, load_queries, store_queries
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, SeqlenInfo, locate, row_index
from fusedformer.kernels.common.dropout import row_keys
from fusedformer.kernels.runtime.language import tl, triton

SHIFT, DELTA, MULTIPLIER, ADDEND = map(tl.constexpr, range(4))
BLOCK_SHAPE = (128, 32)
TILE_ELEMENTS = tl.constexpr(2 * 64 * 64)


@triton.constexpr_function
def field_count(dropout: bool) -> int:
    return 4 if dropout else 2


@triton.jit
def tile_number(
    batch: BatchInfo, sequence: SeqlenInfo, head: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Where a tile of queries is on the buffers' first axis."""
    return (sequence.sample * batch.heads + head) * (
        (sequence.q_len + BLOCK_M - 1) // BLOCK_M
    ) + tile


@triton.jit
def in_thread_order(block: tl.tensor) -> tl.tensor:
    """Renumber a wgmma accumulator so that neighbouring threads hold neighbouring 16 bytes.

    No value moves, and the stores to shared memory become wide and free of bank conflicts.
    """
    # Rows are (warp, register, lane), and columns (register, lane, register).
    digits = block.reshape(4, 2, 8, 8, 4, 2)
    return digits.permute(3, 0, 2, 4, 1, 5).reshape(128, 32)


@triton.jit
def _in_matrix_order(blocks: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Undo `in_thread_order` for a tile's two blocks, which lie side by side if it has 64 rows."""
    digits = blocks.reshape(2, 8, 4, 8, 4, 2, 2)
    if BLOCK_M == 64:
        digits = digits.permute(2, 5, 3, 0, 1, 4, 6)
    else:
        digits = digits.permute(0, 2, 5, 3, 1, 4, 6)
    return digits.reshape(BLOCK_M, TILE_ELEMENTS // BLOCK_M)


@triton.jit
def _own_tile(
    batch: BatchInfo, q_rows: int, BLOCK_M: tl.constexpr
) -> tuple[SeqlenInfo, tl.tensor, tl.tensor]:
    """The sequence, the head and the first query of the tile whose number is the program's."""
    tiles = tl.cdiv(q_rows, BLOCK_M)
    pair, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return locate(batch, pair // batch.heads, q_rows, 0, 0), pair % batch.heads, tile * BLOCK_M


@triton.jit(do_not_specialize=["q_rows"])
def attention_hopper_preprocess(
    out: Operand,
    d_out: Operand,
    buffers: RowBuffers,
    fields: tl.tensor,
    sums: tl.tensor,
    work_counter: tl.tensor | None,
    batch: BatchInfo,
    scoring: ScoreParams,
    q_rows: int,
    BLOCK_M: tl.constexpr,
) -> None:
    """Fill one tile's fields, and clear its sums."""
    HEAD_DIM: tl.constexpr = TILE_ELEMENTS // BLOCK_M
    sequence, head, first = _own_tile(batch, q_rows, BLOCK_M)
    number = tl.cast(tl.program_id(0), tl.int64)
    lanes = tl.arange(0, BLOCK_M)
    out_tile = load_queries(out, sequence, head, first, lanes, HEAD_DIM)
    d_out_tile = load_queries(d_out, sequence, head, first, lanes, HEAD_DIM)
    products = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    delta = complete_delta(products, buffers, sequence, head, first + lanes, True)
    rows, exists = row_index(sequence, head, first + lanes), first + lanes < q_rows
    shift = tl.load(buffers.saved + rows, exists, float("inf"))

    parts = number * (BLOCK_M // 64) + lanes // 64
    fields += parts * field_count(scoring.dropout is not None) * 64 + lanes % 64
    tl.store(fields + SHIFT * 64, shift.to(tl.int32, bitcast=True))
    tl.store(fields + DELTA * 64, delta.to(tl.int32, bitcast=True))
    if scoring.dropout is not None:
        keys = row_keys(scoring.dropout, rows, exists)
        tl.store(fields + MULTIPLIER * 64, keys.multiplier)
        tl.store(fields + ADDEND * 64, keys.addend)
    tl.store(sums + number * TILE_ELEMENTS + tl.arange(0, TILE_ELEMENTS), 0.0)
    if work_counter is not None:
        tl.store(work_counter, 0, number == 0)


@triton.jit(do_not_specialize=["q_rows"])
def attention_hopper_postprocess(
    sums: tl.tensor, dq: Operand, batch: BatchInfo, scale: float, q_rows: int, BLOCK_M: tl.constexpr
) -> None:
    """One tile of dQ from its sums."""
    sequence, head, first = _own_tile(batch, q_rows, BLOCK_M)
    sums += tl.cast(tl.program_id(0), tl.int64) * TILE_ELEMENTS
    tile = _in_matrix_order(tl.load(sums + tl.arange(0, TILE_ELEMENTS)), BLOCK_M) * scale
    store_queries(dq, sequence, head, first, tl.arange(0, BLOCK_M), tile, TILE_ELEMENTS // BLOCK_M)
