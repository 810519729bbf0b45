"""The forward kernel: a persistent TMA producer, and consumers of 64 queries each.

A consumer issues `q @ k[j].T` and `weights[j - 1] @ v[j - 1]` together, then lets the next consumer
have the tensor cores while it computes `weights[j]`. The stream of tiles runs on from one job into
the next, so the tensor cores are also busy while a job's output is written.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.hopper.buffers import (
    PART,
    columns_layout,
    matrix,
    new_blocks,
    operand_layout,
    rows_layout,
    send_rows,
    start_product,
    zeros,
)
from fusedformer.kernels.attention.hopper.language import (
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
    tma_load,
    tma_wait,
    wgmma,
    wgmma_wait,
)
from fusedformer.kernels.attention.hopper.rings import (
    Ring,
    new_barriers,
    new_ring,
    publish,
    read_note,
    receive,
    release,
    reserve,
    slot_of,
    write_note,
)
from fusedformer.kernels.attention.hopper.tickets import (
    END,
    FLAG_BITS,
    MASKED,
    OPENS,
    Job,
    Sizes,
    next_ticket,
    next_work,
    read_job,
    write_job,
)
from fusedformer.kernels.attention.ranges import Walk, key_span
from fusedformer.kernels.attention.scores import Rules, scores_of, survivors
from fusedformer.kernels.attention.sequences import Batch, locate, row_index, schedule
from fusedformer.kernels.attention.softmax import Softmax, Statistics, finish_softmax, softmax_step
from fusedformer.kernels.dropout import drop


class Shared(NamedTuple):
    """The kernel's shared memory."""

    jobs: Ring  # Notes: the `Job`.
    q: gl.shared_memory_descriptor  # A block for each slot and consumer.
    keys: Ring  # Notes: the ticket.
    k: gl.shared_memory_descriptor
    weighted: Ring
    v: gl.shared_memory_descriptor
    out: gl.shared_memory_descriptor  # A block for each consumer.
    turns: gl.shared_memory_descriptor  # A barrier for each consumer.


@jit
def _load_tile(
    tensor: gl.base_value,
    ring: Ring,
    blocks: gl.shared_memory_descriptor,
    step: gl.tensor,
    place: Job,
) -> None:
    full = publish(ring, step, tensor.block_type.nbytes)
    block = blocks.index(slot_of(ring, step))
    tma_load(tensor, [place.sample, place.head, place.own, 0], full, block)


@jit
def _load_values(v: gl.base_value, shared: Shared, step: gl.tensor, place: Job) -> None:
    reserve(shared.weighted, step)
    _load_tile(v, shared.weighted, shared.v, step, place)


@jit
def _load_queries(q: gl.base_value, shared: Shared, count: gl.tensor, job: Job) -> None:
    CONSUMERS: gl.constexpr = shared.turns.shape[0]
    reserve(shared.jobs, count)
    write_job(shared.jobs, count, job)
    full = publish(shared.jobs, count, CONSUMERS * q.block_type.nbytes)
    for part in gl.static_range(CONSUMERS):
        block = shared.q.index(slot_of(shared.jobs, count) * CONSUMERS + part)
        tma_load(q, [job.sample, job.head, job.own + part * PART, 0], full, block)


@jit
def _produce(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    claimed: gl.tensor | None,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
) -> None:
    ROWS: gl.constexpr = shared.turns.shape[0] * PART
    COLUMNS: gl.constexpr = shared.k.shape[3]
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    behind = Job(step, step, step)  # V runs a tile behind K, as the consumers need it.
    work = gl.program_id(0)
    while work < sizes.jobs:
        sample, head, rank = schedule(work, sizes.jobs, sizes.tiles, batch.heads, sizes.cohort)
        walk = Walk(head, (sizes.tiles - 1 - rank) * ROWS)
        kv_head = head // batch.group
        sequence = locate(batch, sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        span = key_span(rules, sequence, walk.own, ROWS, COLUMNS)
        ticket = next_ticket(rules, sequence, span, walk, span.first, ROWS, COLUMNS, True)
        # Queries that see nothing get the tile past the last key: TMA fills it with zeros.
        nothing = ((sizes.k_rows + COLUMNS - 1) // COLUMNS << FLAG_BITS) | MASKED
        ticket = gl.where(ticket == END, nothing, ticket) | OPENS
        while ticket != END:
            tile = ticket >> FLAG_BITS
            place = Job(sample, kv_head, tile * COLUMNS)
            reserve(shared.keys, step)
            write_note(shared.keys, step, 0, ticket)
            _load_tile(k, shared.keys, shared.k, step, place)
            # After K: with jobs of one tile, the consumers free Q's slot only once they have it.
            if (ticket & OPENS) != 0:
                _load_queries(q, shared, count, Job(sample, head, walk.own))
            if step > 0:
                _load_values(v, shared, step - 1, behind)
            behind = place
            step += 1
            ticket = next_ticket(rules, sequence, span, walk, tile + 1, ROWS, COLUMNS, True)
        count += 1
        work = next_work(work, claimed)
    reserve(shared.keys, step)
    write_note(shared.keys, step, 0, END)
    publish(shared.keys, step, 0)
    _load_values(v, shared, step - 1, behind)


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
    shared: Shared, step: gl.tensor, weights: gl.tensor, total: gl.tensor
) -> gl.base_value:
    """Issue `total + weights @ v`."""
    receive(shared.weighted, step)
    return wgmma(weights, matrix(shared.v, slot_of(shared.weighted, step)), total, is_async=True)


@jit
def _weigh(
    dots: gl.tensor,
    state: Softmax,
    ticket: gl.tensor,
    count: gl.tensor,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """The softmax step of one tile, with its mask and dropout."""
    COLUMNS: gl.constexpr = dots.shape[1]
    scores = dots
    if (ticket & MASKED) != 0:
        job = read_job(shared.jobs, count)
        sequence = locate(batch, job.sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        queries, keys = _queries(job, COLUMNS, CONSUMER)[:, None], _keys(ticket, COLUMNS)
        scores = scores_of(dots, rules, sequence, job.head, queries, keys, True)
    state, weights, rescale = softmax_step(state, scores, rules)
    if rules.dropout is not None:
        job = read_job(shared.jobs, count)
        sequence = locate(batch, job.sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        queries, keys = _queries(job, COLUMNS, CONSUMER)[:, None], _keys(ticket, COLUMNS)
        keep = survivors(weights, rules.dropout, sequence, job.head, queries, keys, True)
        weights = drop(rules.dropout, keep, weights)
    return state, weights, rescale


@jit
def _queries(job: Job, COLUMNS: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    return job.own + CONSUMER * PART + gl.arange(0, PART, rows_layout(COLUMNS))


@jit
def _keys(ticket: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    first = (ticket >> FLAG_BITS) * COLUMNS
    return (first + gl.arange(0, COLUMNS, columns_layout(COLUMNS)))[None, :]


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
    sequence = locate(batch, job.sample, sizes.q_rows, sizes.k_rows, sizes.offset)
    queries = _queries(job, shared.k.shape[3], CONSUMER)
    rows = row_index(sequence, job.head, queries)
    factor = finish_softmax(state, statistics, rules, job.head, rows, queries < sequence.q_len)
    total *= gl.convert_layout(factor, rows_layout(total.shape[1]))[:, None]
    send_rows(out, job.sample, job.head, job.own + CONSUMER * PART, shared.out, CONSUMER, total)


@jit
def _consume(
    out: gl.base_value,
    statistics: Statistics,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    CONSUMER: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = shared.k.shape[3]
    DIM: gl.constexpr = shared.k.shape[4]
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    lowest = gl.full([PART], float("-inf"), gl.float32, rows_layout(COLUMNS))
    state = Softmax(lowest, gl.full([PART], 0.0, gl.float32, rows_layout(COLUMNS)))
    total = zeros(DIM)

    receive(shared.jobs, count)
    receive(shared.keys, step)
    ticket = read_note(shared.keys, step, 0)
    pending_dots = _start_dots(shared, count, step, CONSUMER)
    _pass_turn(shared, CONSUMER)
    dots = wgmma_wait(0, deps=[pending_dots])
    release(shared.keys, step)
    state, fresh, rescale = _weigh(
        dots, state, ticket, count, shared, batch, rules, sizes, CONSUMER
    )
    weights = gl.convert_layout(fresh.to(out.dtype), operand_layout(DIM))
    step += 1
    receive(shared.keys, step)
    ticket = read_note(shared.keys, step, 0)

    while ticket != END:
        opens = (ticket & OPENS) != 0
        if opens:
            count += 1
            receive(shared.jobs, count)
        pending_dots = _start_dots(shared, count, step, CONSUMER)
        pending_total = _start_sums(shared, step - 1, weights, total)
        _pass_turn(shared, CONSUMER)
        dots = wgmma_wait(1, deps=[pending_dots])
        release(shared.keys, step)

        closed = state
        state = Softmax(gl.where(opens, lowest, state.peak), gl.where(opens, 0.0, state.total))
        state, fresh, rescale = _weigh(
            dots, state, ticket, count, shared, batch, rules, sizes, CONSUMER
        )
        # This wait must stand between the softmax and the next one. It ends a basic block, within
        # which ptxas would hoist the wgmma wait above the exponentials, and so lose the overlap.
        receive(shared.keys, step + 1)
        ticket = read_note(shared.keys, step + 1, 0)
        total, weights = wgmma_wait(0, deps=[pending_total, weights])
        release(shared.weighted, step - 1)

        weights = gl.convert_layout(fresh.to(out.dtype), operand_layout(DIM))
        if opens:
            _close_job(
                total, closed, count - 1, out, statistics, shared, batch, rules, sizes, CONSUMER
            )
            total = zeros(DIM)
        total *= gl.convert_layout(rescale, rows_layout(DIM))[:, None]
        step += 1

    total, weights = wgmma_wait(0, deps=[_start_sums(shared, step - 1, weights, total), weights])
    _close_job(total, state, count, out, statistics, shared, batch, rules, sizes, CONSUMER)
    tma_wait(0)


@jit(do_not_specialize=Sizes._fields)
def attention_hopper_forward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    statistics: Statistics,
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
    """`q`, `k`, `v` and `out` are TMA descriptors. There are at most `jobs` programs."""
    sizes = Sizes(q_rows, k_rows, offset, tiles, cohort, jobs)
    shared = Shared(
        new_ring(2, CONSUMERS),
        new_blocks(q, 2 * CONSUMERS),
        new_ring(STAGES, CONSUMERS),
        new_blocks(k, STAGES),
        new_ring(STAGES, CONSUMERS),
        new_blocks(v, STAGES),
        new_blocks(out, CONSUMERS),
        new_barriers(CONSUMERS, 1),
    )
    fence()
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (out, statistics, shared, batch, rules, sizes, 0)),
                (_consume, (out, statistics, shared, batch, rules, sizes, 1)),
                (_produce, (q, k, v, claimed, shared, batch, rules, sizes)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (out, statistics, shared, batch, rules, sizes, 0)),
                (_consume, (out, statistics, shared, batch, rules, sizes, 1)),
                (_consume, (out, statistics, shared, batch, rules, sizes, 2)),
                (_produce, (q, k, v, claimed, shared, batch, rules, sizes)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
