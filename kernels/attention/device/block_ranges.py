"""Which tiles a program visits, and which of them need masking.

A program owns a tile on one axis and walks the other in runs of consecutive tiles: first the runs
in which everything is visible, then the rest. Each run is a plain, pipelined loop.
"""

from typing import NamedTuple

from fusedformer.kernels.attention.device.block_mask import ALTERED, MASK_BLOCK, VISIBLE
from fusedformer.kernels.attention.device.scores import ScoreParams
from fusedformer.kernels.attention.device.seqlen import SeqlenInfo
from fusedformer.kernels.common.strided import Strided, address
from fusedformer.kernels.runtime.language import tl, triton

# Tiles that one search looks at: one per lane of a warp, so that it needs no barrier.
_LOOKAHEAD = tl.constexpr(32)


class BlockRange(NamedTuple):
    """Tile indices, in rising order. The band hides nothing in `[full_first, full_end)`."""

    first: tl.tensor
    full_first: tl.tensor
    full_end: tl.tensor
    end: tl.tensor


class OwnTile(NamedTuple):
    """The tile that a program owns, as a block mask addresses it."""

    head: tl.tensor
    start: tl.tensor  # Its first query, or its first key if the program walks the queries.


@triton.jit
def _band_blocks(
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    window_left: int | None,
    window_right: int | None,
    STEP: tl.constexpr,
) -> BlockRange:
    """The tiles of an axis of `length` that the positions `low` to `high`, inclusive, see."""
    first = 0
    full_first = 0
    full_end = length
    end = length
    if window_left is not None:
        first = tl.maximum(low - window_left, 0) // STEP
        full_first = (tl.maximum(high - window_left, 0) + STEP - 1) // STEP
    if window_right is not None:
        full_end = tl.minimum(tl.maximum(low + window_right + 1, 0), length)
        end = tl.minimum(tl.maximum(high + window_right + 1, 0), length)
    end = (end + STEP - 1) // STEP
    full_first = tl.minimum(full_first, end)
    return BlockRange(
        tl.minimum(first, end), full_first, tl.maximum(full_end // STEP, full_first), end
    )


@triton.jit
def key_blocks(
    scoring: ScoreParams, sequence: SeqlenInfo, first: tl.tensor, count: int, STEP: tl.constexpr
) -> BlockRange:
    """The key tiles of `STEP` keys that `count` queries from `first` on see."""
    last = tl.minimum(first + count, sequence.q_len) - 1
    k_len = sequence.k_len
    if scoring.dropout is not None:
        # A packed sequence may be longer than the caller said, and so than dropout's keys.
        k_len = tl.minimum(k_len, scoring.dropout.columns)
    offset = sequence.offset
    return _band_blocks(
        first + offset,
        last + offset,
        k_len,
        scoring.window_left,
        scoring.window_right,
        STEP,
    )


@triton.jit
def query_blocks(
    scoring: ScoreParams, sequence: SeqlenInfo, first: tl.tensor, count: int, STEP: tl.constexpr
) -> BlockRange:
    """The query tiles of `STEP` queries that see any of `count` keys from `first` on."""
    last = tl.minimum(first + count, sequence.k_len) - 1
    length = tl.where(last >= first, sequence.q_len, 0)
    offset = sequence.offset
    return _band_blocks(
        first - offset, last - offset, length, scoring.window_right, scoring.window_left, STEP
    )


@triton.jit
def split_range(blocks: BlockRange, part: tl.tensor, parts: tl.tensor) -> BlockRange:
    """One of `parts` nearly equal pieces of `blocks`."""
    size = (blocks.end - blocks.first + parts - 1) // parts
    first = tl.minimum(blocks.first + part * size, blocks.end)
    end = tl.minimum(first + size, blocks.end)
    full_first = tl.minimum(tl.maximum(blocks.full_first, first), end)
    return BlockRange(first, full_first, tl.minimum(tl.maximum(blocks.full_end, first), end), end)


@triton.jit
def _block_flags(
    block_mask: Strided,
    sequence: SeqlenInfo,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """The union of the block mask's flags under the tiles that start at `query` and `key`."""
    flags = 0
    for row in tl.static_range(0, BLOCK_M, MASK_BLOCK):
        for column in tl.static_range(0, BLOCK_N, MASK_BLOCK):
            inside = (query + row < sequence.q_len) & (key + column < sequence.k_len)
            block = address(
                block_mask,
                sequence.batch,
                head,
                (query + row) // MASK_BLOCK,
                (key + column) // MASK_BLOCK,
            )
            flags |= tl.load(block, inside, 0).to(tl.int32)
    return flags


@triton.jit
def classify(
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    blocks: BlockRange,
    own: OwnTile,
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVER_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For one tile index from `blocks.first` on, or several: must it be visited, and masked?"""
    if OVER_KEYS:
        query, key = own.start, tiles * BLOCK_N
    else:
        query, key = tiles * BLOCK_M, own.start
    needed = tiles < blocks.end
    masked = (tiles < blocks.full_first) | (tiles >= blocks.full_end)
    if scoring.block_mask is not None:
        flags = _block_flags(scoring.block_mask, sequence, own.head, query, key, BLOCK_M, BLOCK_N)
        needed &= (flags & VISIBLE) != 0
        masked |= (flags & ALTERED) != 0
    elif scoring.mask_bits is not None:
        masked |= needed
    if scoring.bias_block_mask is not None:
        flags = _block_flags(
            scoring.bias_block_mask, sequence, own.head, query, key, BLOCK_M, BLOCK_N
        )
        needed &= (flags & VISIBLE) != 0
        masked |= (flags & ALTERED) != 0
    return needed, masked


@triton.jit
def next_run(
    scoring: ScoreParams,
    sequence: SeqlenInfo,
    blocks: BlockRange,
    own: OwnTile,
    cursor: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVER_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`(start, stop)` of the next run of masked, or unmasked, tiles; empty if there is no more.

    `RUNS` says how runs are found: from the `"band"` alone, from a `"block_mask"`, or as a
    `"single"` masked run. Callers enter a loop only for a run that is not empty: given a path
    around the loop, ptxas copies accumulators that are in flight, and then serialises every wgmma.
    """
    start = tl.cast(cursor, tl.int32)
    stop = blocks.end
    if RUNS == "block_mask":
        stop = start
        while (start >= stop) & (stop < blocks.end):
            tiles, horizon = stop + tl.arange(0, _LOOKAHEAD), stop + _LOOKAHEAD
            needed, masked = classify(
                scoring, sequence, blocks, own, tiles, BLOCK_M, BLOCK_N, OVER_KEYS
            )
            wanted = needed & (masked == MASKED)
            start = tl.min(tl.where(wanted, tiles, horizon))
            stop = tl.min(tl.where(~wanted & (tiles > start), tiles, horizon))
    elif RUNS == "band":
        if MASKED:
            stop = tl.where(start < blocks.full_first, blocks.full_first, blocks.end)
            start = tl.where(start < blocks.full_first, start, tl.maximum(start, blocks.full_end))
        else:
            start, stop = tl.maximum(start, blocks.full_first), blocks.full_end
    return start, stop
