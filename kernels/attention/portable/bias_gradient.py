"""The gradient of a broadcast bias, summed in registers: no atomics, nothing of the full size."""

from fusedformer.kernels.attention.device.gradients import (
    RowBuffers,
    load_delta,
    recompute,
    scores_gradient,
    store_bias_gradient,
)
from fusedformer.kernels.attention.device.loads import Operand, load_keys, load_queries
from fusedformer.kernels.attention.device.matmul import matmul_nt
from fusedformer.kernels.attention.device.scores import ScoreParams, TileCoords
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit
def _coordinate(
    program: tl.tensor, step: tl.tensor, size: tl.tensor, SUMMED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Peel one axis off the loop counter if it is summed over, else off the program index."""
    if SUMMED:
        index, step = step % size, step // size
    else:
        index, program = program % size, program // size
    return index, program, step


@triton.jit(do_not_specialize=["samples", "q_rows", "k_rows", "offset", "steps"])
def attention_backward_bias(
    q: Operand,
    k: Operand,
    v: Operand,
    d_out: Operand,
    d_bias: Strided,
    buffers: RowBuffers,
    batch: BatchInfo,
    scoring: ScoreParams,
    samples: int,
    q_rows: int,
    k_rows: int,
    offset: int,
    steps: int,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    SUM_SAMPLES: tl.constexpr,
    SUM_HEADS: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
) -> None:
    """One tile of `d_bias`, as the sum of `steps` tiles. Its strides are 0 on the summed axes."""
    lanes, key_lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    sample, head, row, column = 0, 0, 0, 0
    for step in range(steps):
        column, program, rest = _coordinate(
            tl.program_id(0), step, tl.cdiv(k_rows, BLOCK_N), SUM_KEYS
        )
        row, program, rest = _coordinate(program, rest, tl.cdiv(q_rows, BLOCK_M), SUM_QUERIES)
        head, program, rest = _coordinate(program, rest, batch.heads, SUM_HEADS)
        sample, program, rest = _coordinate(program, rest, samples, SUM_SAMPLES)
        sequence = locate(batch, sample, q_rows, k_rows, offset)
        kv_head = head // batch.group
        at = TileCoords(head, row * BLOCK_M, column * BLOCK_N, lanes[:, None], key_lanes[None, :])
        q_tile = load_queries(q, sequence, head, row * BLOCK_M, lanes, HEAD_DIM)
        k_tile = load_keys(k, sequence, kv_head, column * BLOCK_N, key_lanes, HEAD_DIM)
        dots = matmul_nt(q_tile, k_tile, PRECISION)
        d_out_tile = load_queries(d_out, sequence, head, row * BLOCK_M, lanes, HEAD_DIM_V)
        v_tile = load_keys(v, sequence, kv_head, column * BLOCK_N, key_lanes, HEAD_DIM_V)
        d_weights = matmul_nt(d_out_tile, v_tile, PRECISION)
        tile = recompute(dots, d_weights, buffers, scoring, sequence, at, True)
        acc += scores_gradient(tile, load_delta(dots, buffers, sequence, at, True))

    own_lanes, own_key_lanes = lanes[:, None], key_lanes[None, :]
    if SUM_QUERIES:
        acc, row, own_lanes = tl.sum(acc, 0)[None, :], 0, tl.zeros([1, 1], tl.int32)
    if SUM_KEYS:
        acc, column, own_key_lanes = tl.sum(acc, 1)[:, None], 0, tl.zeros([1, 1], tl.int32)
    own = TileCoords(head, row * BLOCK_M, column * BLOCK_N, own_lanes, own_key_lanes)
    store_bias_gradient(d_bias, acc, scoring, locate(batch, sample, q_rows, k_rows, offset), own)
