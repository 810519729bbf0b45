"""The forward kernel: a persistent TMA producer, and consumers of 64 queries each.

A consumer issues `q @ k[j].T` and `weights[j - 1] @ v[j - 1]` together, then lets the next consumer
have the tensor cores while it computes `weights[j]`. The stream of tiles runs on from one work tile
into the next, so the tensor cores are also busy while a work tile's output is written.
"""

from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate, row_index
from fusedformer.kernels.attention.device.softmax import (
    Softmax,
    SoftmaxStats,
    finish_softmax,
    softmax_step,
)
from fusedformer.kernels.attention.hopper.forward_producer import ForwardStorage, produce
from fusedformer.kernels.attention.hopper.language import (
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
    tma_wait,
    wgmma,
    wgmma_wait,
)
from fusedformer.kernels.attention.hopper.mask import apply_mask, load_bits
from fusedformer.kernels.attention.hopper.pipeline import (
    consumer_release,
    consumer_wait,
    new_barriers,
    new_pipeline,
    stage_of,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    OPENS,
    Sizes,
    WorkTile,
    read_work_tile,
    wait_for_tile_info,
)
from fusedformer.kernels.attention.hopper.smem import (
    WGMMA_M,
    columns_layout,
    matrix,
    new_blocks,
    operand_layout,
    packed,
    pinned,
    rows_layout,
    send_rows,
    start_product,
    unpacked,
    zeros,
)
from fusedformer.kernels.common.dropout import Dropout, RowKeys, drop, row_keys


@jit
def _start_dots(
    smem: ForwardStorage, count: gl.tensor, step: gl.tensor, CONSUMER: gl.constexpr
) -> gl.base_value:
    """Wait for this consumer's turn, and issue `q @ k.T`."""
    CONSUMERS: gl.constexpr = smem.turns.shape[0]
    q = matrix(smem.q, stage_of(smem.work_pipeline, count) * CONSUMERS + CONSUMER)
    k = matrix(smem.k, stage_of(smem.k_pipeline, step))
    mbarrier.wait(smem.turns.index(CONSUMER), (step + (1 if CONSUMER == 0 else 0)) & 1)
    return start_product(q, k.permute((1, 0)))


@jit
def _pass_turn(smem: ForwardStorage, CONSUMER: gl.constexpr) -> None:
    sync_threads()
    mbarrier.arrive(smem.turns.index((CONSUMER + 1) % smem.turns.shape[0]))


@jit
def _start_sums(
    smem: ForwardStorage, step: gl.tensor, weights: gl.tensor, acc: gl.tensor, opened: gl.tensor
) -> gl.base_value:
    """Issue `weights @ v`, added to `acc` unless the tile `opened` its work tile."""
    consumer_wait(smem.v_pipeline, step)
    v = matrix(smem.v, stage_of(smem.v_pipeline, step))
    return wgmma(weights, v, acc, use_acc=~opened, is_async=True)


@jit
def _as_operand(weights: gl.tensor, smem: ForwardStorage) -> gl.tensor:
    return packed(gl.convert_layout(weights.to(smem.v.dtype), operand_layout(smem.v.shape[4])))


@jit
def _rows(
    work: WorkTile, smem: ForwardStorage, batch: BatchInfo, sizes: Sizes, CONSUMER: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where this consumer's queries are in per-query buffers, and which of them exist."""
    sequence = locate(batch, work.sample, pinned(sizes.q_rows), sizes.k_rows, sizes.offset)
    queries = work.start + CONSUMER * WGMMA_M + gl.arange(0, WGMMA_M, rows_layout(smem.k.shape[3]))
    return row_index(sequence, work.head, queries), queries < sequence.q_len


@jit
def _row_keys(
    count: gl.tensor,
    smem: ForwardStorage,
    batch: BatchInfo,
    dropout: Dropout,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> RowKeys:
    rows, exist = _rows(read_work_tile(smem.work_pipeline, count), smem, batch, sizes, CONSUMER)
    return row_keys(dropout, rows[:, None], exist[:, None])


@jit
def _mask_words(
    tile_info: gl.tensor,
    count: gl.tensor,
    smem: ForwardStorage,
    scoring: ScoreParams,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Start loading the tile's mask, ahead of the wait for this consumer's turn."""
    BLOCK_N: gl.constexpr = smem.k.shape[3]
    words = 0
    if scoring.mask_bits is not None:
        masked, key = (tile_info & MASKED) != 0, (tile_info >> FLAG_BITS) * BLOCK_N
        work = read_work_tile(smem.work_pipeline, count)
        query = work.start + CONSUMER * WGMMA_M
        words = load_bits(
            scoring, sizes, work.sample, work.head, query, key, masked, BLOCK_N // WGMMA_M, False
        )
    return words


@jit
def _scores(
    dots: gl.tensor,
    mask: gl.tensor,
    tile_info: gl.tensor,
    count: gl.tensor,
    smem: ForwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    if (tile_info & MASKED) != 0:
        query = read_work_tile(smem.work_pipeline, count).start + CONSUMER * WGMMA_M
        key = (tile_info >> FLAG_BITS) * dots.shape[1]
        dots = apply_mask(dots, mask, batch, scoring, sizes, query, key, False)
    return dots


@jit
def _dropped(
    weights: gl.tensor, row: RowKeys, step: gl.tensor, smem: ForwardStorage, dropout: Dropout
) -> gl.tensor:
    block = smem.columns.index(step & (smem.columns.shape[0] - 1))
    column = block.load(columns_layout(weights.shape[1]))[None, :]
    return pinned(drop(dropout, row, column, weights))


@jit
def _epilogue(
    acc: gl.tensor,
    state: Softmax,
    count: gl.tensor,
    out: gl.base_value,
    stats: SoftmaxStats,
    smem: ForwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> None:
    work = read_work_tile(smem.work_pipeline, count)
    consumer_release(smem.work_pipeline, count, ONLY_WGMMA_READ=True)
    rows, exist = _rows(work, smem, batch, sizes, CONSUMER)
    factor = finish_softmax(state, stats, scoring, work.head, rows, exist)
    acc *= gl.convert_layout(factor, rows_layout(acc.shape[1]))[:, None]
    send_rows(out, work.sample, work.head, work.start + CONSUMER * WGMMA_M, smem.out, CONSUMER, acc)


@jit
def _consume(
    out: gl.base_value,
    stats: SoftmaxStats,
    smem: ForwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = smem.k.shape[3]
    HEAD_DIM: gl.constexpr = smem.k.shape[4]
    step, count, opened = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    lowest = gl.full([WGMMA_M], float("-inf"), gl.float32, rows_layout(BLOCK_N))
    state = Softmax(lowest, gl.full([WGMMA_M], 0.0, gl.float32, rows_layout(BLOCK_N)))
    acc = zeros(HEAD_DIM)

    consumer_wait(smem.work_pipeline, count)
    if scoring.dropout is not None:
        row = _row_keys(count, smem, batch, scoring.dropout, sizes, CONSUMER)
    tile_info = wait_for_tile_info(smem.k_pipeline, step)
    mask = _mask_words(tile_info, count, smem, scoring, sizes, CONSUMER)
    pending = _start_dots(smem, count, step, CONSUMER)
    _pass_turn(smem, CONSUMER)
    dots = wgmma_wait(0, deps=[pending])
    consumer_release(smem.k_pipeline, step, ONLY_WGMMA_READ=scoring.dropout is None)
    scores = _scores(dots, mask, tile_info, count, smem, batch, scoring, sizes, CONSUMER)
    state, weights, rescale = softmax_step(state, scores, scoring)
    if scoring.dropout is not None:
        weights = _dropped(weights, row, step, smem, scoring.dropout)
    words = _as_operand(weights, smem)
    step += 1
    tile_info = wait_for_tile_info(smem.k_pipeline, step)

    while tile_info != END:
        opens = (tile_info & OPENS) != 0
        if opens:
            count += 1
            consumer_wait(smem.work_pipeline, count)
            if scoring.dropout is not None:
                row = _row_keys(count, smem, batch, scoring.dropout, sizes, CONSUMER)
        mask = _mask_words(tile_info, count, smem, scoring, sizes, CONSUMER)
        pending = _start_dots(smem, count, step, CONSUMER)
        operand = unpacked(words, smem.v)
        sums = _start_sums(smem, step - 1, operand, acc, opened)
        _pass_turn(smem, CONSUMER)
        dots = wgmma_wait(1, deps=[pending])
        consumer_release(smem.k_pipeline, step, ONLY_WGMMA_READ=scoring.dropout is None)
        scores = _scores(dots, mask, tile_info, count, smem, batch, scoring, sizes, CONSUMER)
        closed = state
        state = Softmax(gl.where(opens, lowest, state.row_max), gl.where(opens, 0.0, state.row_sum))
        state, weights, rescale = softmax_step(state, scores, scoring)
        if scoring.dropout is not None:
            weights = _dropped(weights, row, step, smem, scoring.dropout)
        # This barrier must stand between the softmax and the next wait. It ends a basic block,
        # within which ptxas would hoist that wait above the exponentials, and lose the overlap.
        tile_info = wait_for_tile_info(smem.k_pipeline, step + 1)
        acc, operand = wgmma_wait(0, deps=[sums, operand])
        consumer_release(smem.v_pipeline, step - 1, ONLY_WGMMA_READ=True)
        words = _as_operand(weights, smem)
        if opens:
            _epilogue(acc, closed, count - 1, out, stats, smem, batch, scoring, sizes, CONSUMER)
        acc *= gl.convert_layout(rescale, rows_layout(HEAD_DIM))[:, None]
        opened = opens
        step += 1

    operand = unpacked(words, smem.v)
    sums = _start_sums(smem, step - 1, operand, acc, opened)
    acc, operand = wgmma_wait(0, deps=[sums, operand])
    _epilogue(acc, state, count, out, stats, smem, batch, scoring, sizes, CONSUMER)
    tma_wait(0)


@jit(do_not_specialize=Sizes._fields)
def attention_hopper_forward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    columns: gl.base_value | None,
    stats: SoftmaxStats,
    work_counter: gl.tensor | None,
    batch: BatchInfo,
    scoring: ScoreParams,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    l2_swizzle: int,
    work_tiles: int,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    """The first five are TMA descriptors. There are at most `work_tiles` programs."""
    sizes = Sizes(q_rows, k_rows, offset, tiles, l2_swizzle, work_tiles)
    k_blocks = new_blocks(k, STAGES)
    smem = ForwardStorage(
        new_pipeline(2, CONSUMERS),
        new_blocks(q, 2 * CONSUMERS),
        new_pipeline(STAGES, CONSUMERS),
        k_blocks,
        k_blocks if columns is None else new_blocks(columns, 2 * STAGES),
        new_pipeline(STAGES, CONSUMERS),
        new_blocks(v, STAGES),
        new_blocks(out, CONSUMERS),
        new_barriers(CONSUMERS, 1),
    )
    fence()
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (out, stats, smem, batch, scoring, sizes, 0)),
                (_consume, (out, stats, smem, batch, scoring, sizes, 1)),
                (produce, (q, k, v, columns, work_counter, smem, batch, scoring, sizes)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (out, stats, smem, batch, scoring, sizes, 0)),
                (_consume, (out, stats, smem, batch, scoring, sizes, 1)),
                (_consume, (out, stats, smem, batch, scoring, sizes, 2)),
                (produce, (q, k, v, columns, work_counter, smem, batch, scoring, sizes)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
