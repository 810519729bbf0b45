"""The chunked loss as a PyTorch op.

A summed or averaged loss has one upstream gradient, a scalar. So the forward pass computes the
gradients while it has the logits, and the backward pass only scales them. Per-token losses have one
upstream gradient a row, and their backward pass computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import empty_dense
from fusedformer.kernels.loss import unfused
from fusedformer.kernels.loss.chunks import empty_gradients, sum_dtype, sweep
from fusedformer.kernels.loss.objective import SCHEMA, Objective
from fusedformer.kernels.loss.reduction import launch_reduce, launch_scale
from fusedformer.kernels.reference import loss as reference
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.op import differentiable, is_traced, naive_gradients, opaque
from fusedformer.kernels.runtime.torch_compat import in_last_backward

_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? class_weight, Tensor target"


def naive_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    objective: Objective,
    reduction: str,
) -> Tensor:
    """The same loss in naive PyTorch."""
    if objective.divergence:
        return reference.linear_smoothed_kl(
            hidden,
            weight,
            target,
            bias,
            padding_idx=objective.ignored,
            smoothing=objective.smoothing,
            reduction=reduction,
        )
    return reference.linear_cross_entropy(
        hidden,
        weight,
        target,
        bias,
        class_weight=class_weight,
        ignore_index=objective.ignored,
        label_smoothing=objective.smoothing,
        logit_scale=objective.logit_scale,
        softcap=objective.softcap,
        z_loss=objective.z_loss,
        reduction=reduction,
    )


def _allocate(
    hidden: Tensor, weight: Tensor, reduction: str, wanted: list[bool], objective: Objective
) -> tuple[Tensor, ...]:
    """The loss, its factor and three gradients. An op has no `None`, so unwanted ones are empty."""
    shape = hidden.shape[:1] if reduction == "none" else ()
    loss = hidden.new_empty(shape, dtype=sum_dtype(hidden))
    gradients = empty_gradients(hidden, weight, wanted, objective)
    return loss, loss.new_empty(()), *(loss.new_empty(0) if g is None else g for g in gradients)


def _loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    reduction: str,
    wanted: list[bool],
    *options: Any,
) -> tuple[Tensor, ...]:
    objective, target = Objective(*options), target.contiguous()
    loss, factor, *gradients = _allocate(hidden, weight, reduction, wanted, objective)
    filled = [g if want else None for g, want in zip(gradients, wanted, strict=True)]
    losses = sweep(hidden, weight, bias, class_weight, target, objective, filled)
    if reduction == "none":
        return losses, factor.fill_(1.0), *gradients
    reduce = launch_reduce if uses_kernels(hidden) else unfused.reduce
    reduce(losses, class_weight, target, loss, factor, objective.ignored, reduction == "mean")
    return loss, factor, *gradients


def _row_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    row_scales: Tensor,
    wanted: list[bool],
    *options: Any,
) -> list[Tensor]:
    objective = Objective(*options)
    gradients = empty_gradients(hidden, weight, wanted, objective)
    target, row_scales = target.contiguous(), row_scales.contiguous()
    sweep(hidden, weight, bias, class_weight, target, objective, gradients, row_scales)
    return [g for g in gradients if g is not None]


def _empty_row_gradients(hidden: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    wanted, *options = others[4:]
    gradients = empty_gradients(hidden, weight, wanted, Objective(*options))
    return [g for g in gradients if g is not None]


def _empty_like_each(
    upstream: Tensor, factor: Tensor, likes: list[Tensor], *_: Any
) -> list[Tensor]:
    return [empty_dense(like, like.dtype) for like in likes]


def _scaled(
    upstream: Tensor,
    factor: Tensor,
    likes: list[Tensor],
    sources: list[Tensor],
    by: float,
    in_place: bool,
) -> list[Tensor]:
    results = [
        source if in_place and source.dtype == like.dtype else empty_dense(like, like.dtype)
        for source, like in zip(sources, likes, strict=True)
    ]
    scale = launch_scale if uses_kernels(factor) else unfused.scale
    scale(sources, results, upstream, factor, by)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, class_weight, target, ctx.reduction, ctx.ready, *options = inputs
    ctx.objective = Objective(*options)
    ctx.save_for_backward(hidden, weight, bias, class_weight, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, class_weight, target, factor, *ready = ctx.saved_tensors
    inputs, objective = (hidden, weight, bias), ctx.objective
    rest = (None,) * (len(ctx.needs_input_grad) - len(inputs))
    if upstream is None:
        return None, None, None, *rest
    if torch.is_grad_enabled():

        def formula(*operands: Tensor | None) -> Tensor:
            cast: list[Any] = [None if x is None else x.to(objective.dtype) for x in operands]
            hidden, weight, bias = cast
            return naive_loss(hidden, weight, bias, class_weight, target, objective, ctx.reduction)

        return *naive_gradients(formula, inputs, (upstream,)), *rest

    wanted = list(ctx.needs_input_grad[:3])
    if all(have or not want for have, want in zip(ctx.ready, wanted, strict=True)):
        sources = [g for g, want in zip(ready, wanted, strict=True) if want]
    else:
        row_scales, upstream = normalized(upstream.expand(target.shape))
        sources = _row_gradients_op(*inputs, class_weight, target, row_scales, wanted, *objective)
    likes = [x for x, want in zip(inputs, wanted, strict=True) if want]
    by = (objective.logit_scale or 1.0) / objective.gradient_scale
    in_place = not is_traced(upstream) and in_last_backward()
    found = iter(_scaled_op(upstream, factor, likes, sources, by, in_place))
    return *(next(found) if want else None for want in wanted), *rest


def normalized(weights: Tensor) -> tuple[Tensor, Tensor]:
    """`weights` within [-1, 1], so that fp16 gradients cannot overflow, and their divisor."""
    largest = weights.abs().amax().clamp_min(torch.finfo(torch.float32).tiny)
    return weights / largest, largest


_row_gradients_op = opaque(
    "linear_loss_backward",
    _row_gradients,
    _empty_row_gradients,
    f"({_OPERANDS}, Tensor row_scales, bool[] wanted, {SCHEMA}) -> Tensor[]",
)
_scaled_op = opaque("scale_gradients", _scaled, _empty_like_each)
loss_op = differentiable(
    "linear_loss",
    _loss,
    lambda *args: _allocate(args[0], args[1], args[5], args[6], Objective(*args[7:])),
    _save,
    _backward,
    f"({_OPERANDS}, str reduction, bool[] wanted, {SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
