"""The gradient of a broadcast bias, summed in registers: no atomics, nothing of the full size."""

from fusedformer.kernels.attention.device.gradients import (
    RowBuffers,
    load_delta,
    recompute,
    scores_gradient,
    store_bias_gradient,
)
from fusedformer.kernels.attention.device.loads import Source, load_keys, load_queries
from fusedformer.kernels.attention.device.matmul import pair_products
from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Batch, locate
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit
def _coordinate(
    own: tl.tensor, step: tl.tensor, size: tl.tensor, SUMMED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Peel one axis off the loop counter if it is summed over, else off the program index."""
    if SUMMED:
        index, step = step % size, step // size
    else:
        index, own = own % size, own // size
    return index, own, step


@triton.jit(do_not_specialize=["samples", "q_rows", "k_rows", "offset", "steps"])
def attention_backward_bias(
    q: Source,
    k: Source,
    v: Source,
    d_out: Source,
    d_bias: Strided,
    buffers: RowBuffers,
    batch: Batch,
    rules: Rules,
    samples: int,
    q_rows: int,
    k_rows: int,
    offset: int,
    steps: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    SUM_SAMPLES: tl.constexpr,
    SUM_HEADS: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
) -> None:
    """One tile of `d_bias`, as the sum of `steps` tiles. Its strides are 0 on the summed axes."""
    lanes, key_lanes = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    sample, head, row, column = 0, 0, 0, 0
    for step in range(steps):
        column, own, rest = _coordinate(tl.program_id(0), step, tl.cdiv(k_rows, COLUMNS), SUM_KEYS)
        row, own, rest = _coordinate(own, rest, tl.cdiv(q_rows, ROWS), SUM_QUERIES)
        head, own, rest = _coordinate(own, rest, batch.heads, SUM_HEADS)
        sample, own, rest = _coordinate(own, rest, samples, SUM_SAMPLES)
        sequence = locate(batch, sample, q_rows, k_rows, offset)
        kv_head = head // batch.group
        queries = (row * ROWS + lanes)[:, None]
        keys = (column * COLUMNS + key_lanes)[None, :]
        q_tile = load_queries(q, sequence, head, row * ROWS, lanes, DIM)
        k_tile = load_keys(k, sequence, kv_head, column * COLUMNS, key_lanes, DIM)
        dots = pair_products(q_tile, k_tile, PRECISION)
        d_out_tile = load_queries(d_out, sequence, head, row * ROWS, lanes, VALUE_DIM)
        v_tile = load_keys(v, sequence, kv_head, column * COLUMNS, key_lanes, VALUE_DIM)
        d_weights = pair_products(d_out_tile, v_tile, PRECISION)
        tile = recompute(dots, d_weights, buffers, rules, sequence, head, queries, keys, True)
        total += scores_gradient(tile, load_delta(dots, buffers, sequence, head, queries, True))

    if SUM_QUERIES:
        total, own_queries = tl.sum(total, 0)[None, :], tl.zeros([1, 1], tl.int32)
    else:
        own_queries = (row * ROWS + lanes)[:, None]
    if SUM_KEYS:
        total, own_keys = tl.sum(total, 1)[:, None], tl.zeros([1, 1], tl.int32)
    else:
        own_keys = (column * COLUMNS + key_lanes)[None, :]
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    store_bias_gradient(d_bias, total, rules, sequence, head, own_queries, own_keys)
