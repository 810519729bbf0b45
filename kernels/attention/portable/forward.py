"""The forward kernel, which also decodes, and the kernel that merges its parts under split-KV."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import (
    OwnTile,
    key_blocks,
    next_run,
    split_range,
)
from fusedformer.kernels.attention.device.loads import (
    Operand,
    load_keys,
    load_queries,
    padded,
    store_queries,
)
from fusedformer.kernels.attention.device.matmul import matmul, matmul_nt
from fusedformer.kernels.attention.device.schedule import own_work
from fusedformer.kernels.attention.device.scores import (
    ScoreParams,
    TileCoords,
    scores_of,
    with_dropout,
)
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate, row_index
from fusedformer.kernels.attention.device.softmax import (
    Softmax,
    SoftmaxStats,
    decay,
    finish_softmax,
    pivot_of,
    softmax_step,
)
from fusedformer.kernels.runtime.language import tl, triton

SIZES = ["q_rows", "k_rows", "offset", "tiles", "l2_swizzle", "searched"]


class SplitPartials(NamedTuple):
    """Each split's softmax state and weighted sum, in contiguous fp32 buffers."""

    states: tl.tensor  # `[row, split, 2]`
    sums: tl.tensor  # `[row, split, padded value dim]`


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    stats: SoftmaxStats,
    partials: SplitPartials | None,
    batch: BatchInfo,
    scoring: ScoreParams,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    l2_swizzle: int,
    searched: int,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RUNS: tl.constexpr,
    PRECISION: tl.constexpr,
    PACK_GQA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of queries against the keys it sees, or against one split of them.

    With `PACK_GQA`, a tile holds the queries of all heads that share a key head, so that K and V
    are read once for them.

    With `OVERLAP`, each step of an unmasked run issues the previous step's `weights @ v`, and then
    computes its own softmax under that product. The weights wait in fp32: in 16 bits Triton sends
    them through shared memory, and waits for the product at once.
    """
    pack = batch.group if PACK_GQA else 1
    sample, head, rank = own_work(
        batch.cu_seqlens_q, searched, tiles, batch.heads // pack, l2_swizzle, pack, BLOCK_M
    )
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    tile = tl.cdiv(sequence.q_len * pack, BLOCK_M) - 1 - rank
    if tile < 0:
        return
    lanes, key_lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    own = OwnTile(head, tile * BLOCK_M // pack)
    if PACK_GQA:
        packed_rows = tile * BLOCK_M + lanes
        kv_head = head
        head = kv_head * pack + packed_rows % pack
        row_heads = head[:, None]
        lanes = packed_rows // pack - own.start
        count = (tile * BLOCK_M + BLOCK_M - 1) // pack + 1 - own.start
    else:
        kv_head = head // batch.group
        row_heads = head
        count = BLOCK_M
    blocks = key_blocks(scoring, sequence, own.start, count, BLOCK_N)
    if partials is not None:
        blocks = split_range(blocks, tl.program_id(1), tl.num_programs(1))

    q_tile = load_queries(q, sequence, head, own.start, lanes, HEAD_DIM)
    state = Softmax(tl.full([BLOCK_M], float("-inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32))
    acc = tl.zeros([BLOCK_M, padded(HEAD_DIM_V)], tl.float32)
    for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
        start, stop = next_run(
            scoring, sequence, blocks, own, blocks.first, BLOCK_M, BLOCK_N, True, MASKED, RUNS
        )
        while start < stop:
            weights = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            rescale = tl.full([BLOCK_M], 1.0, tl.float32)
            for index in range(start, stop):
                first = index * BLOCK_N
                k_tile = load_keys(k, sequence, kv_head, first, key_lanes, HEAD_DIM, MASKED)
                dots = matmul_nt(q_tile, k_tile, PRECISION)
                if OVERLAP and not MASKED:
                    previous = tl.maximum(index - 1, start) * BLOCK_N
                    v_tile = load_keys(v, sequence, kv_head, previous, key_lanes, HEAD_DIM_V, False)
                    acc = matmul(weights, v_tile, acc * rescale[:, None], PRECISION)
                at = TileCoords(row_heads, own.start, first, lanes[:, None], key_lanes[None, :])
                scores = scores_of(dots, scoring, sequence, at, MASKED)
                state, weights, rescale = softmax_step(state, scores, scoring)
                if scoring.dropout is not None:
                    weights = with_dropout(weights, scores, scoring.dropout, sequence, at, MASKED)
                if MASKED or not OVERLAP:
                    v_tile = load_keys(v, sequence, kv_head, first, key_lanes, HEAD_DIM_V, MASKED)
                    acc = matmul(weights, v_tile, acc * rescale[:, None], PRECISION)
            if OVERLAP and not MASKED:
                last = (stop - 1) * BLOCK_N
                v_last = load_keys(v, sequence, kv_head, last, key_lanes, HEAD_DIM_V, False)
                acc = matmul(weights, v_last, acc * rescale[:, None], PRECISION)
            start, stop = next_run(
                scoring, sequence, blocks, own, stop, BLOCK_M, BLOCK_N, True, MASKED, RUNS
            )

    queries = own.start + lanes
    rows = row_index(sequence, head, queries)
    valid = queries < sequence.q_len
    state = Softmax(state.row_max, state.row_sum + sequence.fault)
    if partials is None:
        acc *= finish_softmax(state, stats, scoring, head, rows, valid)[:, None]
        store_queries(out, sequence, head, own.start, lanes, acc, HEAD_DIM_V)
    else:
        slots = rows * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials.states + 2 * slots, state.row_max, valid)
        tl.store(partials.states + 2 * slots + 1, state.row_sum, valid)
        dims = tl.arange(0, padded(HEAD_DIM_V))[None, :]
        tl.store(partials.sums + slots[:, None] * padded(HEAD_DIM_V) + dims, acc, valid[:, None])


@triton.jit(do_not_specialize=["q_rows", "splits"])
def attention_merge_splits(
    out: Operand,
    stats: SoftmaxStats,
    partials: SplitPartials,
    batch: BatchInfo,
    scoring: ScoreParams,
    q_rows: int,
    splits: int,
    HEAD_DIM_V: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One output row from its splits, taken `STEP` at a time."""
    row = tl.cast(tl.program_id(0), tl.int64)
    query, head = tl.program_id(0) % q_rows, tl.program_id(0) // q_rows % batch.heads
    sequence = locate(batch, tl.program_id(0) // q_rows // batch.heads, q_rows, 0, 0)
    lane = tl.arange(0, 1)
    dims = tl.arange(0, padded(HEAD_DIM_V))[None, :]
    state = Softmax(tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32))
    acc = tl.zeros([1, padded(HEAD_DIM_V)], tl.float32)
    for first in range(0, splits, STEP):
        parts = first + tl.arange(0, STEP)
        slots, present = row * splits + parts, parts < splits
        maxima = tl.load(partials.states + 2 * slots, present, float("-inf"))
        row_sums = tl.load(partials.states + 2 * slots + 1, present, 0.0)
        sums = partials.sums + slots[:, None] * padded(HEAD_DIM_V) + dims
        row_max = tl.maximum(state.row_max, tl.max(maxima))
        weights = decay(maxima - pivot_of(row_max), scoring)
        rescale = decay(state.row_max - pivot_of(row_max), scoring)
        state = Softmax(row_max, state.row_sum * rescale + tl.sum(weights * row_sums))
        weighted = weights[:, None] * tl.load(sums, present[:, None], 0.0)
        acc = acc * rescale[:, None] + tl.sum(weighted, 0)[None, :]
    acc *= finish_softmax(state, stats, scoring, head, row + lane, lane == 0)[:, None]
    store_queries(out, sequence, head, query, lane, acc, HEAD_DIM_V)
