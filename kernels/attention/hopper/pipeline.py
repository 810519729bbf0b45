"""Rings of shared-memory slots that one producer warp fills and consumer warpgroups drain.

Each side counts its own steps. Step `n` uses slot `n % slots`, and a barrier's phase tells one lap
from the next. A slot also carries a few integers, its notes, which say what is in it.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.hopper.language import (
    constexpr_function,
    gl,
    jit,
    mbarrier,
    sync_threads,
)


class Ring(NamedTuple):
    """The barriers and notes of a power of two of slots."""

    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor


_NOTES = gl.constexpr(4)


@jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@jit
def new_ring(SLOTS: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    gl.static_assert(SLOTS & (SLOTS - 1) == 0)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = gl.allocate_shared_memory(gl.int32, [SLOTS * _NOTES, 1], PLAIN)
    return Ring(new_barriers(SLOTS, 1), new_barriers(SLOTS, CONSUMERS), notes)


@jit
def slot_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return gl.to_tensor(step) & (ring.full.shape[0] - 1)


@jit
def _lap(ring: Ring, step: gl.tensor) -> gl.tensor:
    return ((step & ring.full.shape[0]) != 0).to(gl.int32)


@constexpr_function
def lanes_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def reserve(ring: Ring, step: gl.tensor) -> None:
    """Producer: wait until the consumers are done with the slot's previous lap."""
    mbarrier.wait(ring.free.index(slot_of(ring, step)), _lap(ring, step) ^ 1)


@jit
def write_note(ring: Ring, step: gl.tensor, INDEX: gl.constexpr, value: gl.tensor) -> None:
    note = ring.notes.index(slot_of(ring, step) * _NOTES + INDEX)
    note.store(gl.full([1], value, gl.int32, lanes_layout(gl.num_warps())))


@jit
def publish(ring: Ring, step: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Producer: the slot is full once TMA has counted `BYTES` on the barrier that is returned."""
    full = ring.full.index(slot_of(ring, step))
    sync_threads()  # One thread signals, and it need not be the one that wrote the notes.
    if BYTES == 0:
        mbarrier.arrive(full)
    else:
        mbarrier.expect(full, BYTES)
    return full


@jit
def receive(ring: Ring, step: gl.tensor) -> None:
    """Consumer: wait until the slot is full."""
    mbarrier.wait(ring.full.index(slot_of(ring, step)), _lap(ring, step))


@jit
def read_note(ring: Ring, step: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    note = ring.notes.index(slot_of(ring, step) * _NOTES + INDEX)
    return gl.max(note.load(lanes_layout(gl.num_warps())), 0)


@jit
def release(ring: Ring, step: gl.tensor) -> None:
    """Consumer: hand the slot back."""
    sync_threads()  # One thread signals for all.
    mbarrier.arrive(ring.free.index(slot_of(ring, step)))
