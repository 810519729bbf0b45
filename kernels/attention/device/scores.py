"""From dot products to scores, and back to their gradient.

These helpers take indices and create none. The caller orients `queries` and `keys` so that they
broadcast, which lets one definition serve `[q, k]` tiles, `[k, q]` tiles and any Gluon layout.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.seqlen import Sequence, row_index
from fusedformer.kernels.attention.device.vectors import repeated, spread
from fusedformer.kernels.common.dropout import Dropout, RowKeys, column_keys, kept, row_keys
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.language import tl, triton

LOG2E = tl.constexpr(1.4426950408889634)


class Pairs(NamedTuple):
    """A mask or a bias: its pointer and strides, which are 0 where it is broadcast."""

    ptr: tl.tensor
    batch: int
    head: int
    query: int
    key: int
    keys: int  # The key count, here because vector loads depend on its alignment.
    BY_QUERY: tl.constexpr  # False if one row serves all queries.


class Rules(NamedTuple):
    """Everything that decides a score. `None` switches a feature off, at compile time."""

    scale: float
    # `scale * log2(e)`, if scores stay raw dot products until one multiply-add in the softmax.
    fold: float | None
    behind: int | None  # The query at position `i` sees keys `i - behind` to `i + ahead`.
    ahead: int | None
    mask: Pairs | None
    mask_summary: Strided | None  # See `summary.py`.
    hidden: float | None  # The score of a masked pair, if not -inf.
    softcap: float | None
    bias: Pairs | None
    bias_summary: Strided | None
    slopes: Strided | None  # `[batch, head, 1, 1]`
    dropout: Dropout | None
    END: None = None  # See `offline.memory.check_nesting`.


@triton.jit
def _load_pairs(
    pairs: Pairs, sequence: Sequence, head: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    rows = pairs.ptr + tl.cast(sequence.batch, tl.int64) * pairs.batch
    rows += tl.cast(head, tl.int64) * pairs.head
    inside = keys < pairs.keys
    if pairs.BY_QUERY:
        rows += tl.cast(queries, tl.int64) * pairs.query
        inside &= queries < sequence.q_len
    return tl.load(rows + tl.cast(keys, tl.int64) * pairs.key, inside, 0)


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
    rules: Rules,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Scale, cap, bias and hide. Without `MASKED`, the tile must come from an unmasked run."""
    scores = dots
    positions = queries + sequence.offset
    if rules.softcap is not None:
        scores = rules.softcap * _tanh(dots * (rules.scale / rules.softcap))
    elif rules.fold is None:
        scores = dots * rules.scale
    if rules.bias is not None:
        # A summarised bias is all zeros in the unmasked runs.
        if MASKED or rules.bias_summary is None:
            scores += _load_pairs(rules.bias, sequence, head, queries, keys).to(tl.float32)
    if rules.slopes is not None:
        slopes = rules.slopes.ptr + sequence.sample * rules.slopes.batch
        slope = tl.load(slopes + head * rules.slopes.head).to(tl.float32)
        scores -= slope * tl.abs(positions - keys).to(tl.float32)
    if MASKED:
        last = sequence.k_len - 1
        if rules.ahead is not None:
            last = tl.minimum(positions + rules.ahead, last)
        visible = keys <= last
        if rules.behind is not None:
            visible &= keys >= positions - rules.behind
        if rules.mask is not None:
            allowed = _load_pairs(rules.mask, sequence, head, queries, keys) != 0
            if rules.hidden is None:
                visible &= allowed
            else:
                scores = tl.where(allowed, scores, rules.hidden)
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def tile_rows(
    tile: tl.tensor, sequence: Sequence, head: tl.tensor, queries: tl.tensor, MASKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where to load per-query values for `tile`, and which exist. `spread` what is loaded."""
    loaded = repeated(queries, tile)
    # An unmasked run never passes the end of the axis it walks, so its loads need no predicates.
    exists = loaded < sequence.q_len if MASKED or queries.shape[0] > 1 else loaded == loaded
    return row_index(sequence, head, loaded), exists


@triton.jit
def survivors(
    tile: tl.tensor,
    dropout: Dropout,
    sequence: Sequence,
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
    d_scores: tl.tensor, dots: tl.tensor, scores: tl.tensor, rules: Rules, MASKED: tl.constexpr
) -> tl.tensor:
    """The gradient of `dots`, short of the factor `rules.scale`, which callers apply last."""
    if rules.softcap is not None:
        capped = _tanh(dots * (rules.scale / rules.softcap))
        d_scores *= 1.0 - capped * capped
    if MASKED and rules.hidden is not None:
        d_scores = tl.where(scores == rules.hidden, 0.0, d_scores)
    return d_scores
