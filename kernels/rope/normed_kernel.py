"""An RMSNorm over each head of q and k, and then RoPE, in one kernel each way.

The backward pass keeps only the inputs, and works their variance out again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import (
    RowShape,
    block_for,
    finish_sums,
    over_rows,
    partial_sums,
    row_programs,
    row_tunable,
)
from fusedformer.kernels.common.strided import Strided, address, strided
from fusedformer.kernels.rope.rotation import Angles, rotate_pairs
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles


class Operand(NamedTuple):
    """One `[B, H, L, D]` tensor. Its rows are numbered by sample, then position, then head."""

    x: Strided
    target: Strided  # The output, or in the backward pass the gradient of `x`.
    weight: tl.tensor
    length: int
    rows: int
    HEADS: tl.constexpr  # Last, or Triton 3.6 forgets which strides above are 1.


class Rows(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    seq: tl.tensor
    valid: tl.tensor


def _default_tiles(architecture: int, shape: RowShape) -> Tiles:
    # 32 bytes of input a thread, as in the plain RoPE kernel.
    rows = max(4096 // (shape.width * min(shape.loaded, 4)), 1)
    return Tiles(rows, shape.width, min(max(rows * shape.width // 2048, 4), 16), 1)


FORWARD_TILES = row_tunable("norm_rope_forward", _default_tiles)
BACKWARD_TILES = row_tunable("norm_rope_backward", _default_tiles)


def _operands(*columns: Sequence[Tensor]) -> list[Operand]:
    operands = []
    for x, target, weight in zip(*columns, strict=True):
        batch, heads, length, _ = x.shape
        sizes = (length, batch * heads * length, tl.constexpr(heads))
        operands.append(Operand(strided(x), strided(target), weight.contiguous(), *sizes))
    return operands


def launch_forward(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], angles: Angles, eps: float, offset: float
) -> list[Tensor]:
    """The normalized and rotated q and k, in their layouts."""
    device, dim = inputs[0].device, inputs[0].shape[3]
    shape = RowShape(power_of_two(dim), inputs[0].element_size())
    tiles = FORWARD_TILES.tiles(architecture(device), shape)
    outputs = [torch.empty_like(x) for x in inputs]
    q, k = _operands(inputs, outputs, weights)
    launch(
        norm_rope_forward,
        (ceil_div(q.rows, tiles.rows) + ceil_div(k.rows, tiles.rows),),
        device,
        *(q, k, angles, eps),
        OFFSET=offset,
        ROWS=tiles.rows,
        warps=tiles.warps,
    )
    return outputs


def launch_backward(
    incoming: Sequence[Tensor],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    angles: Angles,
    eps: float,
    offset: float,
) -> list[Tensor]:
    """The gradients of q, of k and of their weights."""
    device, dim = inputs[0].device, inputs[0].shape[3]
    shape = RowShape(power_of_two(dim), 2 * inputs[0].element_size())
    tiles = BACKWARD_TILES.tiles(architecture(device), shape)
    gradients = [torch.empty_like(x) for x in inputs]
    totals = [weight.new_empty(dim) for weight in weights]
    q, k = _operands(inputs, gradients, weights)
    programs = row_programs(device, max(q.rows, k.rows), tiles, 1)
    partials = [partial_sums(total, programs) for total in totals]
    launch(
        norm_rope_backward,
        (programs,),
        device,
        *(q, k, *map(strided, incoming), *partials, angles, eps),
        OFFSET=offset,
        ROWS=tiles.rows,
        warps=tiles.warps,
    )
    finish_sums(partials, totals, programs)
    return [*gradients, *totals]


@triton.jit
def norm_rope_forward(
    q: Operand, k: Operand, angles: Angles, eps: float, OFFSET: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """The first programs take a tile of `q` each, and the others one of `k`."""
    tile, q_tiles = tl.program_id(0), (q.rows + ROWS - 1) // ROWS
    if tile < q_tiles:
        _forward_tile(q, tile, angles, eps, OFFSET, ROWS)
    else:
        _forward_tile(k, tile - q_tiles, angles, eps, OFFSET, ROWS)


@triton.jit
def norm_rope_backward(
    q: Operand,
    k: Operand,
    grad_q: Strided,
    grad_k: Strided,
    q_partials: tl.tensor,
    k_partials: tl.tensor,
    angles: Angles,
    eps: float,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program walks its share of `q`, and then its share of `k`."""
    _backward_tiles(q, grad_q, q_partials, angles, eps, OFFSET, ROWS)
    _backward_tiles(k, grad_k, k_partials, angles, eps, OFFSET, ROWS)


@triton.jit
def _forward_tile(
    operand: Operand,
    tile: tl.tensor,
    angles: Angles,
    eps: float,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = _rows(operand, tile, ROWS)
    first, second, _ = _normalized(operand, rows, angles, eps)
    first_gain, second_gain = _gains(operand, angles, OFFSET, ROWS)
    first, second = rotate_pairs(
        first * first_gain, second * second_gain, angles, rows.batch, rows.seq, rows.valid, False
    )
    _store(operand.target, first, second, rows, angles)


@triton.jit
def _backward_tiles(
    operand: Operand,
    incoming: Strided,
    partials: tl.tensor,
    angles: Angles,
    eps: float,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `dy` turned back and `g = dy * gain`: `dx = (g - xhat * mean(g * xhat)) * scale`."""
    first_gain, second_gain = _gains(operand, angles, OFFSET, ROWS)
    first_sum, second_sum = tl.zeros_like(first_gain), tl.zeros_like(second_gain)
    for tile in range(tl.program_id(0), (operand.rows + ROWS - 1) // ROWS, tl.num_programs(0)):
        rows = _rows(operand, tile, ROWS)
        first, second, scale = _normalized(operand, rows, angles, eps)
        first_g, second_g = _load(incoming, rows, angles)
        first_g, second_g = rotate_pairs(
            first_g, second_g, angles, rows.batch, rows.seq, rows.valid, True
        )
        first_sum += first_g * first
        second_sum += second_g * second
        first_g *= first_gain
        second_g *= second_gain
        slope = tl.sum(first_g * first + second_g * second, 1)[:, None] * (0.5 / angles.PAIRS)
        first_g, second_g = (first_g - first * slope) * scale, (second_g - second * slope) * scale
        _store(operand.target, first_g, second_g, rows, angles)
    low, high, inside = _columns(angles)
    share = partials + tl.program_id(0) * (2 * angles.PAIRS)
    tl.store(share + low, tl.sum(first_sum, 0)[None, :], inside)
    tl.store(share + high, tl.sum(second_sum, 0)[None, :], inside)


@triton.jit
def _rows(operand: Operand, tile: tl.tensor, ROWS: tl.constexpr) -> Rows:
    index = tile * ROWS + tl.arange(0, ROWS)
    token = index // operand.HEADS
    valid = index < operand.rows
    return Rows(token // operand.length, index % operand.HEADS, token % operand.length, valid)


@triton.jit
def _columns(angles: Angles) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`[1, pairs]`: the features that are first and second in each pair, and which pairs exist."""
    pairs = tl.arange(0, block_for(angles.PAIRS))[None, :]
    return pairs, pairs + angles.PAIRS, pairs < angles.PAIRS


@triton.jit
def _load(source: Strided, rows: Rows, angles: Angles) -> tuple[tl.tensor, tl.tensor]:
    low, high, inside = _columns(angles)
    starts = address(source, rows.batch, rows.head, rows.seq, 0)[:, None]
    inside &= rows.valid[:, None]
    first = tl.load(starts + low.to(tl.int64) * source.dim, inside, 0.0)
    second = tl.load(starts + high.to(tl.int64) * source.dim, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store(
    target: Strided, first: tl.tensor, second: tl.tensor, rows: Rows, angles: Angles
) -> None:
    low, high, inside = _columns(angles)
    starts = address(target, rows.batch, rows.head, rows.seq, 0)[:, None]
    inside &= rows.valid[:, None]
    tl.store(starts + low.to(tl.int64) * target.dim, first, inside)
    tl.store(starts + high.to(tl.int64) * target.dim, second, inside)


@triton.jit
def _normalized(
    operand: Operand, rows: Rows, angles: Angles, eps: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two halves of each row over its root mean square, and one over that."""
    first, second = _load(operand.x, rows, angles)
    mean_square = tl.sum(first * first + second * second, 1) * (0.5 / angles.PAIRS)
    scale = tl.where(rows.valid, tl.rsqrt(mean_square + eps), 0.0)[:, None]
    return first * scale, second * scale, scale


@triton.jit
def _gains(
    operand: Operand, angles: Angles, OFFSET: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    low, high, inside = _columns(angles)
    first = tl.load(operand.weight + over_rows(low, ROWS), inside, 0.0)
    second = tl.load(operand.weight + over_rows(high, ROWS), inside, 0.0)
    return first.to(tl.float32) + OFFSET, second.to(tl.float32) + OFFSET
