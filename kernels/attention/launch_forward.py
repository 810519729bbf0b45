"""The forward pass: allocate, pick tiles, launch."""

import torch
from torch import Tensor

from fusedformer.kernels.attention import heuristics, splits
from fusedformer.kernels.attention.device.loads import operand, padded_width
from fusedformer.kernels.attention.device.seqlen import BatchInfo
from fusedformer.kernels.attention.device.softmax import SoftmaxStats
from fusedformer.kernels.attention.hopper import selection as hopper
from fusedformer.kernels.attention.kernel_call import Grid, KernelCall
from fusedformer.kernels.attention.layout import empty_like_heads
from fusedformer.kernels.attention.operands import operands_of
from fusedformer.kernels.attention.portable.forward import (
    SplitPartials,
    attention_forward,
    attention_merge_splits,
)
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.runtime.launch import launch
from fusedformer.kernels.tiles import Tiles


def allocate_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, and the statistics that the backward pass needs."""
    q = problem.q
    rows = q.shape[:3]
    return (
        empty_like_heads(q, problem.v.shape[3]),
        q.new_empty(rows, dtype=torch.float32),
        q.new_empty((*rows, 1 if problem.defers_scale else 2), dtype=torch.float32),
    )


def run_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, saved = allocate_forward(problem)
    stats = SoftmaxStats(saved, lse, problem.sinks)
    decodes = problem.longest[0] <= heuristics.FEW_QUERIES
    call = KernelCall(_without_block_masks_by_head(problem) if decodes else problem)
    if decodes:
        _decode(call, out, stats)
    elif not hopper.try_forward(call, out, stats):
        _attend(call, out, stats)
    call.varlen_fill(out, lse=lse)
    return out, lse, saved


def _without_block_masks_by_head(problem: Problem) -> Problem:
    """A decoding tile holds several heads, so it cannot follow one head's block mask."""
    if problem.block_mask is not None and problem.block_mask.shape[1] > 1:
        problem = problem._replace(block_mask=None)
    if problem.bias_block_mask is not None and problem.bias_block_mask.shape[1] > 1:
        problem = problem._replace(bias_block_mask=None)
    return problem


def _attend(call: KernelCall, out: Tensor, stats: SoftmaxStats) -> None:
    tiles = heuristics.FORWARD.tiles(call.architecture, call.variant)
    # A server's batch mixes prefill with decoding, whose single queries would each take a tile.
    serves = call.problem.block_table is not None and call.problem.cu_seqlens_q is not None
    pack = call.group if serves else 1
    grid = call.grid_over_queries(tiles.rows, pack)
    _launch(call, tiles, grid, splits.of_keys(call, grid.programs), pack, out, stats)


def _decode(call: KernelCall, out: Tensor, stats: SoftmaxStats) -> None:
    """Few queries: pack each group of heads into a tile, and split the keys to fill the GPU."""
    packed_rows = min(call.max_seqlen_q * call.group, 64)
    variant = call.variant._replace(queries=heuristics.length_class(packed_rows))
    tiles = heuristics.DECODE.tiles(call.architecture, variant)
    grid = call.grid_over_queries(tiles.rows, call.group)
    _launch(call, tiles, grid, splits.of_cache(call, grid.programs), call.group, out, stats)


def _launch(
    call: KernelCall,
    tiles: Tiles,
    grid: Grid,
    kv_splits: int,
    pack: int,
    out: Tensor,
    stats: SoftmaxStats,
) -> None:
    partials = None
    if kv_splits > 1:
        slots = (stats.lse.numel(), kv_splits)
        partials = SplitPartials(
            stats.lse.new_empty((*slots, 2)),
            stats.lse.new_empty((*slots, padded_width(call.value_dim))),
        )
    if call.problem.block_table is not None:
        # Triton gives half of the pipeline's depth to the page indices.
        tiles = tiles._replace(stages=2 * tiles.stages - 1)
    q, k, v, _ = operands_of(call)
    results = (operand(out), stats, partials)
    call.launch(
        attention_forward,
        (grid.programs, kv_splits),
        tiles,
        *(q, k, v, *results, call.batch, call.scoring, *grid.sizes),
        RUNS=call.runs(call.max_seqlen_k),
        maxnreg=heuristics.register_cap(call.architecture, call.variant, tiles),
        PACK_GQA=pack > 1,
        OVERLAP=heuristics.overlaps_softmax(call.architecture, call.variant, tiles),
    )
    if partials is not None:
        # Rows are merged by their place in the buffers, whatever sequence they belong to.
        launch(
            attention_merge_splits,
            (stats.lse.numel(),),
            call.device,
            *(*results, BatchInfo(call.heads, 1), call.scoring, call.q_rows, kv_splits),
            HEAD_DIM_V=call.value_dim,
            STEP=32,
        )
