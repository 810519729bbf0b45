"""The backward kernels for q, k and v. No two programs write one element, so results repeat.

Long sequences take two passes, dQ and then dK with dV. When all keys fit one tile, the second
kernel does everything alone, without reading the output.
"""

from fusedformer.kernels.attention.device.block_ranges import (
    Span,
    Walk,
    key_span,
    next_run,
    query_span,
)
from fusedformer.kernels.attention.device.gradients import (
    RowBuffers,
    complete_delta,
    load_delta,
    recompute,
    scores_gradient,
    store_bias_gradient,
)
from fusedformer.kernels.attention.device.loads import (
    Source,
    load_keys,
    load_queries,
    padded,
    store_keys,
    store_queries,
)
from fusedformer.kernels.attention.device.matmul import pair_products, weighted_sums
from fusedformer.kernels.attention.device.scores import Rules, dots_gradient
from fusedformer.kernels.attention.device.seqlen import Batch, locate, schedule
from fusedformer.kernels.attention.portable.forward import SIZES
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit(do_not_specialize=SIZES)
def attention_backward_queries(
    q: Source,
    k: Source,
    v: Source,
    out: Source,
    d_out: Source,
    dq: Source,
    rotated_q: Source,
    d_bias: Strided | None,
    buffers: RowBuffers,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    cohort: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """dQ of one tile of queries. It leaves their deltas and rotated values for the second pass."""
    sample, head, rank = schedule(tl.program_id(0), tl.num_programs(0), tiles, batch.heads, cohort)
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    walk = Walk(head, (tiles - 1 - rank) * ROWS)
    if walk.own >= sequence.q_len:
        return
    kv_head = head // batch.group
    lanes, key_lanes = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    queries = (walk.own + lanes)[:, None]

    d_out_tile = load_queries(d_out, sequence, head, walk.own, lanes, VALUE_DIM)
    out_tile = load_queries(out, sequence, head, walk.own, lanes, VALUE_DIM)
    sums = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    delta = complete_delta(sums, buffers, sequence, head, walk.own + lanes)[:, None]
    q_tile = load_queries(q, sequence, head, walk.own, lanes, DIM)
    if rotated_q.tensor is not None:
        store_queries(rotated_q, sequence, head, walk.own, lanes, q_tile, DIM)

    span = key_span(rules, sequence, walk.own, ROWS, COLUMNS)
    total = tl.zeros([ROWS, padded(DIM)], tl.float32)
    for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
        start, stop = next_run(
            rules, sequence, span, walk, span.first, ROWS, COLUMNS, True, MASKED, RUNS
        )
        while start < stop:
            for index in range(start, stop):
                first = index * COLUMNS
                keys = (first + key_lanes)[None, :]
                k_tile = load_keys(k, sequence, kv_head, first, key_lanes, DIM, MASKED)
                v_tile = load_keys(v, sequence, kv_head, first, key_lanes, VALUE_DIM, MASKED)
                dots = pair_products(q_tile, k_tile, PRECISION)
                d_weights = pair_products(d_out_tile, v_tile, PRECISION)
                tile = recompute(
                    dots, d_weights, buffers, rules, sequence, head, queries, keys, MASKED
                )
                d_scores = scores_gradient(tile, delta)
                if d_bias is not None:
                    store_bias_gradient(d_bias, d_scores, rules, sequence, head, queries, keys)
                d_dots = dots_gradient(d_scores, dots, tile.scores, rules, MASKED)
                total = weighted_sums(d_dots, k_tile, total, PRECISION)
            start, stop = next_run(
                rules, sequence, span, walk, stop, ROWS, COLUMNS, True, MASKED, RUNS
            )
    store_queries(dq, sequence, head, walk.own, lanes, total * rules.scale + sequence.fault, DIM)


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    q: Source,
    k: Source,
    v: Source,
    d_out: Source,
    dq: Source,
    dk: Source,
    dv: Source,
    d_bias: Strided | None,
    buffers: RowBuffers,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    cohort: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """dK and dV of one tile of keys, over `[k, q]` tiles. With `dq`, that tile is all the keys.

    If `dk` or `dv` is absent, the compiler drops the work that only it needs.
    """
    kv_heads = batch.heads // batch.group
    sample, kv_head, rank = schedule(tl.program_id(0), tl.num_programs(0), tiles, kv_heads, cohort)
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    own = rank * COLUMNS
    if dq.tensor is None:
        if own >= sequence.k_stored:
            return
        span = query_span(rules, sequence, own, COLUMNS, ROWS)
    else:
        span = Span(0, 0, 0, tl.cdiv(sequence.q_len, ROWS))
    lanes, key_lanes = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    keys = (own + key_lanes)[:, None]

    k_tile = load_keys(k, sequence, kv_head, own, key_lanes, DIM)
    v_tile = load_keys(v, sequence, kv_head, own, key_lanes, VALUE_DIM)
    k_total = tl.zeros([COLUMNS, padded(DIM)], tl.float32)
    v_total = tl.zeros([COLUMNS, padded(VALUE_DIM)], tl.float32)
    for member in range(batch.group):
        head = kv_head * batch.group + member
        walk = Walk(head, own)
        for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
            start, stop = next_run(
                rules, sequence, span, walk, span.first, ROWS, COLUMNS, False, MASKED, RUNS
            )
            while start < stop:
                for index in range(start, stop):
                    first = index * ROWS
                    queries = (first + lanes)[None, :]
                    q_tile = load_queries(q, sequence, head, first, lanes, DIM, MASKED)
                    d_out_tile = load_queries(
                        d_out, sequence, head, first, lanes, VALUE_DIM, MASKED
                    )
                    dots = pair_products(k_tile, q_tile, PRECISION)
                    d_weights = pair_products(v_tile, d_out_tile, PRECISION)
                    tile = recompute(
                        dots, d_weights, buffers, rules, sequence, head, queries, keys, MASKED
                    )
                    if dv.tensor is not None:
                        v_total = weighted_sums(tile.weights, d_out_tile, v_total, PRECISION)
                    if dq.tensor is None:
                        delta = load_delta(dots, buffers, sequence, head, queries, MASKED)
                    else:
                        sums = tl.sum(tile.probabilities * tile.d_probabilities, 0)
                        delta = complete_delta(sums, buffers, sequence, head, first + lanes)[
                            None, :
                        ]
                    d_scores = scores_gradient(tile, delta)
                    if d_bias is not None:
                        store_bias_gradient(d_bias, d_scores, rules, sequence, head, queries, keys)
                    d_dots = dots_gradient(d_scores, dots, tile.scores, rules, MASKED)
                    d_dots = d_dots.to(q_tile.dtype)
                    if dk.tensor is not None:
                        k_total = weighted_sums(d_dots, q_tile, k_total, PRECISION)
                    if dq.tensor is not None:
                        q_total = weighted_sums(tl.trans(d_dots), k_tile, None, PRECISION)
                        q_total = q_total * rules.scale + sequence.fault
                        store_queries(dq, sequence, head, first, lanes, q_total, DIM)
                start, stop = next_run(
                    rules, sequence, span, walk, stop, ROWS, COLUMNS, False, MASKED, RUNS
                )
    if dk.tensor is not None:
        store_keys(dk, sequence, kv_head, own, key_lanes, k_total * rules.scale, DIM)
    if dv.tensor is not None:
        store_keys(dv, sequence, kv_head, own, key_lanes, v_total, VALUE_DIM)
