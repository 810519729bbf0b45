"""The online softmax, and what the backward pass keeps of it.

With `scoring.scale_log2`, `row_max` is in base-2 units and one saved number per row rebuilds its
probabilities. Otherwise `row_max` is a plain score, subtracted before anything is multiplied, and
`row_max` and `row_sum` are saved apart: a bias of `finfo.min` would swallow the sum.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.vectors import spread
from fusedformer.kernels.common.functions import LOG2E
from fusedformer.kernels.runtime.language import tl, triton


class Softmax(NamedTuple):
    """Per row: the largest score so far, and the sum of the exponentials relative to it."""

    row_max: tl.tensor
    row_sum: tl.tensor


class SoftmaxStats(NamedTuple):
    """The softmax's side inputs and outputs. Buffers are contiguous, in fp32."""

    saved: tl.tensor  # `[batch, head, query, 1 or 2]`
    lse: tl.tensor  # `[batch, head, query]`
    sinks: tl.tensor | None  # `[head]`, of any float type


@triton.jit
def pivot_of(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from the scores: never -inf, which would make NaN of a hidden row."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def decay(difference: tl.tensor, scoring: ScoreParams) -> tl.tensor:
    """The exponential of a difference of maxima."""
    if scoring.scale_log2 is None:
        difference *= LOG2E
    return tl.exp2(difference)


@triton.jit
def softmax_step(
    state: Softmax, scores: tl.tensor, scoring: ScoreParams
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Take in a `[q, k]` tile. Return the new state, its weights, and the older ones' rescale."""
    highest = tl.max(scores, 1)
    if scoring.scale_log2 is not None:
        highest *= scoring.scale_log2
        scores *= scoring.scale_log2
    row_max = tl.maximum(state.row_max, highest)
    pivot = pivot_of(row_max)
    weights = decay(scores - pivot[:, None], scoring)
    rescale = decay(state.row_max - pivot, scoring)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(weights, 1)), weights, rescale


@triton.jit
def finish_softmax(
    state: Softmax,
    stats: SoftmaxStats,
    scoring: ScoreParams,
    head: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """Store the statistics of the `valid` `rows`; return what turns weighted sums into outputs."""
    row_max = state.row_max
    row_sum = state.row_sum
    factor = 1.0
    if stats.sinks is not None:
        sink = tl.load(stats.sinks + head).to(tl.float32)
        if scoring.scale_log2 is not None:
            sink *= LOG2E
        row_max = tl.maximum(row_max, sink)
        factor = decay(state.row_max - pivot_of(row_max), scoring)
        row_sum = row_sum * factor + decay(sink - pivot_of(row_max), scoring)
    fully_masked = row_sum == 0.0
    log_sum = tl.log2(tl.where(fully_masked, 1.0, row_sum))
    # An infinite shift gives a row that sees nothing probabilities of zero.
    shift = tl.where(fully_masked, float("inf"), row_max)
    if scoring.scale_log2 is not None:
        tl.store(stats.saved + rows, shift + log_sum, valid)
        tl.store(stats.lse + rows, (row_max + log_sum) / LOG2E, valid)
    else:
        tl.store(stats.saved + 2 * rows, shift, valid)
        tl.store(stats.saved + 2 * rows + 1, log_sum, valid)
        tl.store(stats.lse + rows, row_max + log_sum / LOG2E, valid)
    if scoring.dropout is not None:
        factor *= scoring.dropout.rescale
    return tl.where(fully_masked, 0.0, factor / row_sum)


@triton.jit
def probabilities_log2(scores: tl.tensor, shift: tl.tensor, scoring: ScoreParams) -> tl.tensor:
    """The softmax under `scoring.scale_log2`, from each row's saved number."""
    return tl.exp2(scores * scoring.scale_log2 - shift)


@triton.jit
def probabilities_of(
    scores: tl.tensor, saved: tl.tensor, scoring: ScoreParams, rows: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Rebuild the softmax of a tile, given its `tile_rows`. Missing rows give zeros."""
    if scoring.scale_log2 is not None:
        shift = spread(tl.load(saved + rows, exists, float("inf")), scores)
        probabilities = probabilities_log2(scores, shift, scoring)
    else:
        row_max = spread(tl.load(saved + 2 * rows, exists, float("inf")), scores)
        log_sum = spread(tl.load(saved + 2 * rows + 1, exists, 0.0), scores)
        probabilities = tl.exp2((scores - row_max) * LOG2E - log_sum)
    return probabilities
