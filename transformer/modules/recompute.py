"""Projections of a norm's output that do not keep it for the backward pass.

The norm keeps its input anyway, and one launch gives the output again.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.op import is_traced
from fusedformer.kernels.runtime.torch_compat import has_saved_tensor_hooks, version_of

# A smaller input is not worth the launch and the Python that recomputing it takes.
SMALLEST_BYTES = 4 << 20


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight and its bias."""
    if not _should_recompute(x, weights):
        return tuple(F.linear(x, *affine) for affine in zip(weights, biases, strict=True))
    parameters = [*weights, *biases]
    if (dtype := autocast_dtype(x)) is not None:
        parameters = [None if p is None else p.to(dtype) for p in parameters]
    results: tuple[Tensor, ...] = _Linears.apply(x, *parameters)
    return results


def _should_recompute(x: Tensor, weights: Sequence[Tensor]) -> bool:
    return (
        torch.is_grad_enabled()
        and not is_traced(x)
        # A norm's node has this attribute, and can give its first output again.
        and hasattr(x.grad_fn, "recompute")
        and x.output_nr == 0
        and version_of(x) == 0
        and x.nbytes >= SMALLEST_BYTES
        and any(weight.requires_grad for weight in weights)
        # Checkpointing lets each saved tensor be read only once, and keeps nothing anyway.
        and not has_saved_tensor_hooks()
    )


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        ctx.norm = x.grad_fn
        ctx.save_for_backward(*weights)
        ctx.set_materialize_grads(False)
        x = x.to(autocast_dtype(x) or x.dtype)
        # A biased product is a view, which a Function's caller could not modify in place.
        return tuple(F.linear(x, *affine).detach() for affine in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weights, count = ctx.saved_tensors, len(gradients)
        x = ctx.norm.recompute(ctx.norm)
        rows = x.to(weights[0].dtype).view(-1, x.shape[-1])
        grad_x = None
        grad_parameters: list[Tensor | None] = [None] * (2 * count)
        for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
            if gradient is None:
                continue
            gradient = gradient.reshape(-1, weight.shape[0])
            grad_x = gradient @ weight if grad_x is None else grad_x.addmm_(gradient, weight)
            if ctx.needs_input_grad[1 + index]:
                grad_parameters[index] = gradient.t() @ rows
            if ctx.needs_input_grad[1 + count + index]:
                grad_parameters[count + index] = gradient.sum(0)
        return None if grad_x is None else grad_x.view(x.shape), *grad_parameters
