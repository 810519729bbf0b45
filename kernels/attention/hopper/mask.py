"""Masking scores in a consumer's registers: by the band, and by a mask's bits."""

from fusedformer.kernels.attention.device.block_mask import MASK_BLOCK, THREADS, block_words
from fusedformer.kernels.attention.device.scores import ScoreParams, TileCoords, apply_band
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.attention.hopper.language import constexpr_function, gl, jit
from fusedformer.kernels.attention.hopper.scheduler import Sizes
from fusedformer.kernels.attention.hopper.smem import (
    WGMMA_M,
    accumulator_layout,
    columns_layout,
    pinned,
    rows_layout,
)


@constexpr_function
def _bits_layout(axis: int | None = None) -> gl.base_type:
    """Of `[thread, block, bit]`, or of one of its axes."""
    layout = gl.BlockedLayout([1, 1, 1], [32, 1, 1], [4, 1, 1], [2, 1, 0])
    for other in () if axis is None else (2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@jit
def load_bits(
    scoring: ScoreParams,
    sizes: Sizes,
    sample: gl.tensor,
    head: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    wanted: gl.tensor,
    BLOCKS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Each thread's words for `BLOCKS` blocks along the keys, from the pair `(query, key)` on."""
    threads = gl.arange(0, THREADS, _bits_layout(0))[:, None][:, :, None]
    keys = key + gl.arange(0, BLOCKS, _bits_layout(1))[None, :][:, :, None] * MASK_BLOCK
    inside = wanted & (query < sizes.q_rows) & (keys < sizes.k_rows)
    first = block_words(
        scoring.mask_bits,  # type: ignore[arg-type]
        scoring.mask_slots,
        sample,
        head,
        query,
        keys,
        inside,
        TRANSPOSED,
    )
    return gl.load(first + threads, inside, 0)


@jit
def _mask_by_bits(scores: gl.tensor, words: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = scores.shape[1]
    places = gl.arange(0, 32, _bits_layout(2))[None, :][:, None, :]
    digits = ((words & (1 << places)) != 0).reshape(4, 8, 4, COLUMNS // 8, 2, 2)
    seen = digits.permute(0, 4, 1, 3, 2, 5).reshape(WGMMA_M, COLUMNS)
    seen = gl.convert_layout(seen, accumulator_layout(COLUMNS), assert_trivial=True)
    return gl.where(seen, scores, float("-inf"))


@jit
def _mask_by_band(
    scores: gl.tensor,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    query: gl.tensor,
    key: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    COLUMNS: gl.constexpr = scores.shape[1]
    rows = pinned(gl.arange(0, WGMMA_M, rows_layout(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, columns_layout(COLUMNS))[None, :]
    if TRANSPOSED:
        at = TileCoords(0, query, key, columns, rows)
    else:
        at = TileCoords(0, query, key, rows, columns)
    sequence = locate(batch, 0, sizes.q_rows, sizes.k_rows, sizes.offset)
    return apply_band(scores, scoring, sequence, at)


@jit
def apply_mask(
    scores: gl.tensor,
    words: gl.tensor,
    batch: BatchInfo,
    scoring: ScoreParams,
    sizes: Sizes,
    query: gl.tensor,
    key: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Mask the tile that starts at `(query, key)`. `words` counts only if there is a mask."""
    if scoring.block_mask is not None:
        scores = _mask_by_bits(scores, words)
    # Either way hides the keys past the end.
    if (
        scoring.block_mask is None
        or scoring.window_left is not None
        or scoring.window_right is not None
    ):
        scores = _mask_by_band(scores, batch, scoring, sizes, query, key, TRANSPOSED)
    return scores
