"""Which tiles a program visits, and which of them need masking.

A program owns a tile on one axis and walks the other in runs of consecutive tiles: first the runs
in which everything is visible, then the rest. Each run is a plain, pipelined loop.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_mask import ALTERED, CELL, VISIBLE
from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Sequence
from fusedformer.kernels.common.strided import Strided, address
from fusedformer.kernels.runtime.language import tl, triton

# Tiles that one search looks at: one per lane of a warp, so that it needs no barrier.
_LOOKAHEAD = tl.constexpr(32)


class Span(NamedTuple):
    """Tile indices, in rising order. The band hides nothing in `[full_first, full_end)`."""

    first: tl.tensor
    full_first: tl.tensor
    full_end: tl.tensor
    end: tl.tensor


class Walk(NamedTuple):
    """The tile that a program owns, as a mask summary addresses it."""

    head: tl.tensor
    own: tl.tensor  # Its first query, or its first key if the program walks the queries.


@triton.jit
def _span(
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    behind: int | None,
    ahead: int | None,
    STEP: tl.constexpr,
) -> Span:
    """The tiles of an axis of `length` that the positions `low` to `high`, inclusive, see."""
    first = 0
    full_first = 0
    full_end = length
    end = length
    if behind is not None:
        first = tl.maximum(low - behind, 0) // STEP
        full_first = (tl.maximum(high - behind, 0) + STEP - 1) // STEP
    if ahead is not None:
        full_end = tl.minimum(tl.maximum(low + ahead + 1, 0), length)
        end = tl.minimum(tl.maximum(high + ahead + 1, 0), length)
    end = (end + STEP - 1) // STEP
    full_first = tl.minimum(full_first, end)
    return Span(tl.minimum(first, end), full_first, tl.maximum(full_end // STEP, full_first), end)


@triton.jit
def key_span(
    rules: Rules, sequence: Sequence, first: tl.tensor, count: int, STEP: tl.constexpr
) -> Span:
    """The key tiles of `STEP` keys that `count` queries from `first` on see."""
    last = tl.minimum(first + count, sequence.q_len) - 1
    offset = sequence.offset
    return _span(first + offset, last + offset, sequence.k_len, rules.behind, rules.ahead, STEP)


@triton.jit
def query_span(
    rules: Rules, sequence: Sequence, first: tl.tensor, count: int, STEP: tl.constexpr
) -> Span:
    """The query tiles of `STEP` queries that see any of `count` keys from `first` on."""
    last = tl.minimum(first + count, sequence.k_len) - 1
    length = tl.where(last >= first, sequence.q_len, 0)
    offset = sequence.offset
    return _span(first - offset, last - offset, length, rules.ahead, rules.behind, STEP)


@triton.jit
def share_of(span: Span, part: tl.tensor, parts: tl.tensor) -> Span:
    """One of `parts` nearly equal pieces of `span`."""
    size = (span.end - span.first + parts - 1) // parts
    first = tl.minimum(span.first + part * size, span.end)
    end = tl.minimum(first + size, span.end)
    full_first = tl.minimum(tl.maximum(span.full_first, first), end)
    return Span(first, full_first, tl.minimum(tl.maximum(span.full_end, first), end), end)


@triton.jit
def _cells(
    summary: Strided,
    sequence: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The union of the summary's flags under the tiles that start at `query` and `key`."""
    flags = 0
    for row in tl.static_range(0, ROWS, CELL):
        for column in tl.static_range(0, COLUMNS, CELL):
            inside = (query + row < sequence.q_len) & (key + column < sequence.k_len)
            cell = address(
                summary, sequence.batch, head, (query + row) // CELL, (key + column) // CELL
            )
            flags |= tl.load(cell, inside, 0).to(tl.int32)
    return flags


@triton.jit
def classify(
    rules: Rules,
    sequence: Sequence,
    span: Span,
    walk: Walk,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVER_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For one tile index from `span.first` on, or several: must it be visited, and masked?"""
    if OVER_KEYS:
        query, key = walk.own, tiles * COLUMNS
    else:
        query, key = tiles * ROWS, walk.own
    needed = tiles < span.end
    masked = (tiles < span.full_first) | (tiles >= span.full_end)
    if rules.mask_summary is not None:
        flags = _cells(rules.mask_summary, sequence, walk.head, query, key, ROWS, COLUMNS)
        needed &= (flags & VISIBLE) != 0
        masked |= (flags & ALTERED) != 0
    elif rules.mask is not None:
        masked |= needed
    if rules.bias_summary is not None:
        flags = _cells(rules.bias_summary, sequence, walk.head, query, key, ROWS, COLUMNS)
        needed &= (flags & VISIBLE) != 0
        masked |= (flags & ALTERED) != 0
    return needed, masked


@triton.jit
def next_run(
    rules: Rules,
    sequence: Sequence,
    span: Span,
    walk: Walk,
    cursor: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVER_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`(start, stop)` of the next run of masked, or unmasked, tiles; empty if there is no more.

    `RUNS` says how runs are found: from the `"band"` alone, from a `"summary"`, or as a `"single"`
    masked run. Callers enter a loop only for a run that is not empty: given a path around the loop,
    ptxas copies accumulators that are in flight, and then serialises every wgmma.
    """
    start = tl.cast(cursor, tl.int32)
    stop = span.end
    if RUNS == "summary":
        stop = start
        while (start >= stop) & (stop < span.end):
            tiles, horizon = stop + tl.arange(0, _LOOKAHEAD), stop + _LOOKAHEAD
            needed, masked = classify(rules, sequence, span, walk, tiles, ROWS, COLUMNS, OVER_KEYS)
            wanted = needed & (masked == MASKED)
            start = tl.min(tl.where(wanted, tiles, horizon))
            stop = tl.min(tl.where(~wanted & (tiles > start), tiles, horizon))
    elif RUNS == "band":
        if MASKED:
            stop = tl.where(start < span.full_first, span.full_first, span.end)
            start = tl.where(start < span.full_first, start, tl.maximum(start, span.full_end))
        else:
            start, stop = tl.maximum(start, span.full_first), span.full_end
    return start, stop
