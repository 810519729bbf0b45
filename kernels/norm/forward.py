"""The forward kernel of all three norms, with or without dropout and a residual before them."""

from typing import NamedTuple, cast

from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout, column_keys
from fusedformer.kernels.common.rowwise import (
    Matrix,
    RowShape,
    dense,
    dropout_factor,
    load_tile,
    load_vector,
    matrix,
    over_rows,
    rounded_product,
    row_tunable,
    sum_both,
    tile_rows,
)
from fusedformer.kernels.norm.formula import (
    inverse_spread,
    load_weight,
    per_freedom,
    store_statistics,
)
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

_WIDEST_IN_REGISTERS = 16384


class Branch(NamedTuple):
    """What joins the residual before the norm: `h = residual + dropout(x + bias)`."""

    x: Matrix
    bias: tl.tensor | None
    dropout: Dropout | None
    h: tl.tensor
    # Triton 3.6 cannot compare this tuple with `None`, and forgets the constants in the tuples
    # above unless a constant follows them.
    PRESENT: tl.constexpr = tl.constexpr(True)


NO_BRANCH = Branch(cast(Matrix, None), None, None, None, tl.constexpr(False))


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    if shape.width > _WIDEST_IN_REGISTERS:
        return Tiles(1, 8192, 16, 1)
    per_warp = 1024 if shape.loaded <= 2 else 512
    # Triton spreads warps along a row first, and a sum across warps costs barriers. So a program
    # has several warps only if its rows are too short to split, or too long for one.
    if shape.width <= 128:
        return Tiles(min(2048 // shape.width, 256), shape.width, 4, 1)
    warps = min(max(shape.width // per_warp, 1), 16)
    return Tiles(max(per_warp // shape.width, 1), shape.width, warps, 1)


TILES = row_tunable("norm_forward", _default_tiles)


def launch_forward(
    source: Tensor,
    branch: Branch,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    eps: float,
    kind: str,
    weight_offset: float,
) -> None:
    """Normalize `source`, `[..., width]`, plus any `branch` into the dense `out`."""
    device, width, count = source.device, source.shape[-1], statistics.shape[0]
    loaded = source.element_size() + (0 if branch is NO_BRANCH else branch.x.ptr.element_size())
    block = power_of_two(width)
    tiles = TILES.tiles(architecture(device), RowShape(block, loaded))
    launch(
        norm_forward,
        (ceil_div(count, tiles.rows),),
        device,
        matrix(source),
        branch,
        dense(weight),
        dense(bias),
        out,
        statistics,
        count,
        eps,
        kind,
        weight_offset,
        width,
        tiles.rows,
        min(tiles.columns, block),
        warps=tiles.warps,
        # Two programs on a multiprocessor: one loads while the other computes. More data spills.
        maxnreg=64 if (tiles.warps, tiles.rows, loaded) == (16, 1, 2) else None,
    )


@triton.jit(do_not_specialize=["count"])
def norm_forward(
    source: Matrix,
    branch: Branch,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    statistics: tl.tensor,
    count: int,
    eps: float,
    KIND: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalize `ROWS` rows: in registers if they fit, or else reading them again from cache."""
    rows = tile_rows(tl.program_id(0), ROWS)
    columns = over_rows(tl.arange(0, COLUMNS)[None, :], ROWS)
    if COLUMNS >= WIDTH:
        h = _load_input(source, branch, rows, count, columns, WIDTH)
        _store_input(branch, h, rows, count, columns, WIDTH)
        guess = _first_mean(h, KIND, WIDTH)
        shifted = tl.where(columns < WIDTH, h - guess, 0.0)
        squares = shifted * shifted
    else:
        shifted = tl.zeros((ROWS, COLUMNS), tl.float32)
        if KIND != "rms":
            for start in range(0, WIDTH, COLUMNS):
                shifted += _load_input(source, branch, rows, count, start + columns, WIDTH)
        guess = _first_mean(shifted, KIND, WIDTH)
        shifted = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            part = _load_input(source, branch, rows, count, start + columns, WIDTH)
            part = tl.where(start + columns < WIDTH, part - guess, 0.0)
            shifted += part
            squares += part * part

    mean, variance = _moments(guess, shifted, squares, KIND, WIDTH)
    scale = inverse_spread(variance, eps, KIND)
    if COLUMNS >= WIDTH:
        _store_output(out, (h - mean) * scale, weight, bias, rows, count, columns, OFFSET, WIDTH)
    else:
        for start in range(0, WIDTH, COLUMNS):
            block = start + columns
            part = _load_input(source, branch, rows, count, block, WIDTH)
            _store_input(branch, part, rows, count, block, WIDTH)
            normalized = (part - mean) * scale
            _store_output(out, normalized, weight, bias, rows, count, block, OFFSET, WIDTH)
    store_statistics(statistics, mean, variance, rows, count, KIND)


@triton.jit
def _load_input(
    source: Matrix,
    branch: Branch,
    rows: tl.tensor,
    count: int,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The values to normalize, in fp32. They are zero past the end of a row."""
    inside = (rows < count) & (columns < WIDTH)
    h = load_tile(source, rows, columns, inside)
    if branch.PRESENT:
        x = load_tile(branch.x, rows, columns, inside)
        if branch.bias is not None:
            x += load_vector(branch.bias, columns, WIDTH)
        if branch.dropout is not None:
            x *= dropout_factor(branch.dropout, rows, count, column_keys(branch.dropout, columns))
        # Normalize the sum as it is stored: that is what the backward pass will read.
        h = (h + x).to(branch.h.dtype.element_ty).to(tl.float32)
    return h


@triton.jit
def _store_input(
    branch: Branch,
    h: tl.tensor,
    rows: tl.tensor,
    count: int,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if branch.PRESENT:
        tl.store(branch.h + rows * WIDTH + columns, h, (rows < count) & (columns < WIDTH))


@triton.jit
def _first_mean(values: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if KIND == "rms":
        mean = tl.zeros((values.shape[0], 1), tl.float32)
    else:
        mean = rounded_product(tl.sum(values, 1)[:, None], 1.0 / WIDTH)
    return mean


@triton.jit
def _moments(
    guess: tl.tensor,
    shifted: tl.tensor,
    squares: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mean of each row and its variance, from its differences from `guess`.

    The second pass also removes the rounding error of `guess`. A constant row then has exactly its
    value as mean and no variance; otherwise dividing by a tiny `eps` would magnify that error.
    """
    if KIND == "rms":
        mean = guess
        spread = tl.sum(squares, 1)[:, None]
    else:
        error, spread = sum_both(shifted, squares)
        mean = guess + error * (1.0 / WIDTH)
        moved = mean - guess
        spread -= moved * (2.0 * error - moved * WIDTH)
        spread = tl.where(spread < 0.0, 0.0, spread)
    return mean, spread * per_freedom(KIND, WIDTH)


@triton.jit
def _store_output(
    out: tl.tensor,
    normalized: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    rows: tl.tensor,
    count: int,
    columns: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    normalized *= load_weight(weight, columns, OFFSET, WIDTH)
    if bias is not None:
        normalized += load_vector(bias, columns, WIDTH)
    tl.store(out + rows * WIDTH + columns, normalized, (rows < count) & (columns < WIDTH))
