"""The forward kernel, which also decodes, and the kernel that merges a decode's splits."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import Walk, key_span, next_run, share_of
from fusedformer.kernels.attention.device.loads import (
    Source,
    load_keys,
    load_queries,
    padded,
    store_queries,
)
from fusedformer.kernels.attention.device.matmul import pair_products, weighted_sums
from fusedformer.kernels.attention.device.scores import Rules, scores_of, survivors
from fusedformer.kernels.attention.device.seqlen import Batch, locate, row_index, schedule
from fusedformer.kernels.attention.device.softmax import (
    Softmax,
    Statistics,
    decay,
    finish_softmax,
    pivot_of,
    softmax_step,
)
from fusedformer.kernels.common.dropout import drop
from fusedformer.kernels.runtime.language import tl, triton

SIZES = ["q_rows", "k_rows", "offset", "tiles", "cohort"]


class Partials(NamedTuple):
    """Each split's softmax state and weighted sum, in contiguous fp32 buffers."""

    states: tl.tensor  # `[row, split, 2]`
    sums: tl.tensor  # `[row, split, padded value dim]`


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    q: Source,
    k: Source,
    v: Source,
    out: Source,
    statistics: Statistics,
    partials: Partials | None,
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
    STACKED: tl.constexpr,
) -> None:
    """One tile of queries against the keys it sees, or against one split of them.

    With `STACKED`, a tile holds the few queries of all heads that share a key head, so that K and V
    are read once.
    """
    heads = batch.heads // batch.group if STACKED else batch.heads
    sample, head, rank = schedule(tl.program_id(0), tl.num_programs(0), tiles, heads, cohort)
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    if STACKED:
        stack = rank * ROWS + tl.arange(0, ROWS)
        kv_head = head
        walk = Walk(0, 0)
        span = key_span(rules, sequence, 0, sequence.q_len, COLUMNS)
        head = kv_head * batch.group + stack % batch.group
        row_heads = head[:, None]
        lanes = stack // batch.group
    else:
        kv_head = head // batch.group
        walk = Walk(head, (tiles - 1 - rank) * ROWS)
        if walk.own >= sequence.q_len:
            return
        span = key_span(rules, sequence, walk.own, ROWS, COLUMNS)
        row_heads = head
        lanes = tl.arange(0, ROWS)
    if partials is not None:
        span = share_of(span, tl.program_id(1), tl.num_programs(1))

    queries = walk.own + lanes
    key_lanes = tl.arange(0, COLUMNS)
    q_tile = load_queries(q, sequence, head, walk.own, lanes, DIM)
    state = Softmax(tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32))
    total = tl.zeros([ROWS, padded(VALUE_DIM)], tl.float32)
    for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
        start, stop = next_run(
            rules, sequence, span, walk, span.first, ROWS, COLUMNS, True, MASKED, RUNS
        )
        while start < stop:
            for index in range(start, stop):
                first = index * COLUMNS
                keys = (first + key_lanes)[None, :]
                k_tile = load_keys(k, sequence, kv_head, first, key_lanes, DIM, MASKED)
                dots = pair_products(q_tile, k_tile, PRECISION)
                scores = scores_of(dots, rules, sequence, row_heads, queries[:, None], keys, MASKED)
                state, weights, rescale = softmax_step(state, scores, rules)
                if rules.dropout is not None:
                    keep = survivors(
                        weights, rules.dropout, sequence, row_heads, queries[:, None], keys, MASKED
                    )
                    weights = drop(rules.dropout, keep, weights)
                v_tile = load_keys(v, sequence, kv_head, first, key_lanes, VALUE_DIM, MASKED)
                total *= rescale[:, None]
                total = weighted_sums(weights, v_tile, total, PRECISION)
            start, stop = next_run(
                rules, sequence, span, walk, stop, ROWS, COLUMNS, True, MASKED, RUNS
            )

    rows = row_index(sequence, head, queries)
    valid = queries < sequence.q_len
    state = Softmax(state.peak, state.total + sequence.fault)
    if partials is None:
        total *= finish_softmax(state, statistics, rules, head, rows, valid)[:, None]
        store_queries(out, sequence, head, walk.own, lanes, total, VALUE_DIM)
    else:
        slots = rows * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials.states + 2 * slots, state.peak, valid)
        tl.store(partials.states + 2 * slots + 1, state.total, valid)
        dims = tl.arange(0, padded(VALUE_DIM))[None, :]
        tl.store(partials.sums + slots[:, None] * padded(VALUE_DIM) + dims, total, valid[:, None])


@triton.jit(do_not_specialize=["q_rows", "splits"])
def attention_merge_splits(
    out: Source,
    statistics: Statistics,
    partials: Partials,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    splits: int,
    VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One output row from its splits, taken `STEP` at a time."""
    row = tl.cast(tl.program_id(0), tl.int64)
    query, head = tl.program_id(0) % q_rows, tl.program_id(0) // q_rows % batch.heads
    sequence = locate(batch, tl.program_id(0) // q_rows // batch.heads, q_rows, 0, 0)
    lane = tl.arange(0, 1)
    dims = tl.arange(0, padded(VALUE_DIM))[None, :]
    state = Softmax(tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32))
    total = tl.zeros([1, padded(VALUE_DIM)], tl.float32)
    for first in range(0, splits, STEP):
        parts = first + tl.arange(0, STEP)
        slots, present = row * splits + parts, parts < splits
        peaks = tl.load(partials.states + 2 * slots, present, float("-inf"))
        totals = tl.load(partials.states + 2 * slots + 1, present, 0.0)
        sums = partials.sums + slots[:, None] * padded(VALUE_DIM) + dims
        peak = tl.maximum(state.peak, tl.max(peaks))
        weights = decay(peaks - pivot_of(peak), rules)
        rescale = decay(state.peak - pivot_of(peak), rules)
        state = Softmax(peak, state.total * rescale + tl.sum(weights * totals))
        weighted = weights[:, None] * tl.load(sums, present[:, None], 0.0)
        total = total * rescale[:, None] + tl.sum(weighted, 0)[None, :]
    total *= finish_softmax(state, statistics, rules, head, row + lane, lane == 0)[:, None]
    store_queries(out, sequence, head, query, lane, total, VALUE_DIM)
