"""The forward kernel's shared memory, and the producer warp that fills it."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import Walk, key_span
from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Batch, locate
from fusedformer.kernels.attention.hopper.language import (
    gl,
    jit,
    tma_load,
)
from fusedformer.kernels.attention.hopper.pipeline import (
    Ring,
    publish,
    reserve,
    slot_of,
    write_note,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    OPENS,
    Job,
    Sizes,
    job_of,
    next_ticket,
    next_work,
    publish_end,
    write_job,
)
from fusedformer.kernels.attention.hopper.smem import (
    PART,
)


class Shared(NamedTuple):
    """The kernel's shared memory."""

    jobs: Ring  # Notes: the `Job`.
    q: gl.shared_memory_descriptor  # A block for each slot and consumer.
    keys: Ring  # Notes: the ticket.
    k: gl.shared_memory_descriptor
    # Dropout's column keys come with K but are needed for longer, so they have twice its slots.
    columns: gl.shared_memory_descriptor
    weighted: Ring
    v: gl.shared_memory_descriptor
    out: gl.shared_memory_descriptor  # A block for each consumer.
    turns: gl.shared_memory_descriptor  # A barrier for each consumer.


@jit
def _load_keys(
    k: gl.base_value,
    columns: gl.base_value | None,
    shared: Shared,
    step: gl.tensor,
    ticket: gl.tensor,
    place: Job,
) -> None:
    reserve(shared.keys, step)
    write_note(shared.keys, step, 0, ticket)
    EXTRA: gl.constexpr = 0 if columns is None else columns.block_type.nbytes
    full = publish(shared.keys, step, k.block_type.nbytes + EXTRA)
    block = shared.k.index(slot_of(shared.keys, step))
    tma_load(k, [place.sample, place.head, place.own, 0], full, block)
    if columns is not None:
        block = shared.columns.index(step & (shared.columns.shape[0] - 1))
        tma_load(columns, [place.own], full, block)


@jit
def _load_values(v: gl.base_value, shared: Shared, step: gl.tensor, place: Job) -> None:
    reserve(shared.weighted, step)
    full = publish(shared.weighted, step, v.block_type.nbytes)
    block = shared.v.index(slot_of(shared.weighted, step))
    tma_load(v, [place.sample, place.head, place.own, 0], full, block)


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
def produce(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    columns: gl.base_value | None,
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
        sample, head, rank = job_of(work, batch.heads, sizes)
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
            _load_keys(k, columns, shared, step, ticket, place)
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
    publish_end(shared.keys, step)
    _load_values(v, shared, step - 1, behind)
