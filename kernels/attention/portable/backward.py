"""The backward kernels for q, k and v. No two programs write one element, so results repeat.

Long sequences take two passes, dQ and then dK with dV. When all keys fit one tile, the second
kernel does everything alone, without reading the output.
"""

from fusedformer.kernels.attention.device.block_ranges import (
    BlockRange,
    OwnTile,
    key_blocks,
    next_run,
    query_blocks,
    split_range,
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
    Operand,
    load_keys,
    load_queries,
    padded,
    store_keys,
    store_queries,
)
from fusedformer.kernels.attention.device.matmul import as_float32, matmul, matmul_nt
from fusedformer.kernels.attention.device.schedule import own_work
from fusedformer.kernels.attention.device.scores import ScoreParams, TileCoords, dots_gradient
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.attention.portable.forward import SIZES
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit(do_not_specialize=SIZES)
def attention_backward_queries(
    q: Operand,
    k: Operand,
    v: Operand,
    d_out: Operand,
    out: Operand,
    dq: Operand,
    rotated_q: Operand,
    d_bias: Strided | None,
    buffers: RowBuffers,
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
    SPLIT: tl.constexpr,
    DISABLE_LICM: tl.constexpr,
) -> None:
    """dQ of one tile of queries. It leaves their deltas and rotated values for the second pass.

    With `SPLIT`, the grid's second axis shares out the keys, and `dq` has a head for each part.
    """
    sample, head, rank = own_work(
        batch.cu_seqlens_q, searched, tiles, batch.heads, l2_swizzle, 1, BLOCK_M
    )
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    tile_index = tl.cdiv(sequence.q_len, BLOCK_M) - 1 - rank
    if tile_index < 0:
        return
    own = OwnTile(head, tile_index * BLOCK_M)
    split = tl.program_id(1) if SPLIT else 0
    splits = tl.num_programs(1) if SPLIT else 1
    kv_head = head // batch.group
    lanes, key_lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)

    d_out_tile = load_queries(d_out, sequence, head, own.start, lanes, HEAD_DIM_V)
    out_tile = load_queries(out, sequence, head, own.start, lanes, HEAD_DIM_V)
    sums = tl.sum(out_tile.to(tl.float32) * as_float32(d_out_tile, PRECISION), 1)
    delta = complete_delta(sums, buffers, sequence, head, own.start + lanes, split == 0)[:, None]
    q_tile = load_queries(q, sequence, head, own.start, lanes, HEAD_DIM)
    if rotated_q.tensor is not None:
        if split == 0:
            store_queries(rotated_q, sequence, head, own.start, lanes, q_tile, HEAD_DIM)

    blocks = key_blocks(scoring, sequence, own.start, BLOCK_M, BLOCK_N)
    if SPLIT:
        blocks = split_range(blocks, split, splits)
    dq_acc = tl.zeros([BLOCK_M, padded(HEAD_DIM)], tl.float32)
    for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
        start, stop = next_run(
            scoring, sequence, blocks, own, blocks.first, BLOCK_M, BLOCK_N, True, MASKED, RUNS
        )
        while start < stop:
            for index in tl.range(start, stop, disable_licm=DISABLE_LICM):
                first = index * BLOCK_N
                at = TileCoords(head, own.start, first, lanes[:, None], key_lanes[None, :])
                k_tile = load_keys(k, sequence, kv_head, first, key_lanes, HEAD_DIM, MASKED)
                v_tile = load_keys(v, sequence, kv_head, first, key_lanes, HEAD_DIM_V, MASKED)
                dots = matmul_nt(q_tile, k_tile, PRECISION)
                d_weights = matmul_nt(d_out_tile, v_tile, PRECISION)
                tile = recompute(dots, d_weights, buffers, scoring, sequence, at, MASKED)
                d_scores = scores_gradient(tile, delta)
                if d_bias is not None:
                    store_bias_gradient(d_bias, d_scores, scoring, sequence, at)
                d_dots = dots_gradient(d_scores, dots, tile.scores, scoring, MASKED)
                dq_acc = matmul(d_dots, k_tile, dq_acc, PRECISION)
            start, stop = next_run(
                scoring, sequence, blocks, own, stop, BLOCK_M, BLOCK_N, True, MASKED, RUNS
            )
    dq_acc = dq_acc * scoring.scale + sequence.fault
    store_queries(dq, sequence, head * splits + split, own.start, lanes, dq_acc, HEAD_DIM)


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    q: Operand,
    k: Operand,
    v: Operand,
    d_out: Operand,
    dq: Operand,
    dk: Operand,
    dv: Operand,
    d_bias: Strided | None,
    buffers: RowBuffers,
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
    SPLIT: tl.constexpr,
    DISABLE_LICM: tl.constexpr,
) -> None:
    """dK and dV of one tile of keys, over `[k, q]` tiles. With `dq`, that tile is all the keys.

    If `dk` or `dv` is absent, the compiler drops the work that only it needs. With `SPLIT`, the
    grid's second axis shares out a group's heads and its third the queries, and `dk` and `dv` have
    a head for each part.
    """
    kv_heads = batch.heads // batch.group
    sample, kv_head, rank = own_work(
        batch.cu_seqlens_k, searched, tiles, kv_heads, l2_swizzle, 1, BLOCK_N
    )
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    first_key = rank * BLOCK_N
    if dq.tensor is None:
        if rank >= tl.cdiv(sequence.k_stored, BLOCK_N):
            return
        blocks = query_blocks(scoring, sequence, first_key, BLOCK_N, BLOCK_M)
    else:
        blocks = BlockRange(0, 0, 0, tl.cdiv(sequence.q_len, BLOCK_M))
    members, first_head, target_head = batch.group, kv_head * batch.group, kv_head
    if SPLIT:
        blocks = split_range(blocks, tl.program_id(2), tl.num_programs(2))
        members = batch.group // tl.num_programs(1)
        first_head += tl.program_id(1) * members
        target_head = (kv_head * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2)
        target_head += tl.program_id(2)
    lanes, key_lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)

    k_tile = load_keys(k, sequence, kv_head, first_key, key_lanes, HEAD_DIM)
    v_tile = load_keys(v, sequence, kv_head, first_key, key_lanes, HEAD_DIM_V)
    dk_acc = tl.zeros([BLOCK_N, padded(HEAD_DIM)], tl.float32)
    dv_acc = tl.zeros([BLOCK_N, padded(HEAD_DIM_V)], tl.float32)
    for member in range(members):
        head = first_head + member
        own = OwnTile(head, first_key)
        for MASKED in tl.static_range(1 if RUNS == "single" else 0, 2):
            start, stop = next_run(
                scoring, sequence, blocks, own, blocks.first, BLOCK_M, BLOCK_N, False, MASKED, RUNS
            )
            while start < stop:
                for index in tl.range(start, stop, disable_licm=DISABLE_LICM):
                    first = index * BLOCK_M
                    at = TileCoords(head, first, first_key, lanes[None, :], key_lanes[:, None])
                    q_tile = load_queries(q, sequence, head, first, lanes, HEAD_DIM, MASKED)
                    d_out_tile = load_queries(
                        d_out, sequence, head, first, lanes, HEAD_DIM_V, MASKED
                    )
                    dots = matmul_nt(k_tile, q_tile, PRECISION)
                    d_weights = matmul_nt(v_tile, d_out_tile, PRECISION)
                    tile = recompute(dots, d_weights, buffers, scoring, sequence, at, MASKED)
                    if dv.tensor is not None:
                        dv_acc = matmul(tile.weights, d_out_tile, dv_acc, PRECISION)
                    if dq.tensor is None:
                        delta = load_delta(dots, buffers, sequence, at, MASKED)
                    else:
                        sums = tl.sum(tile.probabilities * tile.d_probabilities, 0)
                        delta = complete_delta(sums, buffers, sequence, head, first + lanes, True)
                        delta = delta[None, :]
                    d_scores = scores_gradient(tile, delta)
                    if d_bias is not None:
                        store_bias_gradient(d_bias, d_scores, scoring, sequence, at)
                    d_dots = dots_gradient(d_scores, dots, tile.scores, scoring, MASKED)
                    if PRECISION == "half":
                        d_dots = d_dots.to(q_tile.dtype)  # Once, for both products.
                    if dk.tensor is not None:
                        dk_acc = matmul(d_dots, q_tile, dk_acc, PRECISION)
                    if dq.tensor is not None:
                        dq_acc = matmul(tl.trans(d_dots), k_tile, None, PRECISION)
                        dq_acc = dq_acc * scoring.scale + sequence.fault
                        store_queries(dq, sequence, head, first, lanes, dq_acc, HEAD_DIM)
                start, stop = next_run(
                    scoring, sequence, blocks, own, stop, BLOCK_M, BLOCK_N, False, MASKED, RUNS
                )
    if dk.tensor is not None:
        store_keys(
            dk, sequence, target_head, first_key, key_lanes, dk_acc * scoring.scale, HEAD_DIM
        )
    if dv.tensor is not None:
        store_keys(dv, sequence, target_head, first_key, key_lanes, dv_acc, HEAD_DIM_V)
