"""The gate of a SwiGLU feed-forward block, `silu(gate) * up`, in one kernel each way.

The backward pass recomputes the activation, so that it is neither stored nor read.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import (
    Matrix,
    RowShape,
    empty_dense,
    load_tile,
    matrix,
    row_tunable,
    tile_rows,
)
from fusedformer.kernels.reference import activation as reference
from fusedformer.kernels.runtime.arguments import check_floating, check_operand, check_supported
from fusedformer.kernels.runtime.backend import architecture, uses_kernels
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.runtime.op import differentiable, naive_gradients, opaque
from fusedformer.kernels.tiles import Tiles

TILES = row_tunable("swiglu", lambda _, shape: Tiles(2048 // shape.width, shape.width, 8, 1))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, for two `[..., width]` tensors of one shape."""
    check_floating("gate", gate)
    check_operand("up", up, gate.shape, gate.device)
    if not uses_kernels(gate) or not gate.numel() or not gate.ndim:
        return reference.swiglu(gate, up)
    check_supported("gate", gate)
    check_supported("up", up)
    return _swiglu_op(gate, up)


@triton.jit(do_not_specialize=["count"])
def silu_gate(
    gate: Matrix,
    up: Matrix,
    grad_out: Matrix | None,
    results: tl.tuple,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of the output or, given `grad_out`, of both gradients."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tile_rows(tl.program_id(0) // BLOCKS, ROWS)
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, places = (rows < count) & (columns < WIDTH), rows * WIDTH + columns
    x, y = load_tile(gate, rows, columns, inside), load_tile(up, rows, columns, inside)
    sigmoid = tl.sigmoid(x)
    if grad_out is None:
        tl.store(results[0] + places, x * sigmoid * y, inside)
    else:
        incoming = load_tile(grad_out, rows, columns, inside) * sigmoid
        tl.store(results[0] + places, incoming * y * (1.0 + x * (1.0 - sigmoid)), inside)
        tl.store(results[1] + places, incoming * x, inside)


def _launch(gate: Tensor, up: Tensor, grad_out: Tensor | None, *results: Tensor) -> None:
    width = gate.shape[-1]
    count = gate.numel() // width
    shape = RowShape(min(power_of_two(width), 256), (1 + len(results)) * gate.element_size())
    tiles = TILES.tiles(architecture(gate.device), shape)
    launch(
        silu_gate,
        (ceil_div(count, tiles.rows) * ceil_div(width, tiles.columns),),
        gate.device,
        *(matrix(gate), matrix(up), None if grad_out is None else matrix(grad_out), results),
        *(count, width, tiles.rows, tiles.columns),
        warps=tiles.warps,
    )


def _empty_output(gate: Tensor, up: Tensor) -> Tensor:
    return empty_dense(gate, torch.promote_types(gate.dtype, up.dtype))


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    out = _empty_output(gate, up)
    _launch(gate, up, None, out)
    return out


def _empty_gradients(grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return empty_dense(gate, gate.dtype), empty_dense(up, up.dtype)


def _gradients(grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    results = _empty_gradients(grad_out, gate, up)
    _launch(gate, up, grad_out, *results)
    return results


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return tuple(naive_gradients(reference.swiglu, ctx.saved_tensors, [grad_out]))
    return _gradients_op(grad_out, *ctx.saved_tensors)


_gradients_op = opaque("swiglu_backward", _gradients, _empty_gradients)
_swiglu_op = differentiable(
    "swiglu",
    _forward,
    _empty_output,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    _backward,
)
