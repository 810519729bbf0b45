"""The forward kernel: a persistent TMA producer, and consumers of 64 queries each.

A consumer issues `q @ k[j].T` and `weights[j - 1] @ v[j - 1]` together, then lets the next consumer
have the tensor cores while it computes `weights[j]`. The stream of tiles runs on from one job into
the next, so the tensor cores are also busy while a job's output is written.
"""

from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Batch, locate, row_index
from fusedformer.kernels.attention.device.softmax import (
    Softmax,
    Statistics,
    finish_softmax,
    softmax_step,
)
from fusedformer.kernels.attention.hopper.forward_loads import Shared, produce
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
from fusedformer.kernels.attention.hopper.mask import hide, load_bits
from fusedformer.kernels.attention.hopper.pipeline import (
    new_barriers,
    new_ring,
    receive,
    release,
    slot_of,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    OPENS,
    Job,
    Sizes,
    read_job,
    receive_ticket,
)
from fusedformer.kernels.attention.hopper.smem import (
    PART,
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
from fusedformer.kernels.common.dropout import Dropout, RowKeys, drop, kept, row_keys
from fusedformer.kernels.common.strided import Strided


@jit
def _start_dots(
    shared: Shared, count: gl.tensor, step: gl.tensor, CONSUMER: gl.constexpr
) -> gl.base_value:
    """Wait for this consumer's turn, and issue `q @ k.T`."""
    CONSUMERS: gl.constexpr = shared.turns.shape[0]
    q = matrix(shared.q, slot_of(shared.jobs, count) * CONSUMERS + CONSUMER)
    k = matrix(shared.k, slot_of(shared.keys, step))
    mbarrier.wait(shared.turns.index(CONSUMER), (step + (1 if CONSUMER == 0 else 0)) & 1)
    return start_product(q, k.permute((1, 0)))


@jit
def _pass_turn(shared: Shared, CONSUMER: gl.constexpr) -> None:
    sync_threads()
    mbarrier.arrive(shared.turns.index((CONSUMER + 1) % shared.turns.shape[0]))


@jit
def _start_sums(
    shared: Shared, step: gl.tensor, weights: gl.tensor, total: gl.tensor, opened: gl.tensor
) -> gl.base_value:
    """Issue `weights @ v`, added to `total` unless the tile `opened` its job."""
    receive(shared.weighted, step)
    v = matrix(shared.v, slot_of(shared.weighted, step))
    return wgmma(weights, v, total, use_acc=~opened, is_async=True)


@jit
def _as_operand(weights: gl.tensor, shared: Shared) -> gl.tensor:
    return packed(gl.convert_layout(weights.to(shared.v.dtype), operand_layout(shared.v.shape[4])))


@jit
def _rows(
    job: Job, shared: Shared, batch: Batch, sizes: Sizes, CONSUMER: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where this consumer's queries are in per-query buffers, and which of them exist."""
    sequence = locate(batch, job.sample, pinned(sizes.q_rows), sizes.k_rows, sizes.offset)
    queries = job.own + CONSUMER * PART + gl.arange(0, PART, rows_layout(shared.k.shape[3]))
    return row_index(sequence, job.head, queries), queries < sequence.q_len


@jit
def _row_keys(
    count: gl.tensor,
    shared: Shared,
    batch: Batch,
    dropout: Dropout,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> RowKeys:
    rows, exist = _rows(read_job(shared.jobs, count), shared, batch, sizes, CONSUMER)
    return row_keys(dropout, rows[:, None], exist[:, None])


@jit
def _mask_words(
    ticket: gl.tensor,
    count: gl.tensor,
    bits: Strided | None,
    shared: Shared,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Start loading the tile's mask, ahead of the wait for this consumer's turn."""
    COLUMNS: gl.constexpr = shared.k.shape[3]
    words = 0
    if bits is not None:
        masked, key = (ticket & MASKED) != 0, (ticket >> FLAG_BITS) * COLUMNS
        job = read_job(shared.jobs, count)
        query = job.own + CONSUMER * PART
        words = load_bits(bits, sizes, job.sample, job.head, query, key, masked, COLUMNS // PART)
    return words


@jit
def _scores(
    dots: gl.tensor,
    mask: gl.tensor,
    ticket: gl.tensor,
    count: gl.tensor,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    if (ticket & MASKED) != 0:
        query = read_job(shared.jobs, count).own + CONSUMER * PART
        key = (ticket >> FLAG_BITS) * dots.shape[1]
        dots = hide(dots, mask, batch, rules, sizes, query, key, False)
    return dots


@jit
def _dropped(
    weights: gl.tensor, row: RowKeys, step: gl.tensor, shared: Shared, dropout: Dropout
) -> gl.tensor:
    block = shared.columns.index(step & (shared.columns.shape[0] - 1))
    column = block.load(columns_layout(weights.shape[1]))[None, :]
    return pinned(drop(dropout, kept(dropout, row, column), weights))


@jit
def _close_job(
    total: gl.tensor,
    state: Softmax,
    count: gl.tensor,
    out: gl.base_value,
    statistics: Statistics,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> None:
    job = read_job(shared.jobs, count)
    release(shared.jobs, count)
    rows, exist = _rows(job, shared, batch, sizes, CONSUMER)
    factor = finish_softmax(state, statistics, rules, job.head, rows, exist)
    total *= gl.convert_layout(factor, rows_layout(total.shape[1]))[:, None]
    send_rows(out, job.sample, job.head, job.own + CONSUMER * PART, shared.out, CONSUMER, total)


@jit
def _consume(
    out: gl.base_value,
    statistics: Statistics,
    bits: Strided | None,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = shared.k.shape[3]
    DIM: gl.constexpr = shared.k.shape[4]
    step, count, opened = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    lowest = gl.full([PART], float("-inf"), gl.float32, rows_layout(COLUMNS))
    state = Softmax(lowest, gl.full([PART], 0.0, gl.float32, rows_layout(COLUMNS)))
    total = zeros(DIM)

    receive(shared.jobs, count)
    if rules.dropout is not None:
        row = _row_keys(count, shared, batch, rules.dropout, sizes, CONSUMER)
    ticket = receive_ticket(shared.keys, step)
    mask = _mask_words(ticket, count, bits, shared, sizes, CONSUMER)
    pending = _start_dots(shared, count, step, CONSUMER)
    _pass_turn(shared, CONSUMER)
    dots = wgmma_wait(0, deps=[pending])
    release(shared.keys, step)
    scores = _scores(dots, mask, ticket, count, shared, batch, rules, sizes, CONSUMER)
    state, weights, rescale = softmax_step(state, scores, rules)
    if rules.dropout is not None:
        weights = _dropped(weights, row, step, shared, rules.dropout)
    words = _as_operand(weights, shared)
    step += 1
    ticket = receive_ticket(shared.keys, step)

    while ticket != END:
        opens = (ticket & OPENS) != 0
        if opens:
            count += 1
            receive(shared.jobs, count)
            if rules.dropout is not None:
                row = _row_keys(count, shared, batch, rules.dropout, sizes, CONSUMER)
        mask = _mask_words(ticket, count, bits, shared, sizes, CONSUMER)
        pending = _start_dots(shared, count, step, CONSUMER)
        operand = unpacked(words, shared.v)
        sums = _start_sums(shared, step - 1, operand, total, opened)
        _pass_turn(shared, CONSUMER)
        dots = wgmma_wait(1, deps=[pending])
        release(shared.keys, step)
        scores = _scores(dots, mask, ticket, count, shared, batch, rules, sizes, CONSUMER)
        closed = state
        state = Softmax(gl.where(opens, lowest, state.peak), gl.where(opens, 0.0, state.total))
        state, weights, rescale = softmax_step(state, scores, rules)
        if rules.dropout is not None:
            weights = _dropped(weights, row, step, shared, rules.dropout)
        # This barrier must stand between the softmax and the next wait. It ends a basic block,
        # within which ptxas would hoist that wait above the exponentials, and lose the overlap.
        ticket = receive_ticket(shared.keys, step + 1)
        total, operand = wgmma_wait(0, deps=[sums, operand])
        release(shared.weighted, step - 1)
        words = _as_operand(weights, shared)
        if opens:
            _close_job(
                total, closed, count - 1, out, statistics, shared, batch, rules, sizes, CONSUMER
            )
        total *= gl.convert_layout(rescale, rows_layout(DIM))[:, None]
        opened = opens
        step += 1

    operand = unpacked(words, shared.v)
    sums = _start_sums(shared, step - 1, operand, total, opened)
    total, operand = wgmma_wait(0, deps=[sums, operand])
    _close_job(total, state, count, out, statistics, shared, batch, rules, sizes, CONSUMER)
    tma_wait(0)


@jit(do_not_specialize=Sizes._fields)
def attention_hopper_forward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    columns: gl.base_value | None,
    statistics: Statistics,
    bits: Strided | None,
    claimed: gl.tensor | None,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    cohort: int,
    jobs: int,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    """The first five are TMA descriptors. There are at most `jobs` programs."""
    sizes = Sizes(q_rows, k_rows, offset, tiles, cohort, jobs)
    k_blocks = new_blocks(k, STAGES)
    shared = Shared(
        new_ring(2, CONSUMERS),
        new_blocks(q, 2 * CONSUMERS),
        new_ring(STAGES, CONSUMERS),
        k_blocks,
        k_blocks if columns is None else new_blocks(columns, 2 * STAGES),
        new_ring(STAGES, CONSUMERS),
        new_blocks(v, STAGES),
        new_blocks(out, CONSUMERS),
        new_barriers(CONSUMERS, 1),
    )
    fence()
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (out, statistics, bits, shared, batch, rules, sizes, 0)),
                (_consume, (out, statistics, bits, shared, batch, rules, sizes, 1)),
                (produce, (q, k, v, columns, claimed, shared, batch, rules, sizes)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (out, statistics, bits, shared, batch, rules, sizes, 0)),
                (_consume, (out, statistics, bits, shared, batch, rules, sizes, 1)),
                (_consume, (out, statistics, bits, shared, batch, rules, sizes, 2)),
                (produce, (q, k, v, columns, claimed, shared, batch, rules, sizes)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
