"""The backward kernel: one pass of five products over `[k, q]` tiles.

A work tile is 128 keys of one key head, and each of two consumers keeps dK and dV of 64 of them.
The consumers exchange their score gradients through shared memory, so that each can form a 64 by 64
block of dQ over all 128 keys. TMA adds those blocks into an fp32 buffer, in no fixed order.
"""

from fusedformer.kernels.attention.device.gradients import (
    Recomputed,
    scores_gradient,
)
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo
from fusedformer.kernels.attention.device.softmax import probabilities_log2
from fusedformer.kernels.attention.hopper.backward_buffers import (
    ADDEND,
    DELTA,
    MULTIPLIER,
    SHIFT,
    in_thread_order,
)
from fusedformer.kernels.attention.hopper.backward_producer import BackwardStorage, produce
from fusedformer.kernels.attention.hopper.language import (
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
    tma_add,
    tma_wait,
    wgmma,
    wgmma_wait,
)
from fusedformer.kernels.attention.hopper.mask import apply_mask, load_bits
from fusedformer.kernels.attention.hopper.pipeline import (
    consumer_release,
    new_barriers,
    new_pipeline,
    read_metadata,
    stage_of,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    Sizes,
    read_work_tile,
    wait_for_tile_info,
)
from fusedformer.kernels.attention.hopper.smem import (
    WGMMA_M,
    columns_layout,
    matrix,
    new_blocks,
    operand_layout,
    pinned,
    rows_layout,
    send_rows,
    stage_for_tma,
    start_product,
    zeros,
)
from fusedformer.kernels.common.dropout import RowKeys, column_keys, drop


@jit
def _field(
    smem: BackwardStorage, index: gl.tensor, FIELD: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """One value for each query, that is for each column, of the part in block `index`."""
    field = smem.fields.index(index).slice(FIELD * WGMMA_M, WGMMA_M, 0)
    values = field.load(columns_layout(WGMMA_M))
    return values.to(DTYPE, bitcast=True)[None, :]


@jit
def _await_probabilities(
    pending: gl.base_value,
    tile_info: gl.tensor,
    step: gl.tensor,
    smem: BackwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    INDEX: gl.constexpr,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Wait for `k @ q.T` of part `INDEX`, and rebuild the softmax while `v @ d_out.T` runs."""
    masked, query = (tile_info & MASKED) != 0, ((tile_info >> FLAG_BITS) * PARTS + INDEX) * WGMMA_M
    words = 0
    if scoring.mask_bits is not None:
        work = read_work_tile(smem.work_pipeline, 0)
        head = read_metadata(smem.q_pipeline, step, 1)
        key = work.start + CONSUMER * WGMMA_M
        words = load_bits(scoring, sizes, work.sample, head, query, key, masked, 1, True)
    scores = wgmma_wait(1, deps=[pending])
    if masked:
        key = read_work_tile(smem.work_pipeline, 0).start + CONSUMER * WGMMA_M
        scores = apply_mask(scores, words, batch, scoring, sizes, query, key, True)
    shift = _field(smem, stage_of(smem.q_pipeline, step) * PARTS + INDEX, SHIFT, gl.float32)
    return probabilities_log2(scores, shift, scoring)


@jit
def _as_operand(tile: gl.tensor, smem: BackwardStorage) -> gl.tensor:
    return gl.convert_layout(tile.to(smem.k.dtype), operand_layout(smem.k.shape[4]))


@jit
def _exchanged(
    smem: BackwardStorage, done: gl.tensor, part: int, consumer: int
) -> gl.shared_memory_descriptor:
    """Where a consumer puts its gradients of the dots, as `[k, q]`. Steps alternate buffers."""
    return smem.d_dots.index((done & 1) * (smem.d_dots.shape[0] // 2) + part * 2 + consumer)


@jit
def _start_dq(
    smem: BackwardStorage,
    done: gl.tensor,
    zero: gl.tensor,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.base_value:
    """Issue this consumer's block of dQ: its part of the queries, or its half of the dims."""
    fence()
    sync_threads()
    mbarrier.arrive(smem.exchanged.index(0))
    # Passing this also shows that the other consumer has read the previous step's blocks.
    mbarrier.wait(smem.exchanged.index(0), done & 1)
    low, high = matrix(smem.k, zero), matrix(smem.k, zero + 1)
    if PARTS == 1:
        low = low.slice(CONSUMER * WGMMA_M, WGMMA_M, 1)
        high = high.slice(CONSUMER * WGMMA_M, WGMMA_M, 1)
    pending = start_product(_exchanged(smem, done, CONSUMER % PARTS, 0).permute((1, 0)), low)
    other = _exchanged(smem, done, CONSUMER % PARTS, 1)
    return wgmma(other.permute((1, 0)), high, pending, is_async=True)


@jit
def _consume(
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    smem: BackwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    HEAD_DIM: gl.constexpr = smem.k.shape[4]
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    while wait_for_tile_info(smem.work_pipeline, count) != END:
        if HEAD_DIM == 64:
            # There are registers to spare, and shared memory's bandwidth is what runs out.
            k = matrix(smem.k, CONSUMER).load(operand_layout(WGMMA_M))
        if scoring.dropout is not None:
            keys = CONSUMER * WGMMA_M + pinned(gl.arange(0, WGMMA_M, rows_layout(WGMMA_M)))[:, None]
            own_keys = column_keys(
                scoring.dropout, read_work_tile(smem.work_pipeline, count).start + keys
            )
        dk_acc, dv_acc = zeros(HEAD_DIM), zeros(HEAD_DIM)
        tile_info = wait_for_tile_info(smem.q_pipeline, step)
        while tile_info != END:
            done = step - count  # Tiles so far: each work tile also takes a step for its `END`.
            # Always 0. Known addresses would make some 50 loop-invariant wgmma descriptors.
            zero = done >> 31
            if HEAD_DIM != 64:
                k = matrix(smem.k, zero + CONSUMER)
            v = matrix(smem.v, zero + CONSUMER)
            for part in gl.static_range(PARTS):
                index = stage_of(smem.q_pipeline, step) * PARTS + part
                q, d_out = matrix(smem.q, index), matrix(smem.d_out, index)
                dots = start_product(k, q.permute((1, 0)))
                pending_weights = start_product(v, d_out.permute((1, 0)))
                probabilities = _await_probabilities(
                    dots, tile_info, step, smem, batch, scoring, sizes, part, PARTS, CONSUMER
                )
                if scoring.dropout is None:
                    weights = _as_operand(probabilities, smem)
                    pending_v = wgmma(weights, d_out, dv_acc, is_async=True)
                    d_weights = wgmma_wait(1, deps=[pending_weights])
                else:
                    # Starting on dV early would keep dropout's choices in registers for too long.
                    d_weights = wgmma_wait(0, deps=[pending_weights])
                    multiplier = _field(smem, index, MULTIPLIER, gl.int32)
                    row = RowKeys(multiplier, _field(smem, index, ADDEND, gl.int32))
                    factors = drop(scoring.dropout, row, own_keys, scoring.dropout.rescale)
                    weights = _as_operand(probabilities * factors, smem)
                    d_weights *= factors
                tile = Recomputed(probabilities, probabilities, weights, d_weights)
                rounded = scores_gradient(tile, _field(smem, index, DELTA, gl.float32))
                rounded = rounded.to(dk.dtype)
                _exchanged(smem, done, part, CONSUMER).store(rounded)
                d_dots = _as_operand(rounded, smem)
                if scoring.dropout is not None:
                    pending_v = wgmma(weights, d_out, dv_acc, is_async=True)
                if part == PARTS - 1:
                    pending_q = _start_dq(smem, done, zero, PARTS, CONSUMER)
                pending_k = wgmma(d_dots, q, dk_acc, is_async=True)
                if part == PARTS - 1:
                    dq_acc, weights = wgmma_wait(1, deps=[pending_q, weights])
                    block = read_metadata(smem.q_pipeline, step, 2) * 2 + CONSUMER
                    stage_for_tma(smem.dq.index(CONSUMER), in_thread_order(dq_acc))
                    tma_add(dq, [block * smem.dq.shape[1], 0], smem.dq.index(CONSUMER))
                    dk_acc, dv_acc, d_dots = wgmma_wait(0, deps=[pending_k, pending_v, d_dots])
                else:
                    dk_acc, dv_acc, d_dots, weights = wgmma_wait(
                        0, deps=[pending_k, pending_v, d_dots, weights]
                    )
            consumer_release(smem.q_pipeline, step)
            step += 1
            tile_info = wait_for_tile_info(smem.q_pipeline, step)

        finished = read_work_tile(smem.work_pipeline, count)
        consumer_release(smem.work_pipeline, count)
        consumer_release(smem.q_pipeline, step)
        sample, kv_head = finished.sample, finished.head
        first_key = finished.start + CONSUMER * WGMMA_M
        send_rows(dv, sample, kv_head, first_key, smem.results, CONSUMER, dv_acc)
        send_rows(dk, sample, kv_head, first_key, smem.results, CONSUMER, dk_acc * scoring.scale)
        step += 1
        count += 1
    tma_wait(0)


@jit(do_not_specialize=Sizes._fields)
def attention_hopper_backward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    work_counter: gl.tensor | None,
    batch: BatchInfo,
    scoring: ScoreParams,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    l2_swizzle: int,
    work_tiles: int,
    HEAD_SPLITS: gl.constexpr,
    PARTS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    """The first eight are TMA descriptors; see `backward_buffers.py` for `fields` and `dq`.

    Each key head counts as `HEAD_SPLITS` heads, in `batch.group`, `dk` and `dv`.
    """
    sizes = Sizes(q_rows, k_rows, offset, tiles, l2_swizzle, work_tiles)
    SQUARE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    smem = BackwardStorage(
        new_pipeline(1, 2),
        new_blocks(k, 2),
        new_blocks(v, 2),
        new_pipeline(STAGES, 2),
        new_blocks(q, STAGES * PARTS),
        new_blocks(d_out, STAGES * PARTS),
        new_blocks(fields, STAGES * PARTS),
        new_barriers(1, 2),
        gl.allocate_shared_memory(q.dtype, [4 * PARTS, WGMMA_M, WGMMA_M], SQUARE),
        new_blocks(dq, 2),
        new_blocks(dk, 2),
    )
    fence()
    gl.warp_specialize(
        [
            (_consume, (dq, dk, dv, smem, batch, scoring, sizes, PARTS, 0)),
            (_consume, (dq, dk, dv, smem, batch, scoring, sizes, PARTS, 1)),
            (
                produce,
                (
                    q,
                    k,
                    v,
                    d_out,
                    fields,
                    work_counter,
                    smem,
                    batch,
                    scoring,
                    sizes,
                    HEAD_SPLITS,
                    PARTS,
                ),
            ),
        ],
        [4, 1],
        [REGISTERS, PRODUCER_REGISTERS],
    )
