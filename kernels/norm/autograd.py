"""The norms as PyTorch ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import describe_dropout, dropout_factors
from fusedformer.kernels.common.rowwise import dense, empty_dense, matrix
from fusedformer.kernels.norm.backward import Gradients, launch_backward
from fusedformer.kernels.norm.formula import empty_statistics
from fusedformer.kernels.norm.forward import NO_BRANCH, Branch, launch_forward
from fusedformer.kernels.reference import norm as reference
from fusedformer.kernels.runtime.op import differentiable, naive_gradients, opaque
from fusedformer.kernels.runtime.plans.cache import planned


def _allocate_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    out_dtype: torch.dtype,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    return empty_dense(x, out_dtype), empty_statistics(x, kind)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    out_dtype: torch.dtype,
    eps: float,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    out, statistics = _allocate_norm(x, weight, bias, kind, out_dtype)
    launch_forward(x, NO_BRANCH, weight, bias, out, statistics, eps, kind, weight_offset)
    return out, statistics


def _allocate_add_norm(residual: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_allocate_norm(residual, *options), empty_dense(residual, residual.dtype)


def _add_norm(
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    out_dtype: torch.dtype,
    eps: float,
    weight_offset: float,
    x: Tensor,
    x_bias: Tensor | None,
    keys: Tensor | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    out, statistics, h = _allocate_add_norm(residual, weight, bias, kind, out_dtype)
    branch = Branch(matrix(x), dense(x_bias), describe_dropout(keys, x.shape[-1], dropout_p), h)
    launch_forward(residual, branch, weight, bias, out, statistics, eps, kind, weight_offset)
    return out, statistics, h


def _empty_gradients(h: Tensor, dtypes: tuple[torch.dtype | None, ...]) -> list[Tensor | None]:
    """One tensor for each field of `Gradients` that has a dtype."""
    width = h.shape[-1]
    return [
        None
        if dtype is None
        else (empty_dense(h, dtype) if field < 2 else h.new_empty(width, dtype=dtype))
        for field, dtype in enumerate(dtypes)
    ]


def _gradients(
    grad_out: Tensor,
    grad_h: Tensor | None,
    h: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    keys: Tensor | None,
    dropout_p: float,
    kind: str,
    eps: float,
    weight_offset: float,
    h_dtype: torch.dtype | None,
    x_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    x_bias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradients that were given a dtype, in that order. An op cannot return `None`."""
    dtypes = (h_dtype, x_dtype, weight_dtype, bias_dtype, x_bias_dtype)
    results = Gradients(*_empty_gradients(h, dtypes))
    dropout = describe_dropout(keys, h.shape[-1], dropout_p)
    launch_backward(
        grad_out, grad_h, h, statistics, weight, dropout, results, eps, kind, weight_offset
    )
    return [result for result in results if result is not None]


_gradients_op = opaque(
    "norm_backward",
    _gradients,
    lambda *args: [g for g in _empty_gradients(args[2], args[-5:]) if g is not None],
)


def _save(
    ctx: Any, h: Tensor, statistics: Tensor, inputs: tuple[Any, ...], keys: Tensor | None
) -> None:
    _, weight, bias, kind, _, eps, weight_offset = inputs[:7]
    ctx.options = (kind, eps, weight_offset)
    ctx.save_for_backward(h, statistics, weight, bias, keys)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dropout_p = 0.0
    _save(ctx, inputs[0], output[1], inputs, None)


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, x_bias, keys, ctx.dropout_p = inputs[7:]
    ctx.branch_dtypes = (x.dtype, None if x_bias is None else x_bias.dtype)
    _save(ctx, output[2], output[1], inputs, keys)


def _backward(
    ctx: Any,
    grad_out: Tensor | None,
    grad_h: Tensor | None,
    x_dtype: torch.dtype | None = None,
    x_bias_dtype: torch.dtype | None = None,
) -> Sequence[Tensor | None]:
    """The `Gradients` of either op. `x` and `x_bias` are wanted if they have a dtype."""
    h, statistics, weight, bias, keys = ctx.saved_tensors
    needs = ctx.needs_input_grad
    if grad_out is None or torch.is_grad_enabled():
        dh, dweight, dbias = _naive_backward(grad_out, grad_h, h, weight, bias, *ctx.options)
        dx = dh
        if dh is not None and keys is not None:
            dx = dh * dropout_factors(keys, h.shape[-1], ctx.dropout_p).to(dh.dtype).view(h.shape)
        wants_sum = dx is not None and x_bias_dtype is not None
        dx_bias = dx.reshape(-1, h.shape[-1]).sum(0) if dx is not None and wants_sum else None
        return Gradients(dh, dx, dweight, dbias, dx_bias)

    return _first_derivatives(
        grad_out,
        grad_h,
        h,
        statistics,
        weight,
        keys,
        (ctx.dropout_p, *ctx.options),
        h.dtype if needs[0] else None,
        x_dtype,
        weight.dtype if needs[1] else None,
        bias.dtype if needs[2] else None,
        x_bias_dtype,
    )


@planned
def _first_derivatives(
    grad_out: Tensor,
    grad_h: Tensor | None,
    h: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    keys: Tensor | None,
    options: tuple[Any, ...],
    h_dtype: torch.dtype | None,
    x_dtype: torch.dtype | None,
    *parameters: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    # Without dropout or a cast, the residual and the branch get one and the same tensor.
    shared = keys is None and x_dtype == h_dtype
    dtypes = (h_dtype, None if shared else x_dtype, *parameters)
    settings: tuple[Any, ...] = (*options, *dtypes)
    found = iter(_gradients_op(grad_out, grad_h, h, statistics, weight, keys, *settings))
    dh, dx, *others = [None if dtype is None else next(found) for dtype in dtypes]
    return dh, dh if shared else dx, *others


def _naive_backward(
    grad_out: Tensor | None,
    grad_h: Tensor | None,
    h: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    eps: float,
    weight_offset: float,
) -> list[Tensor | None]:
    """Differentiable gradients of `h`, weight and bias. Also serves if only `h` was used."""
    if grad_out is None:
        return [grad_h, None, None]
    formula = functools.partial(
        reference.norm, eps=eps, kind=kind, weight_offset=weight_offset, out_dtype=grad_out.dtype
    )
    dh, *parameters = naive_gradients(formula, (h, weight, bias), (grad_out,))
    return [dh if dh is None or grad_h is None else dh + grad_h, *parameters]


def _norm_backward(ctx: Any, grad_out: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    dh, _, dweight, dbias, _ = _backward(ctx, grad_out, None)
    return dh, dweight, dbias, None, None, None, None


def _add_norm_backward(
    ctx: Any, grad_out: Tensor | None, _: None, grad_h: Tensor | None
) -> tuple[Tensor | None, ...]:
    needs, (x_dtype, x_bias_dtype) = ctx.needs_input_grad, ctx.branch_dtypes
    dtypes = x_dtype if needs[7] else None, x_bias_dtype if needs[8] else None
    dh, dx, dweight, dbias, dx_bias = _backward(ctx, grad_out, grad_h, *dtypes)
    return dh, dweight, dbias, None, None, None, None, dx, dx_bias, None, None


norm_op = differentiable("norm", _norm, _allocate_norm, _save_norm, _norm_backward)
add_norm_op = differentiable(
    "add_norm", _add_norm, _allocate_add_norm, _save_add_norm, _add_norm_backward
)
