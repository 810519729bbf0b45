"""From dot products to scores, and back to their gradient.

These helpers take indices and create none. The caller orients `queries` and `keys` so that they
broadcast, which lets one definition serve `[q, k]` tiles, `[k, q]` tiles and any Gluon layout.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.seqlen import SeqlenInfo, row_index
from fusedformer.kernels.attention.device.vectors import repeated, spread
from fusedformer.kernels.common.dropout import Dropout, RowKeys, column_keys, kept, row_keys
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton

LOG2E = tl.constexpr(1.4426950408889634)


class MaskOrBias(NamedTuple):
    """A mask or a bias: its pointer and strides, which are 0 where it is broadcast."""

    ptr: tl.tensor
    batch: int
    head: int
    query: int
    key: int
    keys: int  # The key count, here because vector loads depend on its alignment.
    BY_QUERY: tl.constexpr  # False if one row serves all queries.


class ScoreParams(NamedTuple):
    """Everything that decides a score. `None` switches a feature off, at compile time."""

    scale: float
    # `scale * log2(e)`, if scores stay raw dot products until one multiply-add in the softmax.
    scale_log2: float | None
    window_left: (
        int | None
    )  # The query at position `i` sees keys `i - window_left` to `i + window_right`.
    window_right: int | None
    mask: MaskOrBias | None
    block_mask: Strided | None  # See `block_mask.py`.
    masked_score: float | None  # The score of a masked pair, if not -inf.
    softcap: float | None
    bias: MaskOrBias | None
    bias_block_mask: Strided | None
    slopes: Strided | None  # `[batch, head, 1, 1]`
    dropout: Dropout | None
    END: None = None  # See `offline.memory.check_nesting`.


@triton.jit
def _load_tile(
    mask_or_bias: MaskOrBias,
    sequence: SeqlenInfo,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    rows = mask_or_bias.ptr + tl.cast(sequence.batch, tl.int64) * mask_or_bias.batch
    rows += tl.cast(head, tl.int64) * mask_or_bias.head
    inside = keys < mask_or_bias.keys
    if mask_or_bias.BY_QUERY:
        rows += tl.cast(queries, tl.int64) * mask_or_bias.query
        inside &= queries < sequence.q_len
    return tl.load(rows + tl.cast(keys, tl.int64) * mask_or_bias.key, inside, 0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to a few fp32 ulps. Near 0 the exponential form cancels, so a series takes over."""
    square = x * x
    series = 62 / 2835 - square * (1382 / 155925)
    series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series)))
    return tl.where(square < 0.125, x * series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))


@triton.jit
def scores_of(
    dots: tl.tensor,
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Scale, cap, bias and hide. Without `MASKED`, the tile must come from an unmasked run."""
    scores = dots
    positions = queries + sequence.offset
    if scoring.softcap is not None:
        scores = scoring.softcap * _tanh(dots * (scoring.scale / scoring.softcap))
    elif scoring.scale_log2 is None:
        scores = dots * scoring.scale
    if scoring.bias is not None:
        # A summarised bias is all zeros in the unmasked runs.
        if MASKED or scoring.bias_block_mask is None:
            scores += _load_tile(scoring.bias, sequence, head, queries, keys).to(tl.float32)
    if scoring.slopes is not None:
        slopes = scoring.slopes.ptr + sequence.sample * scoring.slopes.batch
        slope = tl.load(slopes + head * scoring.slopes.head).to(tl.float32)
        scores -= slope * tl.abs(positions - keys).to(tl.float32)
    if MASKED:
        last = sequence.k_len - 1
        if scoring.window_right is not None:
            last = tl.minimum(positions + scoring.window_right, last)
        visible = keys <= last
        if scoring.window_left is not None:
            visible &= keys >= positions - scoring.window_left
        if scoring.mask is not None:
            allowed = _load_tile(scoring.mask, sequence, head, queries, keys) != 0
            if scoring.masked_score is None:
                visible &= allowed
            else:
                scores = tl.where(allowed, scores, scoring.masked_score)
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def tile_rows(
    tile: tl.tensor, sequence: SeqlenInfo, head: tl.tensor, queries: tl.tensor, MASKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where to load per-query values for `tile`, and which exist. `spread` what is loaded."""
    loaded = repeated(queries, tile)
    # An unmasked run never passes the end of the axis it walks, so its loads need no predicates.
    exists = loaded < sequence.q_len if MASKED or queries.shape[0] > 1 else loaded == loaded
    return row_index(sequence, head, loaded), exists


@triton.jit
def dropout_keep(
    tile: tl.tensor,
    dropout: Dropout,
    sequence: SeqlenInfo,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Which pairs of `tile` dropout keeps."""
    rows, exists = tile_rows(tile, sequence, head, queries, MASKED)
    row = row_keys(dropout, rows, exists)
    column = column_keys(dropout, repeated(keys, tile), MASKED or keys.shape[0] > 1)
    row = RowKeys(spread(row.multiplier, tile), spread(row.addend, tile))
    return kept(dropout, row, spread(column, tile))


@triton.jit
def dots_gradient(
    d_scores: tl.tensor,
    dots: tl.tensor,
    scores: tl.tensor,
    scoring: ScoreParams,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """The gradient of `dots`, short of the factor `scoring.scale`, which callers apply last."""
    if scoring.softcap is not None:
        capped = _tanh(dots * (scoring.scale / scoring.softcap))
        d_scores *= 1.0 - capped * capped
    if MASKED and scoring.masked_score is not None:
        d_scores = tl.where(scores == scoring.masked_score, 0.0, d_scores)
    return d_scores
