"""The fused loss as a PyTorch op.

A summed or averaged loss has one upstream gradient, a scalar. So the forward pass computes the
gradients while it has the logits, and the backward pass only scales them. Per-token losses have one
upstream gradient a row, and their backward pass computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import empty_dense
from fusedformer.kernels.loss.chunks import Objective, empty_gradients, gradient_scale, sweep
from fusedformer.kernels.loss.kernels import launch_reduce, launch_scale
from fusedformer.kernels.reference import loss as reference
from fusedformer.kernels.runtime.op import differentiable, naive_gradients, opaque

Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def naive_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    objective: Objective,
    reduction: str,
) -> Tensor:
    """The same loss in naive PyTorch."""
    operands, (ignored, smoothing, divergence, *_) = (hidden, weight, target, bias), objective
    if divergence:
        return reference.linear_smoothed_kl(
            *operands, padding_idx=ignored, smoothing=smoothing, reduction=reduction
        )
    return reference.linear_cross_entropy(
        *operands, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction
    )


def _allocate(hidden: Tensor, weight: Tensor, reduction: str, wanted: list[bool]) -> Five:
    """The loss, its factor and three gradients. An op has no `None`, so unwanted ones are empty."""
    loss = hidden.new_empty(hidden.shape[:1] if reduction == "none" else (), dtype=torch.float32)
    a, b, c = (
        loss.new_empty(0) if g is None else g for g in empty_gradients(hidden, weight, wanted)
    )
    return loss, loss.new_empty(()), a, b, c


def _loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    wanted: list[bool],
    ignored: int,
    smoothing: float,
    divergence: bool,
    dtype: torch.dtype,
    chunk_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    loss, factor, *gradients = _allocate(hidden, weight, reduction, wanted)
    objective = Objective(ignored, smoothing, divergence, dtype, chunk_rows)
    target = target.contiguous()
    filled = [g if want else None for g, want in zip(gradients, wanted, strict=True)]
    losses = sweep(hidden, weight, bias, target, objective, filled)
    if reduction == "none":
        loss, factor = losses, factor.fill_(1.0)
    else:
        launch_reduce(losses, target, loss, factor, ignored, reduction == "mean")
    return loss, factor, gradients[0], gradients[1], gradients[2]


def _row_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_scales: Tensor,
    wanted: list[bool],
    ignored: int,
    smoothing: float,
    divergence: bool,
    dtype: torch.dtype,
    chunk_rows: int,
) -> list[Tensor]:
    gradients = empty_gradients(hidden, weight, wanted)
    objective = Objective(ignored, smoothing, divergence, dtype, chunk_rows)
    sweep(hidden, weight, bias, target.contiguous(), objective, gradients, row_scales.contiguous())
    return [g for g in gradients if g is not None]


def _empty_like_each(
    upstream: Tensor, factor: Tensor, likes: list[Tensor], *_: Any
) -> list[Tensor]:
    return [empty_dense(like, like.dtype) for like in likes]


def _scaled(
    upstream: Tensor, factor: Tensor, likes: list[Tensor], sources: list[Tensor], by: float
) -> list[Tensor]:
    results = _empty_like_each(upstream, factor, likes)
    launch_scale(sources, results, upstream, factor, by)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Five) -> None:
    hidden, weight, bias, target, ctx.reduction, ctx.ready, *objective = inputs
    ctx.objective = Objective(*objective)
    ctx.save_for_backward(hidden, weight, bias, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, target, factor, *ready = ctx.saved_tensors
    inputs, objective, rest = (hidden, weight, bias), ctx.objective, (None,) * 8
    if upstream is None:
        return None, None, None, *rest
    if torch.is_grad_enabled():

        def formula(*operands: Tensor | None) -> Tensor:
            cast: list[Any] = [None if x is None else x.to(objective.dtype) for x in operands]
            return naive_loss(cast[0], cast[1], cast[2], target, objective, ctx.reduction)

        return *naive_gradients(formula, inputs, (upstream,)), *rest

    wanted = list(ctx.needs_input_grad[:3])
    if all(have or not want for have, want in zip(ctx.ready, wanted, strict=True)):
        sources = [g for g, want in zip(ready, wanted, strict=True) if want]
    else:
        # The largest weight moves to the final, fp32 scaling, so that fp16 cannot overflow.
        weights = upstream.expand(target.shape)
        upstream = weights.abs().amax().clamp_min(torch.finfo(torch.float32).tiny)
        sources = _row_gradients_op(*inputs, target, weights / upstream, wanted, *objective)
    likes = [x for x, want in zip(inputs, wanted, strict=True) if want]
    found = iter(_scaled_op(upstream, factor, likes, sources, 1 / gradient_scale(objective.dtype)))
    return *(next(found) if want else None for want in wanted), *rest


_row_gradients_op = opaque(
    "linear_loss_backward",
    _row_gradients,
    lambda *args: [g for g in empty_gradients(args[0], args[1], args[5]) if g is not None],
)
_scaled_op = opaque("scale_gradients", _scaled, _empty_like_each)
loss_op = differentiable(
    "linear_loss",
    _loss,
    lambda *args: _allocate(args[0], args[1], args[4], args[5]),
    _save,
    _backward,
)
