"""From dot products to scores, and back to their gradient.

These helpers take a tile's coordinates and create none. The caller orients them, which lets one
definition serve `[q, k]` tiles and `[k, q]` tiles, and `apply_band` any Gluon layout.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_mask import (
    MASK_BLOCK,
    bit_of,
    block_words,
    thread_of,
    unpack_bits,
)
from fusedformer.kernels.attention.device.seqlen import SeqlenInfo, row_index
from fusedformer.kernels.attention.device.vectors import repeated, spread
from fusedformer.kernels.common.dropout import Dropout, RowKeys, column_keys, drop, row_keys
from fusedformer.kernels.common.functions import tanh
from fusedformer.kernels.common.rowwise import rounded_product
from fusedformer.kernels.common.select import where_at_least, where_nonzero
from fusedformer.kernels.common.strided import Strided, wide
from fusedformer.kernels.runtime.language import tl, triton

_NO_COLUMN = tl.constexpr(2**30)


class Bias(NamedTuple):
    """A bias with aligned rows, or of one column. Its strides are 0 where it is broadcast."""

    ptr: tl.tensor
    batch: int
    head: int
    query: int
    keys: int  # The aligned key count. Those past the real count hold anything.
    BY_QUERY: tl.constexpr
    BY_KEY: tl.constexpr


class ScoreParams(NamedTuple):
    """Everything that decides a score. `None` switches a feature off, at compile time."""

    scale: float
    # `scale * log2(e)`, if scores stay raw dot products until one multiply-add in the softmax.
    scale_log2: float | None
    window_left: int | None  # The query at `i` sees keys `i - window_left` to `i + window_right`.
    window_right: int | None
    mask_bits: Strided | None  # These three are described in `block_mask.py`.
    mask_slots: Strided | None
    block_mask: Strided | None
    masked_score: float | None  # The score of a masked pair, if not -inf.
    softcap: float | None
    bias: Bias | None
    bias_block_mask: Strided | None
    slopes: Strided | None  # `[batch, head, 1, 1]`
    dropout: Dropout | None
    END: None = None  # Triton 3.6 needs a constant after nested tuples.


class TileCoords(NamedTuple):
    """Where a tile of scores lies. One set of lanes is `[rows, 1]`, the other `[1, columns]`."""

    head: tl.tensor
    first_query: tl.tensor
    first_key: tl.tensor
    query_lanes: tl.tensor
    key_lanes: tl.tensor


@triton.jit
def queries_of(at: TileCoords) -> tl.tensor:
    return at.first_query + at.query_lanes


@triton.jit
def keys_of(at: TileCoords) -> tl.tensor:
    return at.first_key + at.key_lanes


@triton.jit
def _load_bias(bias: Bias, sequence: SeqlenInfo, at: TileCoords) -> tl.tensor:
    queries = queries_of(at) if bias.BY_QUERY else tl.zeros([1, 1], tl.int32)
    keys = keys_of(at) if bias.BY_KEY else tl.zeros([1, 1], tl.int32)
    rows = bias.ptr + wide(sequence.batch) * bias.batch + wide(at.head) * bias.head
    inside = (queries < sequence.q_len) & (keys < bias.keys)
    return tl.load(rows + wide(queries) * bias.query + keys, inside, 0).to(tl.float32)


@triton.jit
def _mask_bits(scoring: ScoreParams, sequence: SeqlenInfo, at: TileCoords) -> tl.tensor:
    """Each row loads four words for each block, of which a thread goes on to use one."""
    TRANSPOSED: tl.constexpr = at.key_lanes.shape[0] > 1
    COLUMNS: tl.constexpr = at.query_lanes.shape[1] if TRANSPOSED else at.key_lanes.shape[1]
    lanes = tl.arange(0, 4 * ((COLUMNS + MASK_BLOCK - 1) // MASK_BLOCK))[None, :]
    if TRANSPOSED:
        rows, first = keys_of(at), at.first_query
        queries, keys = first + lanes // 4 * MASK_BLOCK, rows
    else:
        rows, first = queries_of(at), at.first_key
        queries, keys = rows, first + lanes // 4 * MASK_BLOCK
    inside = (queries < sequence.q_len) & (keys < sequence.k_stored)
    pointers = block_words(
        scoring.mask_bits,  # type: ignore[arg-type]
        scoring.mask_slots,
        sequence.batch,
        at.head,
        queries,
        keys,
        inside,
        TRANSPOSED,
    )
    words = tl.load(pointers + thread_of(rows & (MASK_BLOCK - 1), lanes % 4), inside, 0)
    return unpack_bits(words >> bit_of(rows, first & (MASK_BLOCK - 1)), COLUMNS)


@triton.jit
def _where_up_to(columns: tl.tensor, last: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x` where `columns <= last`, else `y`, by comparisons with constants.

    Bits 1 and 2 of an accumulator's column depend on the thread, and the others on the register.
    Left together, they make the compiler keep or compute an index for each column.
    """
    return where_at_least(last - (columns & 6), columns & ~6, x, y)


@triton.jit
def apply_band(
    scores: tl.tensor, scoring: ScoreParams, sequence: SeqlenInfo, at: TileCoords
) -> tl.tensor:
    """Hide what the window and the key count rule out. Each row gets bounds on its columns."""
    hidden = float("-inf")
    if at.key_lanes.shape[0] == 1:
        diagonal = queries_of(at) + sequence.offset - at.first_key
        last = sequence.k_len - 1 - at.first_key
        if scoring.window_right is not None:
            last = tl.minimum(diagonal + scoring.window_right, last)
        scores = _where_up_to(at.key_lanes, last, scores, hidden)
        if scoring.window_left is not None:
            scores = _where_up_to(at.key_lanes, diagonal - scoring.window_left - 1, hidden, scores)
    else:
        diagonal = keys_of(at) - sequence.offset - at.first_query
        exists = keys_of(at) < sequence.k_len
        if scoring.window_right is not None:
            last_hidden = tl.where(exists, diagonal - scoring.window_right - 1, _NO_COLUMN)
            scores = _where_up_to(at.query_lanes, last_hidden, hidden, scores)
        else:
            scores = tl.where(exists, scores, hidden)
        if scoring.window_left is not None:
            scores = _where_up_to(at.query_lanes, diagonal + scoring.window_left, scores, hidden)
    return scores


@triton.jit
def scores_of(
    dots: tl.tensor,
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    at: TileCoords,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Scale, cap, bias and mask. Without `MASKED`, the tile must come from an unmasked run."""
    scores = dots
    if scoring.softcap is not None:
        scores = rounded_product(tanh(dots * (scoring.scale / scoring.softcap)), scoring.softcap)
    elif scoring.scale_log2 is None:
        scores = rounded_product(dots, scoring.scale)
    if scoring.bias is not None:
        # A bias that has a block mask is all zeros in the unmasked runs.
        if MASKED or scoring.bias_block_mask is None:
            scores += _load_bias(scoring.bias, sequence, at)
    if scoring.slopes is not None:
        slopes = scoring.slopes.ptr + sequence.sample * scoring.slopes.batch
        slope = tl.load(slopes + at.head * scoring.slopes.head).to(tl.float32)
        scores -= slope * tl.abs(queries_of(at) + sequence.offset - keys_of(at)).to(tl.float32)
    if MASKED:
        if scoring.mask_bits is not None:
            masked_score = float("-inf") if scoring.masked_score is None else scoring.masked_score
            scores = where_nonzero(_mask_bits(scoring, sequence, at), scores, masked_score)
        scores = apply_band(scores, scoring, sequence, at)
    return scores


@triton.jit
def tile_rows(
    tile: tl.tensor, sequence: SeqlenInfo, at: TileCoords, MASKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where to load per-query values for `tile`, and which exist. `spread` what is loaded."""
    loaded = repeated(queries_of(at), tile)
    # An unmasked run never passes the end of the axis it walks, so its loads need no predicates.
    exists = loaded < sequence.q_len if MASKED or at.query_lanes.shape[0] > 1 else loaded == loaded
    return row_index(sequence, at.head, loaded), exists


@triton.jit
def with_dropout(
    values: tl.tensor,
    tile: tl.tensor,
    dropout: Dropout,
    sequence: SeqlenInfo,
    at: TileCoords,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """`values` at the pairs of `tile` that dropout keeps, and zeros elsewhere."""
    rows, exists = tile_rows(tile, sequence, at, MASKED)
    row = row_keys(dropout, rows, exists)
    column = column_keys(dropout, repeated(keys_of(at), tile), MASKED or at.key_lanes.shape[0] > 1)
    row = RowKeys(spread(row.multiplier, tile), spread(row.addend, tile))
    return drop(dropout, row, spread(column, tile), values)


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
        capped = tanh(dots * (scoring.scale / scoring.softcap))
        d_scores *= 1.0 - capped * capped
    if MASKED and scoring.masked_score is not None:
        d_scores = tl.where(scores == scoring.masked_score, 0.0, d_scores)
    return d_scores
