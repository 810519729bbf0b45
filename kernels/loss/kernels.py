"""The loss's Triton kernels. The matrix products around them are cuBLAS's."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusedformer.kernels.common.rowwise import (
    RowShape,
    load_vector,
    over_rows,
    row_tunable,
    sum_both,
    tile_rows,
)
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

_WIDEST_BLOCK = 8192
_FLAT_BLOCK = 2048


class Smoothing(NamedTuple):
    """A target distribution. Each row's loss is `constant - sum(target * log_softmax(logits))`."""

    on: float  # The label's share.
    off: float  # The share of each other class, but for one that may be excluded.
    constant: float


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    # Many warps on a wide row leave few rows in flight, so the second pass finds them in L2.
    rows = max(min(1024 // shape.width, 64), 1)
    return Tiles(rows, shape.width, min(max(rows * shape.width // 512, 4), 16), 1)


TILES = row_tunable("softmax_loss", _default_tiles)


def launch_softmax_loss(
    logits: Tensor,
    bias: Tensor | None,
    target: Tensor,
    losses: Tensor,
    row_scales: Tensor | None,
    smoothing: Smoothing,
    ignored: int,
    exclude_ignored: bool,
    gradient_scale: float | None,
) -> None:
    """Store each row's loss. Given `gradient_scale`, replace `logits` by their scaled gradient.

    `logits` is `[rows, V]` with dense rows; the other tensors are dense. Rows labelled `ignored` do
    not count, and with `exclude_ignored` that class gets no share of any target.
    """
    (count, classes), device = logits.shape, logits.device
    shape = RowShape(min(power_of_two(classes), _WIDEST_BLOCK), logits.element_size())
    tiles = TILES.tiles(architecture(device), shape)
    launch(
        softmax_loss,
        (ceil_div(count, tiles.rows),),
        device,
        logits,
        bias,
        target,
        losses,
        row_scales,
        smoothing,
        count,
        IGNORED=ignored,
        EXCLUDE=exclude_ignored,
        SMOOTH=smoothing.off != 0.0,
        GRADIENT_SCALE=gradient_scale,
        CLASSES=classes,
        STRIDE=logits.stride(0),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        warps=tiles.warps,
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["target", "losses"])
def softmax_loss(
    logits: tl.tensor,
    bias: tl.tensor | None,
    target: tl.tensor,
    losses: tl.tensor,
    row_scales: tl.tensor | None,
    smoothing: Smoothing,
    count: int,
    IGNORED: tl.constexpr,
    EXCLUDE: tl.constexpr,
    SMOOTH: tl.constexpr,
    GRADIENT_SCALE: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An online softmax over `ROWS` rows of logits, then a second pass that writes the gradient."""
    rows = tile_rows(tl.program_id(0), ROWS)
    block = over_rows(tl.arange(0, COLUMNS)[None, :], ROWS)
    starts = logits + rows * STRIDE
    label = tl.load(target + rows, rows < count, 0).to(tl.int64)
    counted = (rows < count) & (label != IGNORED)
    known = counted & (label >= 0) & (label < CLASSES)
    at_label = _load_class(starts, bias, label, known)

    # Each vector that a thread loads has a softmax of its own, so the loop has no barrier.
    VECTOR: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    LANES: tl.constexpr = (COLUMNS + VECTOR - 1) // VECTOR
    peaks = tl.full((ROWS, LANES), -3.4028234e38, tl.float32)
    totals = tl.zeros((ROWS, LANES), tl.float32)
    spreads = tl.zeros((ROWS, LANES), tl.float32)
    # Only the last block is masked by column, which keeps vector loads for any vocabulary size.
    WHOLE: tl.constexpr = CLASSES // COLUMNS * COLUMNS
    for start in range(0, WHOLE, COLUMNS):
        z = _load_logits(starts, bias, counted, start + block, None)
        peaks, totals = _softmax_step(peaks, totals, z)
        spreads += _spread(z - at_label, start + block, IGNORED, EXCLUDE, LANES)
    if WHOLE < CLASSES:
        z = _load_logits(starts, bias, counted, WHOLE + block, CLASSES)
        peaks, totals = _softmax_step(peaks, totals, z)
        gaps = tl.where(WHOLE + block < CLASSES, z - at_label, 0.0)
        spreads += _spread(gaps, WHOLE + block, IGNORED, EXCLUDE, LANES)
    peak = tl.max(peaks, 1)[:, None]
    totals *= _exp(peaks - peak)

    # The target sums to 1, so every logit may be measured from the label's: nothing large cancels.
    loss = smoothing.constant + (peak - at_label)
    if SMOOTH:
        total, spread = sum_both(totals, spreads)
        loss = tl.where(at_label == float("-inf"), float("inf"), loss - smoothing.off * spread)
    else:
        total = tl.sum(totals, 1)[:, None]
    loss = tl.where(known, loss + tl.log(total), float("nan"))
    tl.store(losses + rows, tl.where(counted, loss, 0.0), rows < count)

    if GRADIENT_SCALE is not None:
        scale = tl.where(known, GRADIENT_SCALE, float("nan"))
        if row_scales is not None:
            scale *= tl.load(row_scales + rows, rows < count, 0.0)
        per_weight = tl.where(counted, tl.div_rn(scale, total), 0.0)
        off = tl.where(counted, smoothing.off * scale, 0.0)
        if EXCLUDE:
            at_excluded = _load_class(starts, bias, tl.full((ROWS, 1), IGNORED, tl.int32), counted)
        # Single logits are read above and written below by other threads than in the loops.
        tl.debug_barrier()
        for start in range(0, WHOLE, COLUMNS):
            z = _load_logits(starts, bias, counted, start + block, None)
            tl.store(starts + (start + block), _exp(z - peak) * per_weight - off, rows < count)
        if WHOLE < CLASSES:
            z = _load_logits(starts, bias, counted, WHOLE + block, CLASSES)
            inside = (rows < count) & (WHOLE + block < CLASSES)
            tl.store(starts + (WHOLE + block), _exp(z - peak) * per_weight - off, inside)
        tl.debug_barrier()
        tl.store(starts + label, _exp(at_label - peak) * per_weight - smoothing.on * scale, known)
        if EXCLUDE:
            tl.store(starts + IGNORED, _exp(at_excluded - peak) * per_weight, counted)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` without the three instructions that it spends on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _load_class(
    starts: tl.tensor, bias: tl.tensor | None, classes: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """One logit of each row, with its bias, in fp32."""
    z = tl.load(starts + classes, valid, 0.0).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + classes, valid, 0.0).to(tl.float32)
    return z


@triton.jit
def _load_logits(
    starts: tl.tensor,
    bias: tl.tensor | None,
    counted: tl.tensor,
    columns: tl.tensor,
    END: tl.constexpr,
) -> tl.tensor:
    """Logits with their bias, in fp32. If `END` is given, those from there on are -inf."""
    if END is None:
        z = tl.load(starts + columns, counted, 0.0).to(tl.float32)
        if bias is not None:
            z += tl.load(bias + columns).to(tl.float32)
    else:
        z = tl.load(starts + columns, counted & (columns < END), float("-inf")).to(tl.float32)
        if bias is not None:
            z += load_vector(bias, columns, END)
    return z


@triton.jit
def _by_lane(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], LANES, tile.shape[1] // LANES))


@triton.jit
def _softmax_step(peaks: tl.tensor, totals: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Fold a block into each lane's maximum and its sum of `exp(z - maximum)`."""
    z = _by_lane(z, peaks.shape[1])
    new_peaks = tl.maximum(peaks, tl.max(z, 2))
    return new_peaks, totals * _exp(peaks - new_peaks) + tl.sum(_exp(z - new_peaks[:, :, None]), 2)


@triton.jit
def _spread(
    gaps: tl.tensor,
    columns: tl.tensor,
    IGNORED: tl.constexpr,
    EXCLUDE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum of `gaps` over the classes that smoothing gives a share."""
    if EXCLUDE:
        gaps = tl.where(columns == IGNORED, 0.0, gaps)
    return tl.sum(_by_lane(gaps, LANES), 2)


def launch_reduce(
    losses: Tensor, target: Tensor, loss: Tensor, factor: Tensor, ignored: int, mean: bool
) -> None:
    """Store the sum or mean of `losses`, and the `factor` that it gives each row's gradient."""
    arguments = (losses, target, loss, factor, losses.numel(), ignored, mean, 2 * _FLAT_BLOCK)
    launch(reduce_losses, (1,), losses.device, *arguments, warps=8)


@triton.jit(do_not_specialize=["count"])
def reduce_losses(
    losses: tl.tensor,
    target: tl.tensor,
    loss: tl.tensor,
    factor: tl.tensor,
    count: int,
    IGNORED: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up all the rows, in a fixed order."""
    total = tl.zeros((BLOCK,), tl.float32)
    counted = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        total += tl.load(losses + rows, rows < count, 0.0)
        if MEAN:
            label = tl.load(target + rows, rows < count, 0).to(tl.int64)
            counted += tl.where((rows < count) & (label != IGNORED), 1.0, 0.0)
    if MEAN:
        # As in PyTorch, the mean of no rows is NaN and its gradients are zero.
        divisor = tl.sum(counted)
        tl.store(loss, tl.div_rn(tl.sum(total), divisor))
        tl.store(factor, tl.div_rn(tl.full((), 1.0, tl.float32), tl.maximum(divisor, 1.0)))
    else:
        tl.store(loss, tl.sum(total))
        tl.store(factor, 1.0)


def launch_scale(
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    upstream: Tensor,
    factor: Tensor,
    by: float,
) -> None:
    """Set each dense result to its source times the scalars `upstream`, `factor` and `by`."""
    sizes = tuple(source.numel() for source in sources)
    grid = (ceil_div(max(sizes), _FLAT_BLOCK),)
    arguments = (tuple(sources), tuple(results), sizes, upstream, factor, by, _FLAT_BLOCK)
    launch(scale_gradients, grid, upstream.device, *arguments)


@triton.jit
def scale_gradients(
    sources: tl.tuple,
    results: tl.tuple,
    sizes: tl.tuple,
    upstream: tl.tensor,
    factor: tl.tensor,
    by: float,
    BLOCK: tl.constexpr,
) -> None:
    """Scale and cast the same block of each tensor that is long enough to have it."""
    scale = tl.load(upstream).to(tl.float32) * tl.load(factor) * by
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for which in tl.static_range(len(sources)):
        inside = index < sizes[which]
        tl.store(
            results[which] + index, tl.load(sources[which] + index, inside, 0.0) * scale, inside
        )
