"""The tile scheduler: how the producer finds work and tiles, and tells the consumers.

A work tile is one tile of one head, which a program owns while it walks the other axis. The
producer alone reads the schedule and the block mask. With each tile that it loads goes a
`tile_info`: the tile's index and two flags.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import BlockRange, OwnTile, classify
from fusedformer.kernels.attention.device.schedule import schedule
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import SeqlenInfo
from fusedformer.kernels.attention.hopper.language import gl, jit
from fusedformer.kernels.attention.hopper.pipeline import (
    Pipeline,
    consumer_wait,
    lanes_layout,
    producer_acquire,
    producer_commit,
    read_metadata,
    write_metadata,
)
from fusedformer.kernels.attention.hopper.smem import pinned

MASKED = gl.constexpr(1)  # Some of the tile is hidden.
OPENS = gl.constexpr(2)  # The first tile of its work tile.
FLAG_BITS = gl.constexpr(2)
END = gl.constexpr(1 << 30)  # In place of a `tile_info` or a sample: no more follow. Has no flags.


class Sizes(NamedTuple):
    """The arguments of `locate` and `schedule`."""

    q_rows: int
    k_rows: int
    offset: int
    tiles: int
    l2_swizzle: int
    work_tiles: int


class WorkTile(NamedTuple):
    sample: gl.tensor
    head: gl.tensor
    start: gl.tensor  # The first row of the tile that the program owns.


@jit
def write_work_tile(pipeline: Pipeline, step: gl.tensor, work: WorkTile) -> None:
    write_metadata(pipeline, step, 0, work.sample)
    write_metadata(pipeline, step, 1, work.head)
    write_metadata(pipeline, step, 2, work.start)


@jit
def read_work_tile(pipeline: Pipeline, step: gl.tensor) -> WorkTile:
    return WorkTile(
        read_metadata(pipeline, step, 0),
        read_metadata(pipeline, step, 1),
        read_metadata(pipeline, step, 2),
    )


@jit
def commit_end(pipeline: Pipeline, step: gl.tensor) -> None:
    producer_acquire(pipeline, step)
    write_metadata(pipeline, step, 0, END)
    producer_commit(pipeline, step, 0)


@jit
def wait_for_tile_info(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    consumer_wait(pipeline, step)
    return read_metadata(pipeline, step, 0)


@jit
def work_tile_of(
    work: gl.tensor, heads: int, sizes: Sizes
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`schedule`, without leaving reciprocals of its divisors in the producer's few registers."""
    tiles, l2_swizzle = pinned(sizes.tiles), pinned(sizes.l2_swizzle)
    return schedule(work, sizes.work_tiles, tiles, pinned(gl.to_tensor(heads)), l2_swizzle)


@jit
def next_work(work: gl.tensor, work_counter: gl.tensor | None) -> gl.tensor:
    """Programs stride through work tiles of equal length, and claim uneven ones from a counter."""
    if work_counter is not None:
        work = gl.atomic_add(work_counter, 1, sem="relaxed")
    return work + gl.num_programs(0)


@jit
def next_tile_info(
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    blocks: BlockRange,
    own: OwnTile,
    cursor: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    OVER_KEYS: gl.constexpr,
) -> gl.tensor:
    """The `tile_info` of the first tile from `cursor` on that must be visited, or `END`."""
    if scoring.block_mask is None:
        needed, masked = classify(
            scoring, sequence, blocks, own, cursor, BLOCK_M, BLOCK_N, OVER_KEYS
        )
        tile_info = gl.where(needed, (cursor << FLAG_BITS) | masked.to(gl.int32), END)
    else:
        tile_info = gl.to_tensor(END)
        while (tile_info == END) & (cursor < blocks.end):
            tiles = cursor + pinned(gl.arange(0, 32, lanes_layout(1)))
            needed, masked = classify(
                scoring, sequence, blocks, own, tiles, BLOCK_M, BLOCK_N, OVER_KEYS
            )
            tile_info = gl.min(gl.where(needed, (tiles << FLAG_BITS) | masked.to(gl.int32), END), 0)
            cursor += 32
    return tile_info
