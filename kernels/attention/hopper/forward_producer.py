"""The forward kernel's shared memory, and the producer warp that fills it."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import OwnTile, key_blocks
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.attention.hopper.language import gl, jit, tma_load
from fusedformer.kernels.attention.hopper.pipeline import (
    Pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
    write_metadata,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    OPENS,
    Sizes,
    WorkTile,
    commit_end,
    next_tile_info,
    next_work,
    work_tile_of,
    write_work_tile,
)
from fusedformer.kernels.attention.hopper.smem import WGMMA_M


class ForwardStorage(NamedTuple):
    """The kernel's shared memory."""

    work_pipeline: Pipeline  # Metadata: the `WorkTile`.
    q: gl.shared_memory_descriptor  # A block for each stage and consumer.
    k_pipeline: Pipeline  # Metadata: `tile_info`.
    k: gl.shared_memory_descriptor
    # Dropout's column keys come with K but are needed for longer, so they have twice its stages.
    columns: gl.shared_memory_descriptor
    v_pipeline: Pipeline
    v: gl.shared_memory_descriptor
    out: gl.shared_memory_descriptor  # A block for each consumer.
    turns: gl.shared_memory_descriptor  # A barrier for each consumer.


@jit
def _load_keys(
    k: gl.base_value,
    columns: gl.base_value | None,
    smem: ForwardStorage,
    step: gl.tensor,
    tile_info: gl.tensor,
    place: WorkTile,
) -> None:
    producer_acquire(smem.k_pipeline, step)
    write_metadata(smem.k_pipeline, step, 0, tile_info)
    EXTRA: gl.constexpr = 0 if columns is None else columns.block_type.nbytes
    full = producer_commit(smem.k_pipeline, step, k.block_type.nbytes + EXTRA)
    block = smem.k.index(stage_of(smem.k_pipeline, step))
    tma_load(k, [place.sample, place.head, place.start, 0], full, block)
    if columns is not None:
        block = smem.columns.index(step & (smem.columns.shape[0] - 1))
        tma_load(columns, [place.start], full, block)


@jit
def _load_values(v: gl.base_value, smem: ForwardStorage, step: gl.tensor, place: WorkTile) -> None:
    producer_acquire(smem.v_pipeline, step)
    full = producer_commit(smem.v_pipeline, step, v.block_type.nbytes)
    block = smem.v.index(stage_of(smem.v_pipeline, step))
    tma_load(v, [place.sample, place.head, place.start, 0], full, block)


@jit
def _load_queries(q: gl.base_value, smem: ForwardStorage, count: gl.tensor, work: WorkTile) -> None:
    CONSUMERS: gl.constexpr = smem.turns.shape[0]
    producer_acquire(smem.work_pipeline, count)
    write_work_tile(smem.work_pipeline, count, work)
    full = producer_commit(smem.work_pipeline, count, CONSUMERS * q.block_type.nbytes)
    for part in gl.static_range(CONSUMERS):
        block = smem.q.index(stage_of(smem.work_pipeline, count) * CONSUMERS + part)
        tma_load(q, [work.sample, work.head, work.start + part * WGMMA_M, 0], full, block)


@jit
def produce(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    columns: gl.base_value | None,
    work_counter: gl.tensor | None,
    smem: ForwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
) -> None:
    BLOCK_M: gl.constexpr = smem.turns.shape[0] * WGMMA_M
    BLOCK_N: gl.constexpr = smem.k.shape[3]
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    previous = WorkTile(step, step, step)  # V runs a tile behind K, as the consumers need it.
    index = gl.program_id(0)
    while index < sizes.work_tiles:
        sample, head, rank = work_tile_of(index, batch.heads, sizes)
        own = OwnTile(head, (sizes.tiles - 1 - rank) * BLOCK_M)
        kv_head = head // batch.group
        sequence = locate(batch, sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        blocks = key_blocks(scoring, sequence, own.start, BLOCK_M, BLOCK_N)
        tile_info = next_tile_info(
            scoring, sequence, blocks, own, blocks.first, BLOCK_M, BLOCK_N, True
        )
        # Queries that see nothing get the tile past the last key: TMA fills it with zeros.
        nothing = ((sizes.k_rows + BLOCK_N - 1) // BLOCK_N << FLAG_BITS) | MASKED
        tile_info = gl.where(tile_info == END, nothing, tile_info) | OPENS
        while tile_info != END:
            tile = tile_info >> FLAG_BITS
            place = WorkTile(sample, kv_head, tile * BLOCK_N)
            _load_keys(k, columns, smem, step, tile_info, place)
            # After K: if each work tile takes one step, consumers free Q's stage only once K is in.
            if (tile_info & OPENS) != 0:
                _load_queries(q, smem, count, WorkTile(sample, head, own.start))
            if step > 0:
                _load_values(v, smem, step - 1, previous)
            previous = place
            step += 1
            tile_info = next_tile_info(
                scoring, sequence, blocks, own, tile + 1, BLOCK_M, BLOCK_N, True
            )
        count += 1
        index = next_work(index, work_counter)
    commit_end(smem.k_pipeline, step)
    _load_values(v, smem, step - 1, previous)
