"""The rotation itself, for the RoPE kernel and for attention's prologue and epilogues."""

from typing import NamedTuple

from fusedformer.kernels.common.rowwise import fixed_stride
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.language import tl, triton


class Angles(NamedTuple):
    """`RopeTables` as a kernel argument. The two tables share their strides."""

    cos: tl.tensor
    sin: tl.tensor
    batch: int
    row: int
    length: int
    PAIRS: tl.constexpr
    INTERLEAVED: tl.constexpr
    PER_FEATURE: tl.constexpr  # Whether the tables have a column for each feature, not each pair.


def describe_angles(tables: RopeTables, per_feature: bool = False) -> Angles:
    """The kernel argument for `tables`. It copies them only if their rows are not dense."""
    cos, sin, interleaved = tables
    if cos.stride() != sin.stride() or cos.stride(-1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    batch = cos.stride(0) if cos.ndim == 3 and cos.shape[0] > 1 else 0
    length, columns = cos.shape[-2:]
    constants = (columns // 2 if per_feature else columns, bool(interleaved), bool(per_feature))
    row = fixed_stride(cos.stride(-2))
    return Angles(cos, sin, batch, row, length, *map(tl.constexpr, constants))


def rotates_in_tile(pairs: int, block_d: int, interleaved: bool) -> bool:
    """Whether `rotate_tile` can find each feature's partner in a tile `block_d` wide."""
    return interleaved or 2 * pairs == block_d


@triton.jit
def in_table(angles: Angles, positions: tl.tensor) -> tl.tensor:
    """Which `positions` the tables cover."""
    return (positions >= 0) & (positions < angles.length)


@triton.jit
def _load_angles(
    table: tl.tensor, angles: Angles, starts: tl.tensor, pairs: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The entries of `table` for the first and for the second member of each pair, in fp32."""
    if angles.PER_FEATURE and angles.INTERLEAVED:
        first = tl.load(table + starts + 2 * pairs, wanted, 0.0)
        second = tl.load(table + starts + 2 * pairs + 1, wanted, 0.0)
    else:
        first = tl.load(table + (starts + pairs), wanted, 0.0)
        second = first
        if angles.PER_FEATURE:
            second = tl.load(table + (starts + pairs) + angles.PAIRS, wanted, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def rotate_pairs(
    first: tl.tensor,
    second: tl.tensor,
    angles: Angles,
    batch: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    INVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rotate the two `[rows, pairs]` members of each pair, in fp32. See `rotate_tile`."""
    pairs = tl.arange(0, first.shape[1])
    if angles.INTERLEAVED:
        # Read as many angles at a time as a thread holds pairs, or they meet in shared memory.
        HELD: tl.constexpr = 64 // first.dtype.primitive_bitwidth
        pairs = tl.max_contiguous(pairs, HELD if first.shape[1] > HELD else first.shape[1])
    pairs = pairs[None, :]
    first, second = first.to(tl.float32), second.to(tl.float32)
    known = in_table(angles, positions)
    starts = tl.cast(batch, tl.int64) * angles.batch + positions.to(tl.int64) * angles.row
    wanted = (valid & known)[:, None] & (pairs < angles.PAIRS)
    first_cos, second_cos = _load_angles(angles.cos, angles, starts[:, None], pairs, wanted)
    first_sin, second_sin = _load_angles(angles.sin, angles, starts[:, None], pairs, wanted)
    if INVERSE:
        first_sin, second_sin = -second_sin, -first_sin
    new_first = first * first_cos - second * first_sin
    new_second = second * second_cos + first * second_sin
    if first.shape[1] > angles.PAIRS:
        turned = pairs < angles.PAIRS
        new_first = tl.where(turned, new_first, first)
        new_second = tl.where(turned, new_second, second)
    lost = (valid & ~known)[:, None]
    return tl.where(lost, float("nan"), new_first), tl.where(lost, float("nan"), new_second)


@triton.jit
def rotate_tile(
    tile: tl.tensor,
    angles: Angles,
    batch: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    INVERSE: tl.constexpr,
) -> tl.tensor:
    """Rotate a `[rows, BLOCK_D]` tile in registers, and return it in fp32.

    `batch` is a scalar; `positions` and `valid` are `[rows]`. A valid row whose position is outside
    the table becomes NaN. Other rows read no angles, and stay zero if they are zero. `INVERSE`
    turns the other way, which is the gradient. The host must have checked `rotates_in_tile`.
    """
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    if angles.INTERLEAVED:
        paired = tl.reshape(tile, (ROWS, HALF, 2))
    else:
        tl.static_assert(angles.PAIRS == HALF, "the halves must fill the tile")
        paired = tl.permute(tl.reshape(tile, (ROWS, 2, HALF)), (0, 2, 1))
    first, second = tl.split(paired)
    first, second = rotate_pairs(first, second, angles, batch, positions, valid, INVERSE)
    rotated = tl.join(first, second)
    if not angles.INTERLEAVED:
        rotated = tl.permute(rotated, (0, 2, 1))
    return tl.reshape(rotated, (ROWS, 2 * HALF))
