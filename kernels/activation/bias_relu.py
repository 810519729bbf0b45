"""The feed-forward block's bias, ReLU and dropout, in one kernel each way.

An output is positive exactly where the ReLU and the dropout both let it through. So the backward
pass needs only the output, which the next layer keeps anyway: no input, no mask and no keys.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import (
    Dropout,
    column_keys,
    describe_dropout,
    draw_keys,
)
from fusedformer.kernels.common.rowwise import (
    PERSISTENT_REGISTERS,
    Matrix,
    RowShape,
    dense,
    dropout_factor,
    empty_dense,
    finish_sums,
    load_tile,
    load_vector,
    matrix,
    over_rows,
    partial_sums,
    persistent_tiles,
    row_programs,
    row_tunable,
    store_partial_sum,
    tile_rows,
)
from fusedformer.kernels.reference import activation as reference
from fusedformer.kernels.runtime.arguments import (
    check_floating,
    check_operand,
    check_supported,
    dropout_rate,
)
from fusedformer.kernels.runtime.backend import architecture, uses_kernels
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.runtime.op import differentiable, opaque
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.tiles import Tiles

_COLUMNS = 256

FORWARD_TILES = row_tunable(
    "activation_forward", lambda _, shape: Tiles(min(2048 // shape.width, 256), shape.width, 4, 1)
)
BACKWARD_TILES = row_tunable(
    "activation_backward", lambda arch, shape: persistent_tiles(arch, shape, shape.width)
)


@planned
def bias_relu_dropout(x: Tensor, bias: Tensor | None, dropout_p: float = 0.0) -> Tensor:
    """Return `dropout(relu(x + bias))`, in the dtype of `x`.

    Args:
        x: `[..., width]`, usually a linear layer's output without its bias.
        bias: `[width]` in any floating dtype, or `None`.
        dropout_p: The probability of dropping an element. Pass 0 in evaluation.
    """
    check_floating("x", x)
    if x.ndim == 0:
        raise ValueError("x must be [..., width], got a scalar. Give it an axis with x[None].")
    width = x.shape[-1]
    if bias is not None:
        check_operand("bias", bias, (width,), x.device)
    dropout_p = dropout_rate(dropout_p)
    if not uses_kernels(x) or not x.numel():
        return reference.bias_relu_dropout(x, bias, dropout_p)
    check_supported("x", x)
    keys = draw_keys(x.numel() // width, width, x.device) if dropout_p > 0.0 else None
    return _activation_op(x, bias, keys, dropout_p)


def _forward(x: Tensor, bias: Tensor | None, keys: Tensor | None, dropout_p: float) -> Tensor:
    out = empty_dense(x, x.dtype)
    device, width = x.device, x.shape[-1]
    count = x.numel() // width
    shape = RowShape(min(power_of_two(width), _COLUMNS), x.element_size())
    tiles = FORWARD_TILES.tiles(architecture(device), shape)
    launch(
        activation_forward,
        (ceil_div(count, tiles.rows) * ceil_div(width, tiles.columns),),
        device,
        matrix(x),
        dense(bias),
        describe_dropout(keys, width, dropout_p),
        out,
        count,
        width,
        tiles.rows,
        tiles.columns,
        warps=tiles.warps,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def activation_forward(
    x: Matrix,
    bias: tl.tensor | None,
    dropout: Dropout | None,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of `dropout(relu(x + bias))`."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tile_rows(tl.program_id(0) // BLOCKS, ROWS)
    columns = over_rows(tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :], ROWS)
    inside = (rows < count) & (columns < WIDTH)
    y = load_tile(x, rows, columns, inside)
    if bias is not None:
        y += load_vector(bias, columns, WIDTH)
    y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if dropout is not None:
        y *= dropout_factor(dropout, rows, count, column_keys(dropout, columns))
    tl.store(out + rows * WIDTH + columns, y, inside)


def _empty_gradients(
    grad_out: Tensor, out: Tensor, rescale: float, bias_dtype: torch.dtype | None
) -> list[Tensor]:
    bias = [] if bias_dtype is None else [out.new_empty(out.shape[-1], dtype=bias_dtype)]
    return [empty_dense(out, out.dtype), *bias]


def _gradients(
    grad_out: Tensor, out: Tensor, rescale: float, bias_dtype: torch.dtype | None
) -> list[Tensor]:
    """The gradient of `x`, then that of the bias if it is given a dtype."""
    results = _empty_gradients(grad_out, out, rescale, bias_dtype)
    device, width = out.device, out.shape[-1]
    count = out.numel() // width
    shape = RowShape(min(power_of_two(width), _COLUMNS), 2 * out.element_size())
    tiles = BACKWARD_TILES.tiles(architecture(device), shape)
    blocks = ceil_div(width, tiles.columns)
    programs = row_programs(device, count, tiles, blocks)
    grad_bias = None if bias_dtype is None else results[1]
    partial = partial_sums(grad_bias, programs)
    launch(
        activation_backward,
        (programs * blocks,),
        device,
        matrix(grad_out),
        matrix(out),
        results[0],
        partial,
        count,
        rescale,
        width,
        tiles.rows,
        tiles.columns,
        tiles.stages,
        warps=tiles.warps,
        maxnreg=PERSISTENT_REGISTERS,
    )
    finish_sums((partial,), (grad_bias,), programs)
    return results


@triton.jit(do_not_specialize=["count"])
def activation_backward(
    grad_out: Matrix,
    out: Matrix,
    grad_x: tl.tensor,
    grad_bias: tl.tensor | None,
    count: int,
    rescale: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walk every `programs`-th tile of rows, in one block of columns."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program, programs = tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(program, tl.cdiv(count, ROWS), programs, num_stages=STAGES):
        rows = tile_rows(step, ROWS)
        inside = (rows < count) & (columns < WIDTH)
        blocked = load_tile(out, rows, columns, inside) <= 0.0
        dx = tl.where(blocked, 0.0, load_tile(grad_out, rows, columns, inside) * rescale)
        tl.store(grad_x + rows * WIDTH + columns, dx, inside)
        bias_sum += dx
    if grad_bias is not None:
        store_partial_sum(grad_bias, bias_sum, program, columns, WIDTH)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, _, dropout_p = inputs
    ctx.rescale = reference.survivor_scale(dropout_p)
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    (out,) = ctx.saved_tensors
    bias_dtype = ctx.bias_dtype if ctx.needs_input_grad[1] else None
    if torch.is_grad_enabled():
        dx = torch.where(out <= 0.0, 0.0, grad_out * ctx.rescale)
        rest = [] if bias_dtype is None else [dx.reshape(-1, dx.shape[-1]).sum(0, dtype=bias_dtype)]
    else:
        dx, *rest = _gradients_op(grad_out, out, ctx.rescale, bias_dtype)
    return dx, rest[0] if rest else None, None, None


_gradients_op = opaque("bias_relu_dropout_backward", _gradients, _empty_gradients)
_activation_op = differentiable(
    "bias_relu_dropout", _forward, lambda x, *_: empty_dense(x, x.dtype), _save, _backward
)
