"""Circular buffers in shared memory that one producer warp fills and consumer warpgroups drain.

Each side counts its own steps. Step `n` uses stage `n % STAGES`, and a barrier's phase tells one
lap from the next. A stage also carries a few integers, its metadata, which say what is in it.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.hopper.language import (
    constexpr_function,
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
)


class Pipeline(NamedTuple):
    """The barriers and metadata of a power of two of stages."""

    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    metadata: gl.shared_memory_descriptor


_METADATA_WORDS = gl.constexpr(4)


@jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@jit
def new_pipeline(STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    gl.static_assert(STAGES & (STAGES - 1) == 0)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    metadata = gl.allocate_shared_memory(gl.int32, [STAGES * _METADATA_WORDS, 1], PLAIN)
    return Pipeline(new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS), metadata)


@jit
def stage_of(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return gl.to_tensor(step) & (pipeline.full.shape[0] - 1)


@jit
def _phase(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return ((step & pipeline.full.shape[0]) != 0).to(gl.int32)


@constexpr_function
def lanes_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def producer_acquire(pipeline: Pipeline, step: gl.tensor) -> None:
    """Wait until the consumers are done with the stage's previous lap."""
    mbarrier.wait(pipeline.free.index(stage_of(pipeline, step)), _phase(pipeline, step) ^ 1)


@jit
def write_metadata(
    pipeline: Pipeline, step: gl.tensor, INDEX: gl.constexpr, value: gl.tensor
) -> None:
    word = pipeline.metadata.index(stage_of(pipeline, step) * _METADATA_WORDS + INDEX)
    word.store(gl.full([1], value, gl.int32, lanes_layout(gl.num_warps())))


@jit
def producer_commit(
    pipeline: Pipeline, step: gl.tensor, BYTES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The stage is full once TMA has counted `BYTES` on the barrier that is returned."""
    full = pipeline.full.index(stage_of(pipeline, step))
    sync_threads()  # One thread signals, and it need not be the one that wrote the metadata.
    if BYTES == 0:
        mbarrier.arrive(full)
    else:
        mbarrier.expect(full, BYTES)
    return full


@jit
def consumer_wait(pipeline: Pipeline, step: gl.tensor) -> None:
    """Wait until the stage is full."""
    mbarrier.wait(pipeline.full.index(stage_of(pipeline, step)), _phase(pipeline, step))


@jit
def read_metadata(pipeline: Pipeline, step: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    word = pipeline.metadata.index(stage_of(pipeline, step) * _METADATA_WORDS + INDEX)
    return gl.max(word.load(lanes_layout(gl.num_warps())), 0)


@jit
def consumer_release(
    pipeline: Pipeline, step: gl.tensor, ONLY_WGMMA_READ: gl.constexpr = False
) -> None:
    """Hand the stage back.

    The barrier orders ordinary loads only with ordinary stores. Without a proxy fence, TMA could
    overwrite a block that they are still reading. wgmma reads through TMA's own proxy.
    """
    if not ONLY_WGMMA_READ:
        fence()
    sync_threads()  # One thread signals for all.
    mbarrier.arrive(pipeline.free.index(stage_of(pipeline, step)))
