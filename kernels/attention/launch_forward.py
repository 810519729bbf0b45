"""The forward pass: allocate, pick tiles, launch."""

import torch
from torch import Tensor

from fusedformer.kernels.attention import heuristics as tile_table
from fusedformer.kernels.attention.device.loads import padded_width
from fusedformer.kernels.attention.device.softmax import Statistics
from fusedformer.kernels.attention.hopper import selection as hopper
from fusedformer.kernels.attention.plan import Plan, empty_like_heads, plain
from fusedformer.kernels.attention.portable.forward import (
    Partials,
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
        q.new_empty((*rows, 1 if problem.folded else 2), dtype=torch.float32),
    )


def run_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, saved = allocate_forward(problem)
    statistics = Statistics(saved, lse, problem.sinks)
    if problem.longest[0] <= tile_table.FEW_QUERIES:
        plan = Plan(_without_summaries_by_head(problem))
        _decode(plan, out, statistics)
    else:
        plan = Plan(problem)
        if not hopper.try_forward(plan, out, statistics):
            _attend(plan, out, statistics)
    plan.fill_unused(out)
    return out, lse, saved


def _attend(plan: Plan, out: Tensor, statistics: Statistics) -> None:
    tiles = tile_table.FORWARD.tiles(plan.architecture, plan.variant)
    count = ceil_div(plan.max_q, tiles.rows)
    plan.launch(
        attention_forward,
        (plan.problem.samples * plan.heads * count,),
        tiles,
        *(plan.q, plan.k, plan.v, plain(out), statistics, None, plan.batch, plan.rules),
        *plan.sizes(count),
        RUNS=plan.runs(plan.max_k),
        STACKED=False,
    )


def _without_summaries_by_head(problem: Problem) -> Problem:
    """A decoding tile holds several heads, so it cannot follow one head's summary."""
    if problem.mask_summary is not None and problem.mask_summary.shape[1] > 1:
        problem = problem._replace(mask_summary=None)
    if problem.bias_summary is not None and problem.bias_summary.shape[1] > 1:
        problem = problem._replace(bias_summary=None)
    return problem


def _decode(plan: Plan, out: Tensor, statistics: Statistics) -> None:
    """Few queries: stack each group of heads in a tile, and split the keys to fill the card."""
    stacked = plan.max_q * plan.group
    variant = plan.variant._replace(queries=tile_table.length_class(min(stacked, 64)))
    tiles = tile_table.DECODE.tiles(plan.architecture, variant)
    count = ceil_div(stacked, tiles.rows)
    programs = plan.problem.samples * plan.kv_heads * count
    room = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(plan.device) // max(programs, 1)
    splits = max(min(room, plan.max_k // _KEYS_PER_SPLIT), 1)
    partials = None
    if splits > 1:
        slots = (statistics.lse.numel(), splits)
        partials = Partials(
            statistics.lse.new_empty((*slots, 2)),
            statistics.lse.new_empty((*slots, padded_width(plan.value_dim))),
        )
    shared = (plain(out), statistics, partials, plan.batch, plan.rules)
    plan.launch(
        attention_forward,
        (programs, splits),
        tiles,
        *(plan.q, plan.k, plan.v, *shared, *plan.sizes(count)),
        RUNS=plan.runs(plan.max_k),
        STACKED=True,
    )
    if partials is not None:
        # Rows are merged by their place in the buffers, whatever sequence they belong to.
        rows = plan.batch._replace(offsets=None, kv_lengths=None, packing=None)
        launch(
            attention_merge_splits,
            (statistics.lse.numel(),),
            plan.device,
            *(*shared[:3], rows, plan.rules, plan.q_rows, splits),
            VALUE_DIM=plan.value_dim,
            STEP=32,
        )
