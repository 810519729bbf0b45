"""The backward kernel's shared memory, and the producer warp that fills it."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import Span, Walk, query_span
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
from fusedformer.kernels.attention.hopper.queries import (
    tile_number,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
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

_KEYS = gl.constexpr(128)


class Shared(NamedTuple):
    """The kernel's shared memory. A tile of queries has one part, or two at head dim 64."""

    jobs: Ring  # One slot. Notes: the `Job`.
    k: gl.shared_memory_descriptor  # A block for each consumer.
    v: gl.shared_memory_descriptor
    queries: Ring  # Notes: the ticket, the head, and the tile's first row in the buffer for dQ.
    q: gl.shared_memory_descriptor  # A block for each slot and part.
    d_out: gl.shared_memory_descriptor
    fields: gl.shared_memory_descriptor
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
) -> None:
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + fields.block_type.nbytes
    full = publish(shared.queries, step, PARTS * BYTES)
    for part in gl.static_range(PARTS):
        index = slot_of(shared.queries, step) * PARTS + part
        first = place.own + part * PART
        tma_load(q, [place.sample, place.head, first, 0], full, shared.q.index(index))
        tma_load(d_out, [place.sample, place.head, first, 0], full, shared.d_out.index(index))
        start = (number * PARTS + part) * shared.fields.shape[1]
        tma_load(fields, [start], full, shared.fields.index(index))


@jit
def produce(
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
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    work = gl.program_id(0)
    while work < sizes.jobs:
        sample, kv_head, rank = job_of(work, batch.heads // batch.group, sizes)
        own = rank * _KEYS
        _load_keys(k, v, shared, count, Job(sample, kv_head, own))
        sequence = locate(batch, sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        span = query_span(rules, sequence, own, _KEYS, ROWS)
        # Keys past the end are zeros. Unmasked, their weights could overflow and spoil dQ.
        full_end = gl.where(own + _KEYS > sequence.k_len, span.first, span.full_end)
        span = Span(span.first, span.full_first, full_end, span.end)
        for member in range(batch.group):
            walk = Walk(kv_head * batch.group + member, own)
            ticket = next_ticket(rules, sequence, span, walk, span.first, ROWS, _KEYS, False)
            while ticket != END:
                tile = ticket >> FLAG_BITS
                number = tile_number(batch, sequence, walk.head, tile, ROWS)
                reserve(shared.queries, step)
                write_note(shared.queries, step, 0, ticket)
                write_note(shared.queries, step, 1, walk.head)
                write_note(shared.queries, step, 2, number)
                place = Job(sample, walk.head, tile * ROWS)
                _load_queries(q, d_out, fields, shared, step, place, number, PARTS)
                step += 1
                ticket = next_ticket(rules, sequence, span, walk, tile + 1, ROWS, _KEYS, False)
        publish_end(shared.queries, step)
        step += 1
        count += 1
        work = next_work(work, claimed)
    publish_end(shared.jobs, count)
