"""The online softmax, and what the backward pass keeps of it.

With `rules.fold`, a row's peak is in base-2 units and one saved number per row rebuilds its
probabilities. Otherwise the peak is a plain score, subtracted before anything is multiplied, and
the peak and the sum are saved apart: a bias of `finfo.min` would swallow the sum.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.scores import LOG2E, Rules
from fusedformer.kernels.attention.device.vectors import spread
from fusedformer.kernels.runtime.language import tl, triton


class Softmax(NamedTuple):
    """Per row: the largest score so far, and the sum of the exponentials relative to it."""

    peak: tl.tensor
    total: tl.tensor


class Statistics(NamedTuple):
    """The softmax's side inputs and outputs. Buffers are contiguous, in fp32."""

    saved: tl.tensor  # `[batch, head, query, 1 or 2]`
    lse: tl.tensor  # `[batch, head, query]`
    sinks: tl.tensor | None  # `[head]`, of any float type


@triton.jit
def pivot_of(peak: tl.tensor) -> tl.tensor:
    """What to subtract from the scores: never -inf, which would make NaN of a hidden row."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def decay(difference: tl.tensor, rules: Rules) -> tl.tensor:
    """The exponential of a difference of peaks."""
    if rules.fold is None:
        difference *= LOG2E
    return tl.exp2(difference)


@triton.jit
def softmax_step(
    state: Softmax, scores: tl.tensor, rules: Rules
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Take in a `[q, k]` tile. Return the new state, its weights, and the older ones' rescale."""
    highest = tl.max(scores, 1)
    if rules.fold is not None:
        highest *= rules.fold
        scores *= rules.fold
    peak = tl.maximum(state.peak, highest)
    pivot = pivot_of(peak)
    weights = decay(scores - pivot[:, None], rules)
    rescale = decay(state.peak - pivot, rules)
    return Softmax(peak, state.total * rescale + tl.sum(weights, 1)), weights, rescale


@triton.jit
def finish_softmax(
    state: Softmax,
    statistics: Statistics,
    rules: Rules,
    head: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """Store the statistics of the `valid` `rows`; return what turns weighted sums into outputs."""
    peak = state.peak
    total = state.total
    factor = 1.0
    if statistics.sinks is not None:
        sink = tl.load(statistics.sinks + head).to(tl.float32)
        if rules.fold is not None:
            sink *= LOG2E
        peak = tl.maximum(peak, sink)
        factor = decay(state.peak - pivot_of(peak), rules)
        total = total * factor + decay(sink - pivot_of(peak), rules)
    blind = total == 0.0
    log_total = tl.log2(tl.where(blind, 1.0, total))
    # An infinite shift gives a row that sees nothing probabilities of zero.
    shift = tl.where(blind, float("inf"), peak)
    if rules.fold is not None:
        tl.store(statistics.saved + rows, shift + log_total, valid)
        tl.store(statistics.lse + rows, (peak + log_total) / LOG2E, valid)
    else:
        tl.store(statistics.saved + 2 * rows, shift, valid)
        tl.store(statistics.saved + 2 * rows + 1, log_total, valid)
        tl.store(statistics.lse + rows, peak + log_total / LOG2E, valid)
    if rules.dropout is not None:
        factor *= rules.dropout.rescale
    return tl.where(blind, 0.0, factor / total)


@triton.jit
def folded_probabilities(scores: tl.tensor, shift: tl.tensor, rules: Rules) -> tl.tensor:
    """The softmax under `rules.fold`, from each row's saved number."""
    return tl.exp2(scores * rules.fold - shift)


@triton.jit
def probabilities_of(
    scores: tl.tensor, saved: tl.tensor, rules: Rules, rows: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Rebuild the softmax of a tile, given its `tile_rows`. Missing rows give zeros."""
    if rules.fold is not None:
        shift = spread(tl.load(saved + rows, exists, float("inf")), scores)
        probabilities = folded_probabilities(scores, shift, rules)
    else:
        peak = spread(tl.load(saved + 2 * rows, exists, float("inf")), scores)
        log_total = spread(tl.load(saved + 2 * rows + 1, exists, 0.0), scores)
        probabilities = tl.exp2((scores - peak) * LOG2E - log_total)
    return probabilities
