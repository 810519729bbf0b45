"""The backward kernel: one pass of five products over `[k, q]` tiles.

A job is 128 keys of one key head, and each of two consumers keeps dK and dV of 64 of them. The
consumers exchange their score gradients through shared memory, so that each can form a 64 by 64
block of dQ over all 128 keys. TMA adds those blocks into an fp32 buffer, in no fixed order.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.gradients import Recomputed, scores_gradient, through_dropout
from fusedformer.kernels.attention.hopper.buffers import (
    PART,
    columns_layout,
    matrix,
    new_blocks,
    operand_layout,
    rows_layout,
    send_rows,
    stage,
    start_product,
    zeros,
)
from fusedformer.kernels.attention.hopper.language import (
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
    tma_add,
    tma_load,
    tma_wait,
    wgmma,
    wgmma_wait,
)
from fusedformer.kernels.attention.hopper.queries import (
    ADDEND,
    DELTA,
    MULTIPLIER,
    SHIFT,
    field_count,
    in_thread_order,
    tile_number,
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
    Job,
    Sizes,
    next_ticket,
    next_work,
    read_job,
    write_job,
)
from fusedformer.kernels.attention.ranges import Walk, query_span
from fusedformer.kernels.attention.scores import Rules, scores_of
from fusedformer.kernels.attention.sequences import Batch, locate, schedule
from fusedformer.kernels.attention.softmax import folded_probabilities
from fusedformer.kernels.dropout import RowKeys, column_keys, kept

_KEYS = gl.constexpr(128)


class Shared(NamedTuple):
    """The kernel's shared memory. A tile of queries has one part, or two at head dim 64."""

    jobs: Ring  # One slot. Notes: the `Job`.
    k: gl.shared_memory_descriptor  # A block for each consumer.
    v: gl.shared_memory_descriptor
    queries: Ring  # Notes: the ticket, the head, and the tile's first row in the buffer for dQ.
    q: gl.shared_memory_descriptor  # A block for each slot and part.
    d_out: gl.shared_memory_descriptor
    fields: gl.shared_memory_descriptor  # A block for each slot, part and field.
    exchanged: gl.shared_memory_descriptor  # One barrier.
    d_dots: gl.shared_memory_descriptor  # A block for each of two steps, part and consumer.
    dq: gl.shared_memory_descriptor  # A block for each consumer.
    results: gl.shared_memory_descriptor  # The same, for dV and then dK.


@jit
def _load_keys(
    k: gl.base_value, v: gl.base_value, shared: Shared, count: gl.tensor, job: Job
) -> None:
    reserve(shared.jobs, count)
    write_job(shared.jobs, count, job)
    full = publish(shared.jobs, count, 4 * k.block_type.nbytes)
    for half in gl.static_range(2):
        tma_load(k, [job.sample, job.head, job.own + half * PART, 0], full, shared.k.index(half))
        tma_load(v, [job.sample, job.head, job.own + half * PART, 0], full, shared.v.index(half))


@jit
def _load_queries(
    q: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    shared: Shared,
    step: gl.tensor,
    place: Job,
    number: gl.tensor,
    PARTS: gl.constexpr,
    FIELDS: gl.constexpr,
) -> None:
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + FIELDS * fields.block_type.nbytes
    full = publish(shared.queries, step, PARTS * BYTES)
    for part in gl.static_range(PARTS):
        index = slot_of(shared.queries, step) * PARTS + part
        first = place.own + part * PART
        tma_load(q, [place.sample, place.head, first, 0], full, shared.q.index(index))
        tma_load(d_out, [place.sample, place.head, first, 0], full, shared.d_out.index(index))
        for field in gl.static_range(FIELDS):
            start = ((number * FIELDS + field) * PARTS + part) * PART
            tma_load(fields, [start], full, shared.fields.index(index * FIELDS + field))


@jit
def _produce(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    claimed: gl.tensor | None,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    PARTS: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = PARTS * PART
    FIELDS: gl.constexpr = field_count(rules.dropout is not None)
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    work = gl.program_id(0)
    while work < sizes.jobs:
        kv_heads = batch.heads // batch.group
        sample, kv_head, rank = schedule(work, sizes.jobs, sizes.tiles, kv_heads, sizes.cohort)
        own = rank * _KEYS
        _load_keys(k, v, shared, count, Job(sample, kv_head, own))
        sequence = locate(batch, sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        span = query_span(rules, sequence, own, _KEYS, ROWS)
        # Keys past the end are zeros. Unmasked, their weights could overflow and spoil dQ.
        ragged = gl.where(own + _KEYS > sequence.k_len, MASKED, 0)
        for member in range(batch.group):
            walk = Walk(kv_head * batch.group + member, own)
            ticket = next_ticket(rules, sequence, span, walk, span.first, ROWS, _KEYS, False)
            while ticket != END:
                tile = ticket >> FLAG_BITS
                number = tile_number(batch, sequence, walk.head, tile, ROWS)
                reserve(shared.queries, step)
                write_note(shared.queries, step, 0, ticket | ragged)
                write_note(shared.queries, step, 1, walk.head)
                write_note(shared.queries, step, 2, number)
                place = Job(sample, walk.head, tile * ROWS)
                _load_queries(q, d_out, fields, shared, step, place, number, PARTS, FIELDS)
                step += 1
                ticket = next_ticket(rules, sequence, span, walk, tile + 1, ROWS, _KEYS, False)
        _publish_end(shared.queries, step)
        step += 1
        count += 1
        work = next_work(work, claimed)
    _publish_end(shared.jobs, count)


@jit
def _publish_end(ring: Ring, step: gl.tensor) -> None:
    reserve(ring, step)
    write_note(ring, step, 0, END)
    publish(ring, step, 0)


@jit
def _field(shared: Shared, index: gl.tensor, FIELD: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """One value for each query, that is for each column, of the part in block `index`."""
    FIELDS: gl.constexpr = shared.fields.shape[0] // shared.q.shape[0]
    values = shared.fields.index(index * FIELDS + FIELD).load(columns_layout(PART))
    return values.to(DTYPE, bitcast=True)[None, :]


@jit
def _keys(job: Job, CONSUMER: gl.constexpr) -> gl.tensor:
    return (job.own + CONSUMER * PART + gl.arange(0, PART, rows_layout(PART)))[:, None]


@jit
def _start_dq(
    shared: Shared, done: gl.tensor, PARTS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.base_value:
    """Issue this consumer's block of dQ: its part of the queries, or its half of the dims."""
    fence()
    sync_threads()
    mbarrier.arrive(shared.exchanged.index(0))
    # Passing this also shows that the other consumer has read the previous step's blocks.
    mbarrier.wait(shared.exchanged.index(0), done & 1)
    first = ((done & 1) * PARTS + CONSUMER % PARTS) * 2
    low, high = matrix(shared.k, 0), matrix(shared.k, 1)
    if PARTS == 1:
        low, high = low.slice(CONSUMER * PART, PART, 1), high.slice(CONSUMER * PART, PART, 1)
    pending = start_product(shared.d_dots.index(first).permute((1, 0)), low)
    return wgmma(shared.d_dots.index(first + 1).permute((1, 0)), high, pending, is_async=True)


@jit
def _consume(
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    DIM: gl.constexpr = shared.k.shape[4]
    step, done, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    receive(shared.jobs, count)
    while read_note(shared.jobs, count, 0) != END:
        k, v = matrix(shared.k, CONSUMER), matrix(shared.v, CONSUMER)
        if DIM == 64:
            # There are registers to spare, and shared memory's bandwidth is what runs out.
            k, v = k.load(operand_layout(PART)), v.load(operand_layout(PART))
        if rules.dropout is not None:
            own_keys = column_keys(rules.dropout, _keys(read_job(shared.jobs, count), CONSUMER))
        k_total, v_total = zeros(DIM), zeros(DIM)
        receive(shared.queries, step)
        ticket = read_note(shared.queries, step, 0)
        while ticket != END:
            for part in gl.static_range(PARTS):
                index = slot_of(shared.queries, step) * PARTS + part
                q, d_out = matrix(shared.q, index), matrix(shared.d_out, index)
                pending_dots = start_product(k, q.permute((1, 0)))
                pending_weights = start_product(v, d_out.permute((1, 0)))
                scores = wgmma_wait(1, deps=[pending_dots])
                if (ticket & MASKED) != 0:
                    job, head = read_job(shared.jobs, count), read_note(shared.queries, step, 1)
                    sequence = locate(batch, job.sample, sizes.q_rows, sizes.k_rows, sizes.offset)
                    first = ((ticket >> FLAG_BITS) * PARTS + part) * PART
                    queries = (first + gl.arange(0, PART, columns_layout(PART)))[None, :]
                    keys = _keys(job, CONSUMER)
                    scores = scores_of(scores, rules, sequence, head, queries, keys, True)
                shift = _field(shared, index, SHIFT, gl.float32)
                probabilities = folded_probabilities(scores, shift, rules)
                dropped = probabilities
                if rules.dropout is not None:
                    multiplier = _field(shared, index, MULTIPLIER, gl.int32)
                    row = RowKeys(multiplier, _field(shared, index, ADDEND, gl.int32))
                    keep = kept(rules.dropout, row, own_keys)
                    dropped = through_dropout(probabilities, keep, rules)
                weights = gl.convert_layout(dropped.to(dv.dtype), operand_layout(DIM))
                pending_v = wgmma(weights, d_out, v_total, is_async=True)

                d_weights = wgmma_wait(1, deps=[pending_weights])
                if rules.dropout is not None:
                    d_weights = through_dropout(d_weights, keep, rules)
                tile = Recomputed(scores, probabilities, dropped, d_weights)
                rounded = scores_gradient(tile, _field(shared, index, DELTA, gl.float32))
                rounded = rounded.to(dk.dtype)
                shared.d_dots.index(((done & 1) * PARTS + part) * 2 + CONSUMER).store(rounded)
                d_dots = gl.convert_layout(rounded, operand_layout(DIM))
                if part == PARTS - 1:
                    pending_q = _start_dq(shared, done, PARTS, CONSUMER)
                pending_k = wgmma(d_dots, q, k_total, is_async=True)
                if part == PARTS - 1:
                    q_total, weights = wgmma_wait(1, deps=[pending_q, weights])
                    block = read_note(shared.queries, step, 2) * 2 + CONSUMER
                    stage(shared.dq.index(CONSUMER), in_thread_order(q_total))
                    tma_add(dq, [block * shared.dq.shape[1], 0], shared.dq.index(CONSUMER))
                    k_total, v_total, d_dots = wgmma_wait(0, deps=[pending_k, pending_v, d_dots])
                else:
                    k_total, v_total, d_dots, weights = wgmma_wait(
                        0, deps=[pending_k, pending_v, d_dots, weights]
                    )
            release(shared.queries, step)
            step += 1
            done += 1
            receive(shared.queries, step)
            ticket = read_note(shared.queries, step, 0)

        finished = read_job(shared.jobs, count)
        release(shared.jobs, count)
        release(shared.queries, step)
        sample, kv_head, own = finished.sample, finished.head, finished.own + CONSUMER * PART
        send_rows(dv, sample, kv_head, own, shared.results, CONSUMER, v_total)
        send_rows(dk, sample, kv_head, own, shared.results, CONSUMER, k_total * rules.scale)
        step += 1
        count += 1
        receive(shared.jobs, count)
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
    claimed: gl.tensor | None,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    cohort: int,
    jobs: int,
    PARTS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    """The first eight are TMA descriptors; `queries.py` has the layout of `fields` and `dq`."""
    sizes = Sizes(q_rows, k_rows, offset, tiles, cohort, jobs)
    FIELDS: gl.constexpr = field_count(rules.dropout is not None)
    SQUARE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    shared = Shared(
        new_ring(1, 2),
        new_blocks(k, 2),
        new_blocks(v, 2),
        new_ring(STAGES, 2),
        new_blocks(q, STAGES * PARTS),
        new_blocks(d_out, STAGES * PARTS),
        new_blocks(fields, STAGES * PARTS * FIELDS),
        new_barriers(1, 2),
        gl.allocate_shared_memory(q.dtype, [4 * PARTS, PART, PART], SQUARE),
        new_blocks(dq, 2),
        new_blocks(dk, 2),
    )
    fence()
    gl.warp_specialize(
        [
            (_consume, (dq, dk, dv, shared, batch, rules, sizes, PARTS, 0)),
            (_consume, (dq, dk, dv, shared, batch, rules, sizes, PARTS, 1)),
            (_produce, (q, k, v, d_out, fields, claimed, shared, batch, rules, sizes, PARTS)),
        ],
        [4, 1],
        [REGISTERS, PRODUCER_REGISTERS],
    )
