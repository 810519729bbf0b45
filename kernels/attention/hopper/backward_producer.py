"""The backward kernel's shared memory, and the producer warp that fills it."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_ranges import BlockRange, OwnTile, query_blocks
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.attention.hopper.backward_buffers import tile_number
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
    Sizes,
    WorkTile,
    commit_end,
    next_tile_info,
    next_work,
    work_tile_of,
    write_work_tile,
)
from fusedformer.kernels.attention.hopper.smem import WGMMA_M

_KEYS = gl.constexpr(128)


class BackwardStorage(NamedTuple):
    """The kernel's shared memory. A tile of queries has one part, or two at head dim 64."""

    work_pipeline: Pipeline  # One stage. Metadata: the `WorkTile`.
    k: gl.shared_memory_descriptor  # A block for each consumer.
    v: gl.shared_memory_descriptor
    q_pipeline: Pipeline  # Metadata: `tile_info`, the head, and the tile's `tile_number`.
    q: gl.shared_memory_descriptor  # A block for each stage and part.
    d_out: gl.shared_memory_descriptor
    fields: gl.shared_memory_descriptor
    exchanged: gl.shared_memory_descriptor  # One barrier.
    d_dots: gl.shared_memory_descriptor  # A block for each of two steps, part and consumer.
    dq: gl.shared_memory_descriptor  # A block for each consumer.
    results: gl.shared_memory_descriptor  # The same, for dV and then dK.


@jit
def _load_keys(
    k: gl.base_value,
    v: gl.base_value,
    smem: BackwardStorage,
    count: gl.tensor,
    work: WorkTile,
    kv_head: gl.tensor,
) -> None:
    producer_acquire(smem.work_pipeline, count)
    write_work_tile(smem.work_pipeline, count, work)
    full = producer_commit(smem.work_pipeline, count, 4 * k.block_type.nbytes)
    for half in gl.static_range(2):
        first = work.start + half * WGMMA_M
        tma_load(k, [work.sample, kv_head, first, 0], full, smem.k.index(half))
        tma_load(v, [work.sample, kv_head, first, 0], full, smem.v.index(half))


@jit
def _load_queries(
    q: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    smem: BackwardStorage,
    step: gl.tensor,
    place: WorkTile,
    number: gl.tensor,
    PARTS: gl.constexpr,
) -> None:
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + fields.block_type.nbytes
    full = producer_commit(smem.q_pipeline, step, PARTS * BYTES)
    for part in gl.static_range(PARTS):
        index = stage_of(smem.q_pipeline, step) * PARTS + part
        first = place.start + part * WGMMA_M
        tma_load(q, [place.sample, place.head, first, 0], full, smem.q.index(index))
        tma_load(d_out, [place.sample, place.head, first, 0], full, smem.d_out.index(index))
        start = (number * PARTS + part) * smem.fields.shape[1]
        tma_load(fields, [start], full, smem.fields.index(index))


@jit
def produce(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    work_counter: gl.tensor | None,
    smem: BackwardStorage,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    HEAD_SPLITS: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = PARTS * WGMMA_M
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    index = gl.program_id(0)
    while index < sizes.work_tiles:
        sample, kv_head, rank = work_tile_of(index, batch.heads // batch.group, sizes)
        first_key = rank * _KEYS
        _load_keys(k, v, smem, count, WorkTile(sample, kv_head, first_key), kv_head // HEAD_SPLITS)
        sequence = locate(batch, sample, sizes.q_rows, sizes.k_rows, sizes.offset)
        blocks = query_blocks(scoring, sequence, first_key, _KEYS, BLOCK_M)
        # Keys past the end are zeros. Unmasked, their weights could overflow and spoil dQ.
        full_end = gl.where(first_key + _KEYS > sequence.k_len, blocks.first, blocks.full_end)
        blocks = BlockRange(blocks.first, blocks.full_first, full_end, blocks.end)
        for member in range(batch.group):
            own = OwnTile(kv_head * batch.group + member, first_key)
            tile_info = next_tile_info(
                scoring, sequence, blocks, own, blocks.first, BLOCK_M, _KEYS, False
            )
            while tile_info != END:
                tile = tile_info >> FLAG_BITS
                number = tile_number(batch, sequence, own.head, tile, BLOCK_M)
                producer_acquire(smem.q_pipeline, step)
                write_metadata(smem.q_pipeline, step, 0, tile_info)
                write_metadata(smem.q_pipeline, step, 1, own.head)
                write_metadata(smem.q_pipeline, step, 2, number)
                place = WorkTile(sample, own.head, tile * BLOCK_M)
                _load_queries(q, d_out, fields, smem, step, place, number, PARTS)
                step += 1
                tile_info = next_tile_info(
                    scoring, sequence, blocks, own, tile + 1, BLOCK_M, _KEYS, False
                )
        commit_end(smem.q_pipeline, step)
        step += 1
        count += 1
        index = next_work(index, work_counter)
    commit_end(smem.work_pipeline, count)
