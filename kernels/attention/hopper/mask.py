"""Hiding scores in a consumer's registers: by the band, and by the bits of `mask_bits.py`."""

from fusedformer.kernels.attention.device.scores import Rules, scores_of
from fusedformer.kernels.attention.device.seqlen import Batch, locate
from fusedformer.kernels.attention.hopper.language import constexpr_function, gl, jit
from fusedformer.kernels.attention.hopper.mask_bits import THREADS
from fusedformer.kernels.attention.hopper.scheduler import Sizes
from fusedformer.kernels.attention.hopper.smem import (
    PART,
    accumulator_layout,
    columns_layout,
    pinned,
    rows_layout,
)
from fusedformer.kernels.common.strided import Strided, address


@constexpr_function
def _bits_layout(axis: int | None = None) -> gl.base_type:
    """Of `[thread, cell, bit]`, or of one of its axes."""
    layout = gl.BlockedLayout([1, 1, 1], [32, 1, 1], [4, 1, 1], [2, 1, 0])
    for other in () if axis is None else (2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@jit
def load_bits(
    bits: Strided,
    sizes: Sizes,
    sample: gl.tensor,
    head: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    wanted: gl.tensor,
    CELLS: gl.constexpr,
) -> gl.tensor:
    """Each thread's words for `CELLS` cells along the keys, from the pair `(query, key)` on."""
    threads = gl.arange(0, THREADS, _bits_layout(0))[:, None][:, :, None]
    cells = gl.arange(0, CELLS, _bits_layout(1))[None, :][:, :, None]
    first = address(bits, sample, head, query >> 6, key >> 6)
    inside = wanted & (query < sizes.q_rows) & (key + cells * PART < sizes.k_rows)
    return gl.load(first + (cells * THREADS + threads), inside, 0)


@jit
def _hide_by_bits(scores: gl.tensor, words: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = scores.shape[1]
    places = gl.arange(0, 32, _bits_layout(2))[None, :][:, None, :]
    digits = ((words & (1 << places)) != 0).reshape(4, 8, 4, COLUMNS // 8, 2, 2)
    seen = digits.permute(0, 4, 1, 3, 2, 5).reshape(PART, COLUMNS)
    seen = gl.convert_layout(seen, accumulator_layout(COLUMNS), assert_trivial=True)
    return gl.where(seen, scores, float("-inf"))


@jit
def _hide_by_band(
    scores: gl.tensor,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    query: gl.tensor,
    key: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    COLUMNS: gl.constexpr = scores.shape[1]
    rows = pinned(gl.arange(0, PART, rows_layout(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, columns_layout(COLUMNS))[None, :]
    # Bits 1 and 2 of a column depend on the thread, and the others on the register. Counting from
    # the thread's first column leaves constants, where the compiler would keep an index for each.
    own, columns = columns & 6, columns & ~6
    if TRANSPOSED:
        query += own
        queries, keys = pinned(columns), rows
    else:
        key += own
        queries, keys = rows, columns
    sequence = locate(batch, 0, sizes.q_rows, sizes.k_rows - key, sizes.offset + query - key)
    return scores_of(scores, rules, sequence, 0, queries, keys, True)


@jit
def hide(
    scores: gl.tensor,
    words: gl.tensor,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    query: gl.tensor,
    key: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Mask the tile that starts at `(query, key)`. `words` counts only if there is a mask."""
    if rules.mask_summary is not None:
        scores = _hide_by_bits(scores, words)
    # Either way hides the keys past the end.
    if rules.mask_summary is None or rules.behind is not None or rules.ahead is not None:
        scores = _hide_by_band(scores, batch, rules, sizes, query, key, TRANSPOSED)
    return scores
