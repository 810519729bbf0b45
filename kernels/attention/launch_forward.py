"""The forward pass: allocate, pick tiles, launch."""

import torch
from torch import Tensor

from fusedformer.kernels.attention import heuristics
from fusedformer.kernels.attention.device.loads import padded_width
from fusedformer.kernels.attention.device.softmax import SoftmaxStats
from fusedformer.kernels.attention.hopper import selection as hopper
from fusedformer.kernels.attention.kernel_call import KernelCall, empty_like_heads, operand
from fusedformer.kernels.attention.portable.forward import (
    SplitPartials,
    attention_forward,
    attention_merge_splits,
)
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.runtime.backend import multiprocessors
from fusedformer.kernels.runtime.launch import ceil_div, launch

_KEYS_PER_SPLIT = 256  # At least; below that a second launch costs more than splitting gains.
_PROGRAMS_PER_MULTIPROCESSOR = 3  # As many as fit at once: a second, thinner wave wastes bandwidth.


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
    if problem.longest[0] <= heuristics.FEW_QUERIES:
        call = KernelCall(_without_block_masks_by_head(problem))
        _decode(call, out, stats)
    else:
        call = KernelCall(problem)
        if not hopper.try_forward(call, out, stats):
            _attend(call, out, stats)
    call.varlen_fill(out, lse=lse)
    return out, lse, saved


def _attend(call: KernelCall, out: Tensor, stats: SoftmaxStats) -> None:
    tiles = heuristics.FORWARD.tiles(call.architecture, call.variant)
    count = ceil_div(call.max_seqlen_q, tiles.rows)
    call.launch(
        attention_forward,
        (call.problem.samples * call.heads * count,),
        tiles,
        *(call.q, call.k, call.v, operand(out), stats, None, call.batch, call.scoring),
        *call.sizes(count),
        RUNS=call.runs(call.max_seqlen_k),
        PACK_GQA=False,
    )


def _without_block_masks_by_head(problem: Problem) -> Problem:
    """A decoding tile holds several heads, so it cannot follow one head's block mask."""
    if problem.block_mask is not None and problem.block_mask.shape[1] > 1:
        problem = problem._replace(block_mask=None)
    if problem.bias_block_mask is not None and problem.bias_block_mask.shape[1] > 1:
        problem = problem._replace(bias_block_mask=None)
    return problem


def _decode(call: KernelCall, out: Tensor, stats: SoftmaxStats) -> None:
    """Few queries: stack each group of heads in a tile, and split the keys to fill the GPU."""
    packed_rows = call.max_seqlen_q * call.group
    variant = call.variant._replace(queries=heuristics.length_class(min(packed_rows, 64)))
    tiles = heuristics.DECODE.tiles(call.architecture, variant)
    count = ceil_div(packed_rows, tiles.rows)
    programs = call.problem.samples * call.kv_heads * count
    room = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(call.device) // max(programs, 1)
    splits = max(min(room, call.max_seqlen_k // _KEYS_PER_SPLIT), 1)
    partials = None
    if splits > 1:
        slots = (stats.lse.numel(), splits)
        partials = SplitPartials(
            stats.lse.new_empty((*slots, 2)),
            stats.lse.new_empty((*slots, padded_width(call.value_dim))),
        )
    common = (operand(out), stats, partials, call.batch, call.scoring)
    call.launch(
        attention_forward,
        (programs, splits),
        tiles,
        *(call.q, call.k, call.v, *common, *call.sizes(count)),
        RUNS=call.runs(call.max_seqlen_k),
        PACK_GQA=True,
    )
    if partials is not None:
        # Rows are merged by their place in the buffers, whatever sequence they belong to.
        rows = call.batch._replace(offsets=None, kv_lengths=None, varlen=None)
        launch(
            attention_merge_splits,
            (stats.lse.numel(),),
            call.device,
            *(*common[:3], rows, call.scoring, call.q_rows, splits),
            HEAD_DIM_V=call.value_dim,
            STEP=32,
        )
