"""How the producer finds work and tiles, and tells the consumers.

A job is one tile of one head, which a program owns while it walks the other axis. The producer
alone reads the schedule and the mask summary. With each tile that it loads goes a ticket: the
tile's index and two flags.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import Span, Walk, classify
from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Sequence, schedule
from fusedformer.kernels.attention.hopper.language import gl, jit
from fusedformer.kernels.attention.hopper.pipeline import (
    Ring,
    lanes_layout,
    publish,
    read_note,
    receive,
    reserve,
    write_note,
)
from fusedformer.kernels.attention.hopper.smem import pinned

MASKED = gl.constexpr(1)  # Some of the tile is hidden.
OPENS = gl.constexpr(2)  # The first tile of its job.
FLAG_BITS = gl.constexpr(2)
END = gl.constexpr(1 << 30)  # In place of a ticket or a sample: there are no more. Has no flags.


class Sizes(NamedTuple):
    """The arguments of `locate` and `schedule`."""

    q_rows: int
    k_rows: int
    offset: int
    tiles: int
    cohort: int
    jobs: int


class Job(NamedTuple):
    sample: gl.tensor
    head: gl.tensor
    own: gl.tensor  # The first row of the tile that the program owns.


@jit
def write_job(ring: Ring, step: gl.tensor, job: Job) -> None:
    write_note(ring, step, 0, job.sample)
    write_note(ring, step, 1, job.head)
    write_note(ring, step, 2, job.own)


@jit
def read_job(ring: Ring, step: gl.tensor) -> Job:
    return Job(read_note(ring, step, 0), read_note(ring, step, 1), read_note(ring, step, 2))


@jit
def publish_end(ring: Ring, step: gl.tensor) -> None:
    reserve(ring, step)
    write_note(ring, step, 0, END)
    publish(ring, step, 0)


@jit
def receive_ticket(ring: Ring, step: gl.tensor) -> gl.tensor:
    receive(ring, step)
    return read_note(ring, step, 0)


@jit
def job_of(work: gl.tensor, heads: int, sizes: Sizes) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`schedule`, without leaving reciprocals of its divisors in the producer's few registers."""
    tiles, cohort = pinned(sizes.tiles), pinned(sizes.cohort)
    return schedule(work, sizes.jobs, tiles, pinned(gl.to_tensor(heads)), cohort)


@jit
def next_work(work: gl.tensor, claimed: gl.tensor | None) -> gl.tensor:
    """Programs stride through jobs of equal length, and claim uneven ones from a counter."""
    if claimed is not None:
        work = gl.atomic_add(claimed, 1, sem="relaxed")
    return work + gl.num_programs(0)


@jit
def next_ticket(
    rules: Rules,
    sequence: Sequence,
    span: Span,
    walk: Walk,
    cursor: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    OVER_KEYS: gl.constexpr,
) -> gl.tensor:
    """The ticket of the first tile from `cursor` on that must be visited, or `END`."""
    if rules.mask_summary is None:
        needed, masked = classify(rules, sequence, span, walk, cursor, ROWS, COLUMNS, OVER_KEYS)
        ticket = gl.where(needed, (cursor << FLAG_BITS) | masked.to(gl.int32), END)
    else:
        ticket = gl.to_tensor(END)
        while (ticket == END) & (cursor < span.end):
            tiles = cursor + pinned(gl.arange(0, 32, lanes_layout(1)))
            needed, masked = classify(rules, sequence, span, walk, tiles, ROWS, COLUMNS, OVER_KEYS)
            ticket = gl.min(gl.where(needed, (tiles << FLAG_BITS) | masked.to(gl.int32), END), 0)
            cursor += 32
    return ticket
