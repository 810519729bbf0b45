"""The RoPE kernel and its launchers. The backward pass is the same kernel with `inverse` set."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import RowShape, block_for, row_tunable
from fusedformer.kernels.common.strided import Strided, address, strided
from fusedformer.kernels.rope.rotation import (
    Angles,
    in_table,
    rotate_pairs,
    rotate_tile,
)
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

MAX_HEAD_DIM = 8192
# Heads in one tile read the same angles, which are up to twice the size of the data they turn.
_HEADS_PER_TILE = 4


class Operand(NamedTuple):
    """One `[B, H, L, D]` tensor to rotate. A tile holds `GROUP` heads at a run of positions."""

    source: Strided
    target: Strided
    length: int
    groups: int
    GROUP: tl.constexpr  # Last, or Triton 3.6 forgets which strides above are 1.


class Positions(NamedTuple):
    """A `[B, L]` index tensor: its pointer, then its strides."""

    ptr: tl.tensor
    batch: int
    seq: int


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    # 32 bytes a thread: one 128-bit load from each half.
    rows = max(4096 // (shape.width * shape.loaded), 1)
    return Tiles(rows, shape.width, min(max(rows * shape.width // 2048, 4), 16), 1)


TILES = row_tunable("rope", _default_tiles)


def rotate_all(
    tensors: Sequence[Tensor], angles: Angles, positions: Tensor | None, inverse: bool
) -> list[Tensor]:
    """Rotate one or two `[B, H, L, D]` tensors of one `D` in one launch, keeping their layouts.

    `positions` is `[L]` or `[B or 1, L]`, by default 0 to `L - 1`.
    """
    first = tensors[0]
    device, dim = first.device, first.shape[3]
    shape = RowShape(power_of_two(dim), first.element_size())
    tiles = TILES.tiles(architecture(device), shape)
    results = [torch.empty_like(x) for x in tensors]
    operands, programs = [], []
    for x, result in zip(tensors, results, strict=True):
        batch, heads, length, _ = x.shape
        group = min(heads & -heads, _HEADS_PER_TILE, tiles.rows) or 1
        operands.append(
            Operand(strided(x), strided(result), length, heads // group, tl.constexpr(group))
        )
        programs.append(batch * (heads // group) * ceil_div(length, tiles.rows // group))
    index = None
    if positions is not None:
        per_sample = positions.ndim == 2 and positions.shape[0] > 1
        index = Positions(positions, positions.stride(0) if per_sample else 0, positions.stride(-1))
    launch(
        rope,
        (sum(programs),),
        device,
        operands[0],
        operands[1] if len(operands) > 1 else None,
        programs[0],
        angles,
        index,
        DIM=dim,
        ROWS=tiles.rows,
        INVERSE=inverse,
        warps=tiles.warps,
    )
    return results


@triton.jit(do_not_specialize=["q_programs"])
def rope(
    q: Operand,
    k: Operand | None,
    q_programs: int,
    angles: Angles,
    index: Positions | None,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """The first `q_programs` programs rotate a tile of `q` each, and the others one of `k`."""
    program = tl.program_id(0)
    if k is None or program < q_programs:
        _rotate_one_tile(q, program, angles, index, DIM, ROWS, INVERSE)
    else:
        _rotate_one_tile(k, program - q_programs, angles, index, DIM, ROWS, INVERSE)


@triton.jit
def _rotate_one_tile(
    operand: Operand,
    program: tl.tensor,
    angles: Angles,
    index: Positions | None,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = angles.PAIRS
    RUN: tl.constexpr = ROWS // operand.GROUP
    runs = (operand.length + RUN - 1) // RUN
    run = program // operand.groups
    batch = run // runs
    seq = run % runs * RUN + tl.arange(0, ROWS) // operand.GROUP
    heads = (program % operand.groups * operand.GROUP + tl.arange(0, ROWS) % operand.GROUP)[:, None]
    valid = seq < operand.length
    if index is None:
        positions = seq
    else:
        where = batch.to(tl.int64) * index.batch + seq.to(tl.int64) * index.seq
        positions = tl.load(index.ptr + where, valid, 0)
    source = address(operand.source, batch, heads, seq[:, None], 0)
    target = address(operand.target, batch, heads, seq[:, None], 0)

    if angles.INTERLEAVED:
        features = tl.arange(0, block_for(DIM)).to(tl.int64)[None, :]
        inside = valid[:, None] & (features < DIM)
        tile = tl.load(source + features * operand.source.dim, inside, 0.0)
        rotated = rotate_tile(tile, angles, batch, positions, valid, INVERSE)
        tl.store(target + features * operand.target.dim, rotated, inside)
    else:
        # Loading the halves apart puts both members of a pair in one thread, at any width.
        low = tl.arange(0, block_for(PAIRS)).to(tl.int64)[None, :]
        high = low + PAIRS
        inside = valid[:, None] & (low < PAIRS)
        first = tl.load(source + low * operand.source.dim, inside, 0.0)
        second = tl.load(source + high * operand.source.dim, inside, 0.0)
        if DIM > 2 * PAIRS:
            rest = 2 * PAIRS + tl.arange(0, block_for(DIM - 2 * PAIRS)).to(tl.int64)[None, :]
            passing = valid[:, None] & (rest < DIM)
            unturned = tl.load(source + rest * operand.source.dim, passing, 0.0)
            known = in_table(angles, positions)[:, None]
            unturned = tl.where(known, unturned.to(tl.float32), float("nan"))
            tl.store(target + rest * operand.target.dim, unturned, passing)
        first, second = rotate_pairs(first, second, angles, batch, positions, valid, INVERSE)
        tl.store(target + low * operand.target.dim, first, inside)
        tl.store(target + high * operand.target.dim, second, inside)
