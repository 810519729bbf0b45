"""The backward kernel of all three norms.

With `g = dy * weight`, `xhat` the normalized row and `n` the variance's degrees of freedom:

    dh = scale * (g - mean(g)) - xhat * sum(g * xhat) / (n * root)

RMSNorm has no `mean(g)`. The kernel is persistent: each program walks many rows and keeps its share
of the parameter gradients in registers, so there are no atomics and results repeat bit for bit.

A program's registers hold 8192 columns. Two programs share a row of up to twice that: each sums the
whole row, and finds its partner's half in L2. Still wider rows are summed by a kernel of their own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout, column_keys
from fusedformer.kernels.common.rowwise import (
    PERSISTENT_REGISTERS,
    Matrix,
    RowShape,
    dense,
    dropout_factor,
    finish_sums,
    load_tile,
    matrix,
    over_rows,
    partial_sums,
    persistent_tiles,
    rounded_product,
    row_programs,
    row_tunable,
    store_partial_sum,
    sum_both,
    tile_rows,
)
from fusedformer.kernels.norm.formula import (
    inverse_root,
    inverse_spread,
    load_statistics,
    load_weight,
    per_freedom,
)
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

_WIDEST_IN_REGISTERS = 8192


class Gradients(NamedTuple):
    """The dense tensors to fill; `None` for one that is not wanted."""

    h: tl.tensor | None
    x: tl.tensor | None  # The gradient of `h` after dropout.
    weight: tl.tensor | None
    bias: tl.tensor | None
    x_bias: tl.tensor | None


class Saved(NamedTuple):
    """How the forward pass normalized."""

    statistics: tl.tensor
    weight: tl.tensor | None
    eps: float


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    columns = min(shape.width, _WIDEST_IN_REGISTERS)
    if shape.width > 2 * _WIDEST_IN_REGISTERS:
        columns = 4096
    return persistent_tiles(architecture, shape, columns)


TILES = row_tunable("norm_backward", _default_tiles)


def launch_backward(
    grad_out: Tensor,
    grad_h: Tensor | None,
    h: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dropout: Dropout | None,
    results: Gradients,
    eps: float,
    kind: str,
    weight_offset: float,
) -> None:
    """Fill `results`, given the gradients that arrived at `norm(h)` and, if any, at `h`."""
    device, width, count = h.device, h.shape[-1], statistics.shape[0]
    loaded = h.element_size() + grad_out.element_size()
    if grad_h is not None or dropout is not None:  # Its keys take the registers of a third input.
        loaded += h.element_size()
    block = power_of_two(width)
    if block == 2 * _WIDEST_IN_REGISTERS:
        loaded += h.element_size() + grad_out.element_size()
    tiles = TILES.tiles(architecture(device), RowShape(block, loaded))
    columns = min(tiles.columns, block)
    blocks = ceil_div(width, columns)
    operands = (matrix(grad_out), matrix(h), Saved(statistics, dense(weight), eps))
    constants = (kind, weight_offset, width)

    row_sums = None
    if blocks > 2:
        row_sums = h.new_empty((count, 2), dtype=torch.float32)
        arguments = (*operands, row_sums, count, *constants, tiles.rows * columns)
        launch(norm_row_sums, (count,), device, *arguments, warps=tiles.warps)

    programs = row_programs(device, count, tiles, blocks)
    totals = results[2:]
    partials = [partial_sums(total, programs) for total in totals]
    launch(
        norm_backward,
        (programs * blocks,),
        device,
        *operands,
        None if grad_h is None else matrix(grad_h),
        row_sums,
        dropout,
        Gradients(results.h, results.x, *partials),
        count,
        *constants,
        tiles.rows,
        columns,
        # Triton deals a tile out eight elements a thread, and starts again until it is covered.
        min(max(tiles.rows * columns // (256 * tiles.warps), 1), tiles.rows),
        tiles.stages,
        warps=tiles.warps,
        maxnreg=PERSISTENT_REGISTERS,
    )
    finish_sums(partials, totals, programs)


@triton.jit(do_not_specialize=["count"])
def norm_backward(
    grad_out: Matrix,
    h: Matrix,
    saved: Saved,
    grad_h: Matrix | None,
    row_sums: tl.tensor | None,
    dropout: Dropout | None,
    results: Gradients,
    count: int,
    KIND: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS_PER_THREAD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walk every `programs`-th tile of rows, in one block of columns."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program, programs = tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS
    block = tl.program_id(0) % BLOCKS
    columns = _block_columns(block, BLOCKS, COLUMNS)
    # Triton would prefetch these again for every tile if they were loaded in the loop.
    gain = load_weight(saved.weight, over_rows(columns, ROWS), OFFSET, WIDTH)
    if BLOCKS == 2:
        partner = _block_columns(1 - block, BLOCKS, COLUMNS)
        partner_gain = load_weight(saved.weight, over_rows(partner, ROWS), OFFSET, WIDTH)
    if dropout is not None:
        keys = column_keys(dropout, over_rows(columns, ROWS))
    weight_sum = tl.zeros((ROWS // ROWS_PER_THREAD, COLUMNS), tl.float32)
    bias_sum, x_bias_sum = weight_sum, weight_sum

    for step in tl.range(program, tl.cdiv(count, ROWS), programs, num_stages=STAGES):
        rows = tile_rows(step, ROWS)
        inside = (rows < count) & (columns < WIDTH)
        mean, variance = load_statistics(saved.statistics, rows, count, KIND)
        scale = inverse_spread(variance, saved.eps, KIND)
        xhat, dy = _load_operands(grad_out, h, mean, scale, rows, columns, inside)
        weight_sum += _sum_in_thread(dy * xhat, ROWS_PER_THREAD)
        bias_sum += _sum_in_thread(dy, ROWS_PER_THREAD)
        g = rounded_product(dy, gain)

        if BLOCKS == 1:
            along, total = _sum_rows(g * xhat, g, KIND)
        elif BLOCKS == 2:
            beside = (rows < count) & (partner < WIDTH)
            far_xhat, far_dy = _load_operands(grad_out, h, mean, scale, rows, partner, beside)
            far_g = far_dy * partner_gain
            along, total = _sum_rows(g * xhat + far_g * far_xhat, g + far_g, KIND)
        else:
            along = tl.load(row_sums + 2 * rows, rows < count, 0.0)
            total = tl.load(row_sums + 2 * rows + 1, rows < count, 0.0)
        slope = along * per_freedom(KIND, WIDTH) * inverse_root(variance, scale, KIND)
        dh = (g - total * (1.0 / WIDTH)) * scale - xhat * slope
        if grad_h is not None:
            dh += load_tile(grad_h, rows, columns, inside)
        if results.h is not None:
            tl.store(results.h + rows * WIDTH + columns, dh, inside)
        if dropout is not None:
            dh *= dropout_factor(dropout, rows, count, keys)
        if results.x is not None:
            tl.store(results.x + rows * WIDTH + columns, dh, inside)
        x_bias_sum += _sum_in_thread(dh, ROWS_PER_THREAD)

    if results.weight is not None:
        store_partial_sum(results.weight, weight_sum, program, columns, WIDTH)
    if results.bias is not None:
        store_partial_sum(results.bias, bias_sum, program, columns, WIDTH)
    if results.x_bias is not None:
        store_partial_sum(results.x_bias, x_bias_sum, program, columns, WIDTH)


@triton.jit(do_not_specialize=["count"])
def norm_row_sums(
    grad_out: Matrix,
    h: Matrix,
    saved: Saved,
    row_sums: tl.tensor,
    count: int,
    KIND: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store `sum(g * xhat)` and `sum(g)` of one row that is too wide for registers."""
    row = tile_rows(tl.program_id(0), 1)
    mean, variance = load_statistics(saved.statistics, row, count, KIND)
    scale = inverse_spread(variance, saved.eps, KIND)
    products = tl.zeros((1, COLUMNS), tl.float32)
    gradients = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        xhat, dy = _load_operands(grad_out, h, mean, scale, row, columns, columns < WIDTH)
        g = dy * load_weight(saved.weight, columns, OFFSET, WIDTH)
        products += g * xhat
        gradients += g
    along, total = _sum_rows(products, gradients, KIND)
    tl.store(row_sums + 2 * row, along)
    tl.store(row_sums + 2 * row + 1, total)


@triton.jit
def _sum_in_thread(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Add up the rows that one thread holds, so that a running sum takes fewer registers."""
    if PARTS > 1:
        tile = tl.sum(tl.reshape(tile, (PARTS, tile.shape[0] // PARTS, tile.shape[1])), 0)
    return tile


@triton.jit
def _block_columns(block: tl.tensor, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The columns of `block`. Blocks take turns in short runs, which shares any row evenly."""
    RUN: tl.constexpr = COLUMNS if COLUMNS < 512 or BLOCKS == 1 else 512
    index = tl.arange(0, COLUMNS)[None, :]
    return (index // RUN * BLOCKS + block) * RUN + index % RUN


@triton.jit
def _load_operands(
    grad_out: Matrix,
    h: Matrix,
    mean: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalized input and the gradient of the output."""
    xhat = (load_tile(h, rows, columns, inside) - mean) * scale
    return xhat, load_tile(grad_out, rows, columns, inside)


@triton.jit
def _sum_rows(products: tl.tensor, g: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row sums of `products` and of `g`. A norm that does not centre has 0 for the second."""
    if KIND == "rms":
        along = tl.sum(products, 1)[:, None]
        total = tl.zeros_like(along)
    else:
        along, total = sum_both(products, g)
    return along, total
