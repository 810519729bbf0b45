"""What the kernels that work row by row share: addressing, tile rules and sums over rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout, kept, row_keys
from fusedformer.kernels.runtime.backend import SHARED_MEMORY, multiprocessors
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.tiles import Tiles, Tunable

# A persistent kernel keeps this many warps on each multiprocessor, which caps its registers.
_RESIDENT_WARPS = 16
PERSISTENT_REGISTERS = 65536 // (32 * _RESIDENT_WARPS)
# Up to this many tiles, one program is done sooner than a second launch could add up partial sums.
_TILES_FOR_ONE_PROGRAM = 8


class Matrix(NamedTuple):
    """A `[rows, width]` tensor: its pointer, then its strides."""

    ptr: tl.tensor
    row: int
    column: int


class RowShape(NamedTuple):
    """What the best tiles of a row kernel depend on."""

    width: int  # Rounded up to a power of two.
    loaded: int  # Bytes read per element, over all the inputs.


def matrix(tensor: Tensor) -> Matrix:
    """Describe `[..., width]` as rows. This copies only if one stride cannot reach them all."""
    width = tensor.shape[-1]
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, width)
        if not tensor.is_contiguous():
            return Matrix(tensor, *tensor.stride())
    return Matrix(tensor, fixed_stride(width), 1)


def fixed_stride(stride: int) -> int:
    """Pass a stride that the model fixes, so that even one such as 8 or 1000 gets vector loads.

    Of a run-time value Triton only notices whether it is a multiple of 16.
    """
    known: int = tl.constexpr(stride) if stride % 16 else stride
    return known


def dense(vector: Tensor | None) -> Tensor | None:
    """An optional `[width]` operand with a stride of 1."""
    return None if vector is None else vector.contiguous()


def empty_dense(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised, contiguous tensor of the shape of `like`."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


@triton.constexpr_function
def block_for(count: int) -> int:
    """The power of two that holds `count` columns."""
    return 1 << (count - 1).bit_length()


@triton.jit
def tile_rows(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The `[ROWS, 1]` row numbers of tile `index`, in 64 bits."""
    return tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def over_rows(columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """`[1, n]` column numbers, repeated for each row of a tile.

    Weights and keys loaded at these arrive in the tile's own layout. Loaded as one row they get
    another, and Triton then moves every tile through shared memory to meet them.
    """
    return tl.broadcast_to(columns, (ROWS, columns.shape[1]))


@triton.jit
def load_tile(m: Matrix, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`m[rows, columns]` in fp32, and zero where not `inside`."""
    pointers = m.ptr + rows * m.row + columns.to(tl.int64) * m.column
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A dense `[WIDTH]` operand in fp32, in the shape of `columns`."""
    return tl.load(ptr + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b` as one value for all its uses.

    The compiler fuses a plain product, unrounded, into each sum that takes it. A difference that
    should cancel exactly is then left with the product's rounding error.
    """
    return tl.fma(a, b, 0.0)


@triton.jit
def sum_both(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `[rows, 1]` sums of two tiles, for the barriers of one reduction."""
    first, second = tl.split(tl.sum(tl.join(a, b), 1))
    return first[:, None], second[:, None]


@triton.jit
def dropout_factor(dropout: Dropout, rows: tl.tensor, count: int, keys: tl.tensor) -> tl.tensor:
    """What dropout multiplies each element of a tile by, given the `keys` of its columns."""
    return tl.where(
        kept(dropout, row_keys(dropout, rows, rows < count), keys), dropout.rescale, 0.0
    )


def persistent_tiles(architecture: int, shape: RowShape, columns: int) -> Tiles:
    """Tiles for a loop over rows, prefetched as far as shared memory allows."""
    # With more than two 16-bit inputs, 16 elements a thread no longer fit in its registers.
    per_warp = 512 if shape.loaded <= 4 else 256
    rows = min(max(8 * per_warp // columns, 1), 256)
    warps = min(max(rows * columns // per_warp, 1), _RESIDENT_WARPS)
    return _prefetched(architecture, shape, Tiles(rows, columns, warps, 3))


def _prefetched(architecture: int, shape: RowShape, tiles: Tiles) -> Tiles:
    """Cut the stages to what fits. A loop of `n` stages holds `n - 1` tiles of each input."""
    programs = max(_RESIDENT_WARPS // tiles.warps, 1)
    available = SHARED_MEMORY.get(architecture, min(SHARED_MEMORY.values())) // programs
    # Reductions and changes of layout need up to one fp32 tile besides.
    buffers = (available // (tiles.rows * tiles.columns) - 5) // shape.loaded
    return tiles._replace(stages=max(min(tiles.stages, buffers + 1), 1))


def row_tunable(kernel: str, rule: Callable[[int, RowShape], Tiles]) -> Tunable[RowShape]:
    """Tiles for `kernel`: from `rule`, unless the tuner found better ones near them."""
    return Tunable(kernel, rule, lambda arch, shape: _nearby_tiles(arch, shape, rule(arch, shape)))


def _nearby_tiles(architecture: int, shape: RowShape, default: Tiles) -> list[Tiles]:
    found = [
        _prefetched(architecture, shape, Tiles(rows, default.columns, warps, stages))
        for rows in {max(default.rows // 2, 1), default.rows, 2 * default.rows, 4 * default.rows}
        for warps in (1, 2, 4, 8, 16)
        for stages in ((1,) if default.stages == 1 else (2, 3, 4))
        if 8 <= rows * default.columns // (32 * warps) <= (64 if stages == 1 else 16)
    ]
    return sorted({default, *found})


def row_programs(device: torch.device, count: int, tiles: Tiles, column_blocks: int) -> int:
    """How many programs share the `count` rows of each block of columns."""
    steps = ceil_div(count, tiles.rows)
    # The interpreter splits the work as soon as it can, so that small checks cover the split.
    if steps <= (_TILES_FOR_ONE_PROGRAM if device.type != "cpu" else 1):
        return 1
    resident = multiprocessors(device) * max(_RESIDENT_WARPS // tiles.warps, 1)
    return min(steps, max(resident // column_blocks, 1))


def partial_sums(total: Tensor | None, programs: int) -> Tensor | None:
    """Where `programs` programs each store their share of the `[width]` tensor `total`."""
    if total is None or programs == 1:
        return total
    return total.new_empty((programs, total.shape[0]), dtype=torch.float32)


@triton.jit
def store_partial_sum(
    ptr: tl.tensor, tile: tl.tensor, program: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Sum `tile` over its rows into this program's row of `partial_sums`."""
    share = ptr + tl.cast(program, tl.int64) * WIDTH + columns
    tl.store(share, tl.sum(tile, 0)[None, :], columns < WIDTH)


def finish_sums(
    partials: Sequence[Tensor | None], totals: Sequence[Tensor | None], programs: int
) -> None:
    """Add up `partial_sums` in a fixed order, so that runs repeat bit for bit. One launch."""
    sources = tuple(partial for partial in partials if partial is not None)
    if programs == 1 or not sources:
        return
    width = sources[0].shape[1]
    # Narrow blocks spread a short sum over many multiprocessors.
    columns = 16 if width <= 2048 else 64
    launch(
        sum_partials,
        (ceil_div(width, columns), len(sources)),
        sources[0].device,
        sources,
        tuple(total for total in totals if total is not None),
        programs,
        WIDTH=width,
        ROWS=8192 // columns,
        COLUMNS=columns,
        warps=8,
    )


@triton.jit(do_not_specialize=["count"])
def sum_partials(
    partials: tl.tuple,
    totals: tl.tuple,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum each `[count, WIDTH]` of `partials` over its rows."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for which in tl.static_range(len(partials)):
        if tl.program_id(1) == which:
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in range(tl.cdiv(count, ROWS)):
                rows = tile_rows(step, ROWS)
                inside = (rows < count) & (columns < WIDTH)
                total += tl.load(partials[which] + rows * WIDTH + columns, inside, 0.0)
            store_partial_sum(totals[which], total, 0, columns, WIDTH)
