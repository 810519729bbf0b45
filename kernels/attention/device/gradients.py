"""The gradient of one tile of scores, for every backward kernel and in either orientation."""

from typing import NamedTuple

from fusedformer.kernels.attention.device.scores import (
    ScoreParams,
    TileCoords,
    keys_of,
    queries_of,
    scores_of,
    tile_rows,
    with_dropout,
)
from fusedformer.kernels.attention.device.seqlen import SeqlenInfo, row_index
from fusedformer.kernels.attention.device.softmax import probabilities_of
from fusedformer.kernels.attention.device.vectors import spread
from fusedformer.kernels.common.strided import Strided, address
from fusedformer.kernels.runtime.language import tl, triton


class RowBuffers(NamedTuple):
    """What the backward kernels share per query, as contiguous fp32 `[batch, head, query]`."""

    saved: tl.tensor  # From the forward pass: see `softmax.py`.
    d_lse: tl.tensor | None
    # `sum(probabilities * their gradient) - d_lse`; absent if no other kernel needs it.
    delta: tl.tensor | None


class Recomputed(NamedTuple):
    """A tile of the forward pass, and the gradient that reaches its softmax."""

    scores: tl.tensor
    probabilities: tl.tensor
    weights: tl.tensor  # After dropout.
    d_probabilities: tl.tensor


@triton.jit
def recompute(
    dots: tl.tensor,
    d_weights: tl.tensor,
    buffers: RowBuffers,
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    at: TileCoords,
    MASKED: tl.constexpr,
) -> Recomputed:
    """From the tiles `q . k` and `d_out . v`."""
    scores = scores_of(dots, scoring, sequence, at, MASKED)
    rows, exists = tile_rows(scores, sequence, at, MASKED)
    probabilities = probabilities_of(scores, buffers.saved, scoring, rows, exists)
    weights = probabilities
    if scoring.dropout is not None:
        rescale = scoring.dropout.rescale
        factors = with_dropout(rescale, scores, scoring.dropout, sequence, at, MASKED)
        weights, d_weights = probabilities * factors, d_weights * factors
    return Recomputed(scores, probabilities, weights, d_weights)


@triton.jit
def scores_gradient(tile: Recomputed, delta: tl.tensor) -> tl.tensor:
    return tile.probabilities * (tile.d_probabilities - delta)


@triton.jit
def complete_delta(
    sums: tl.tensor,
    buffers: RowBuffers,
    sequence: SeqlenInfo,
    head: tl.tensor,
    queries: tl.tensor,
    shares: tl.tensor,
) -> tl.tensor:
    """Turn `sum(out * d_out)` into delta. A program that `shares` it stores it for others."""
    rows = row_index(sequence, head, queries)
    if buffers.d_lse is not None:
        sums -= tl.load(buffers.d_lse + rows, queries < sequence.q_len, 0.0)
    if buffers.delta is not None:
        tl.store(buffers.delta + rows, sums, shares & (queries < sequence.q_len))
    return sums


@triton.jit
def load_delta(
    tile: tl.tensor,
    buffers: RowBuffers,
    sequence: SeqlenInfo,
    at: TileCoords,
    MASKED: tl.constexpr,
) -> tl.tensor:
    rows, exists = tile_rows(tile, sequence, at, MASKED)
    return spread(tl.load(buffers.delta + rows, exists, 0.0), tile)


@triton.jit
def store_bias_gradient(
    target: Strided,
    tile: tl.tensor,
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    at: TileCoords,
) -> None:
    if scoring.bias is not None:
        queries, keys = queries_of(at), keys_of(at)
        pointers = address(target, sequence.batch, at.head, queries, keys)
        inside = (queries < sequence.q_len) & (keys < scoring.bias.keys)
        tl.store(pointers, tile.to(target.ptr.dtype.element_ty), inside)
