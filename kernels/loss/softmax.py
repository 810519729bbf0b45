"""From a chunk of logits to its losses and its gradient. The matrix products are cuBLAS's."""

from typing import NamedTuple

from torch import Tensor

from fusedformer.kernels.common.functions import LOG2E, tanh
from fusedformer.kernels.common.rowwise import (
    RowShape,
    load_vector,
    over_rows,
    rounded_product,
    row_tunable,
    sum_both,
    tile_rows,
)
from fusedformer.kernels.loss.objective import Objective, Smoothing
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

_WIDEST_BLOCK = 8192


class Transform(NamedTuple):
    """From the matrix product to the logits: bias, scale and cap, in that order."""

    bias: tl.tensor | None
    scale: float | None
    softcap: float | None


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    # Many warps on a wide row leave few rows in flight, so the second pass finds them in L2.
    rows = max(min(1024 // shape.width, 64), 1)
    return Tiles(rows, shape.width, min(max(rows * shape.width // 512, 4), 16), 1)


TILES = row_tunable("softmax_loss", _default_tiles)


def launch_softmax_loss(
    logits: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    losses: Tensor,
    row_scales: Tensor | None,
    objective: Objective,
    with_gradient: bool,
) -> None:
    """Store each row's loss and, `with_gradient`, replace `logits` by their scaled gradient.

    `logits` is the `[rows, V]` matrix product, with dense rows; the other tensors are dense.
    """
    (count, classes), device = logits.shape, logits.device
    shape = RowShape(min(power_of_two(classes), _WIDEST_BLOCK), logits.element_size())
    tiles = TILES.tiles(architecture(device), shape)
    smoothing = objective.distribution(classes)
    total_weight = class_weight.sum() if class_weight is not None and smoothing.off else None
    launch(
        softmax_loss,
        (ceil_div(count, tiles.rows),),
        device,
        logits,
        Transform(bias, objective.logit_scale, objective.softcap),
        class_weight,
        total_weight,
        target,
        losses,
        row_scales,
        smoothing,
        objective.z_loss,
        count,
        IGNORED=objective.ignored,
        EXCLUDE=objective.divergence,
        SMOOTH=smoothing.off != 0.0,
        GRADIENT_SCALE=objective.gradient_scale if with_gradient else None,
        CLASSES=classes,
        STRIDE=logits.stride(0),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        warps=tiles.warps,
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["target", "losses"])
def softmax_loss(
    logits: tl.tensor,
    transform: Transform,
    weights: tl.tensor | None,
    total_weight: tl.tensor | None,
    target: tl.tensor,
    losses: tl.tensor,
    row_scales: tl.tensor | None,
    smoothing: Smoothing,
    z_loss: float | None,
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
    at_label = _load_class(starts, transform, label, known)

    # Each vector that a thread loads has a softmax of its own, so the loop has no barrier.
    VECTOR: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    LANES: tl.constexpr = (COLUMNS + VECTOR - 1) // VECTOR
    lane_max = tl.full((ROWS, LANES), -3.4028234e38, tl.float32)
    lane_sum = tl.zeros((ROWS, LANES), tl.float32)
    lane_gaps = tl.zeros((ROWS, LANES), tl.float32)
    # Only the last block is masked by column, which keeps vector loads for any vocabulary size.
    WHOLE: tl.constexpr = CLASSES // COLUMNS * COLUMNS
    for start in range(0, WHOLE, COLUMNS):
        z = _load_logits(starts, transform, counted, start + block, None)
        lane_max, lane_sum = _softmax_step(lane_max, lane_sum, z)
        gaps = _weighted(z - at_label, weights, start + block, CLASSES)
        lane_gaps += _sum_smoothed(gaps, start + block, IGNORED, EXCLUDE, LANES)
    if WHOLE < CLASSES:
        z = _load_logits(starts, transform, counted, WHOLE + block, CLASSES)
        lane_max, lane_sum = _softmax_step(lane_max, lane_sum, z)
        gaps = tl.where(WHOLE + block < CLASSES, z - at_label, 0.0)
        gaps = _weighted(gaps, weights, WHOLE + block, CLASSES)
        lane_gaps += _sum_smoothed(gaps, WHOLE + block, IGNORED, EXCLUDE, LANES)
    row_max = tl.max(lane_max, 1)[:, None]
    lane_sum *= _exp(lane_max - row_max)
    if SMOOTH:
        row_sum, row_gaps = sum_both(lane_sum, lane_gaps)
    else:
        row_sum = tl.sum(lane_sum, 1)[:, None]

    # The target's mass is 1 unless classes are weighted.
    label_weight, mass = 1.0, 1.0
    if weights is not None:
        label_weight = tl.load(weights + label, known, 0.0)
        mass = (smoothing.on - smoothing.off) * label_weight
        if SMOOTH:
            mass += smoothing.off * tl.load(total_weight)
    # Every logit is measured from the label's, so that nothing large cancels.
    loss = smoothing.constant + mass * (row_max - at_label + tl.log(row_sum))
    if SMOOTH:
        loss = tl.where(at_label == float("-inf"), float("inf"), loss - smoothing.off * row_gaps)
    if z_loss is not None:
        lse = row_max + tl.log(row_sum)
        loss += z_loss * label_weight * lse * lse
        mass += 2.0 * z_loss * label_weight * lse
    loss = tl.where(known, loss, float("nan"))
    tl.store(losses + rows, tl.where(counted, loss, 0.0), rows < count)

    if GRADIENT_SCALE is not None:
        scale = tl.where(known, GRADIENT_SCALE, float("nan"))
        if row_scales is not None:
            scale *= tl.load(row_scales + rows, rows < count, 0.0)
        per_exp = tl.where(counted, tl.div_rn(scale * mass, row_sum), 0.0)
        off = tl.where(counted, smoothing.off * scale, 0.0)
        if EXCLUDE:
            excluded = tl.full((ROWS, 1), IGNORED, tl.int32)
            at_excluded = _load_class(starts, transform, excluded, counted)
        # Single logits are read above and written below by other threads than in the loops.
        tl.debug_barrier()
        for start in range(0, WHOLE, COLUMNS):
            z = _load_logits(starts, transform, counted, start + block, None)
            share = _weighted(off, weights, start + block, CLASSES) if SMOOTH else 0.0
            gradient = _gradient(z, transform, row_max, per_exp, share)
            tl.store(starts + (start + block), gradient, rows < count)
        if WHOLE < CLASSES:
            z = _load_logits(starts, transform, counted, WHOLE + block, CLASSES)
            share = _weighted(off, weights, WHOLE + block, CLASSES) if SMOOTH else 0.0
            gradient = _gradient(z, transform, row_max, per_exp, share)
            inside = (rows < count) & (WHOLE + block < CLASSES)
            tl.store(starts + (WHOLE + block), gradient, inside)
        tl.debug_barrier()
        on = smoothing.on * scale * label_weight
        tl.store(starts + label, _gradient(at_label, transform, row_max, per_exp, on), known)
        if EXCLUDE:
            gradient = _gradient(at_excluded, transform, row_max, per_exp, 0.0)
            tl.store(starts + IGNORED, gradient, counted)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` without the three instructions that it spends on subnormal results."""
    return tl.exp2(x * LOG2E)


@triton.jit
def _load_class(
    starts: tl.tensor, transform: Transform, classes: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """One logit of each row, in fp32."""
    z = tl.load(starts + classes, valid, 0.0).to(tl.float32)
    if transform.bias is not None:
        z += tl.load(transform.bias + classes, valid, 0.0).to(tl.float32)
    return _scale_and_cap(z, transform)


@triton.jit
def _load_logits(
    starts: tl.tensor,
    transform: Transform,
    counted: tl.tensor,
    columns: tl.tensor,
    END: tl.constexpr,
) -> tl.tensor:
    """A block of logits, in fp32. If `END` is given, those from there on are -inf."""
    if END is None:
        z = tl.load(starts + columns, counted, 0.0).to(tl.float32)
        if transform.bias is not None:
            z += tl.load(transform.bias + columns).to(tl.float32)
        z = _scale_and_cap(z, transform)
    else:
        z = tl.load(starts + columns, counted & (columns < END), 0.0).to(tl.float32)
        if transform.bias is not None:
            z += load_vector(transform.bias, columns, END)
        z = tl.where(columns < END, _scale_and_cap(z, transform), float("-inf"))
    return z


@triton.jit
def _scale_and_cap(z: tl.tensor, transform: Transform) -> tl.tensor:
    """Rounded, so that a row's largest logit less its maximum is exactly 0."""
    if transform.scale is not None:
        z = rounded_product(z, transform.scale)
    if transform.softcap is not None:
        z = rounded_product(tanh(z * (1.0 / transform.softcap)), transform.softcap)
    return z


@triton.jit
def _gradient(
    z: tl.tensor, transform: Transform, row_max: tl.tensor, per_exp: tl.tensor, share: tl.tensor
) -> tl.tensor:
    """The probability less the target's `share`, both scaled, taken back through the cap."""
    gradient = _exp(z - row_max) * per_exp - share
    if transform.softcap is not None:
        fraction = z * (1.0 / transform.softcap)
        gradient *= 1.0 - fraction * fraction
    return gradient


@triton.jit
def _weighted(
    x: tl.tensor, weights: tl.tensor | None, columns: tl.tensor, CLASSES: tl.constexpr
) -> tl.tensor:
    if weights is not None:
        x = x * load_vector(weights, columns, CLASSES)
    return x


@triton.jit
def _by_lane(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], LANES, tile.shape[1] // LANES))


@triton.jit
def _softmax_step(
    lane_max: tl.tensor, lane_sum: tl.tensor, z: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add a block to each lane's maximum and its sum of `exp(z - maximum)`."""
    z = _by_lane(z, lane_max.shape[1])
    new_max = tl.maximum(lane_max, tl.max(z, 2))
    return new_max, lane_sum * _exp(lane_max - new_max) + tl.sum(_exp(z - new_max[:, :, None]), 2)


@triton.jit
def _sum_smoothed(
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
