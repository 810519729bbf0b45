"""The gate of a feed-forward block, `activation(gate) * up`.

The backward pass keeps only `gate` and `up`, and recomputes the activation.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.activation.gated_kernel import launch_gated
from fusedformer.kernels.common.rowwise import empty_dense
from fusedformer.kernels.reference import activation as reference
from fusedformer.kernels.reference.activation import ACTIVATIONS
from fusedformer.kernels.runtime.arguments import check_floating, check_operand, check_supported
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.op import differentiable, naive_gradients, opaque
from fusedformer.kernels.runtime.plans.cache import planned

__all__ = ["ACTIVATIONS", "gated", "swiglu"]


@planned
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, for two `[..., width]` tensors of one shape."""
    return gated(gate, up)


@planned
def gated(
    gate: Tensor, up: Tensor | None = None, activation: str = "silu", *, gate_first: bool = True
) -> Tensor:
    """Return `activation(gate) * up`.

    Args:
        gate: `[..., width]`, or without `up` both halves side by side, `[..., 2 * width]`.
        up: `[..., width]`.
        activation: `"silu"`, `"gelu"`, `"gelu_tanh"` or `"relu"`.
        gate_first: Without `up`, whether the gate is the first half or the second.
    """
    if not _runs_kernel(gate, up, activation):
        return reference.gated(gate, up, activation, gate_first=gate_first)
    return _gated_op(gate, up, activation, gate_first)


def _runs_kernel(gate: Tensor, up: Tensor | None, activation: str) -> bool:
    """Whether the call is one for Triton. Bad arguments raise."""
    check_floating("gate", gate)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}.")
    if up is not None:
        check_operand("up", up, gate.shape, gate.device)
    elif not gate.ndim or gate.shape[-1] % 2:
        raise ValueError(
            f"without up, gate must hold both halves, [..., 2 * width], got {list(gate.shape)}."
        )
    if not uses_kernels(gate) or not gate.numel() or not gate.ndim:
        return False
    check_supported("gate", gate)
    if up is not None:
        check_supported("up", up)
    return True


def _product_dtype(gate: Tensor, up: Tensor | None) -> torch.dtype:
    return gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype)


def _empty_product(gate: Tensor, up: Tensor | None, *_: object) -> Tensor:
    if up is None:
        return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
    return empty_dense(gate, _product_dtype(gate, up))


def _product(gate: Tensor, up: Tensor | None, activation: str, gate_first: bool) -> Tensor:
    product = _empty_product(gate, up)
    launch_gated(gate, up, activation, gate_first, product)
    return product


def _empty_gradients(
    grad_product: Tensor, gate: Tensor, up: Tensor | None, *_: object
) -> list[Tensor]:
    return [empty_dense(x, x.dtype) for x in (gate, up) if x is not None]


def _gradients(
    grad_product: Tensor, gate: Tensor, up: Tensor | None, activation: str, gate_first: bool
) -> list[Tensor]:
    """The gradient of `gate`, and that of `up` if there is one."""
    gradients = _empty_gradients(grad_product, gate, up)
    launch_gated(gate, up, activation, gate_first, None, grad_product, gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation, ctx.gate_first = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad_product: Tensor) -> tuple[Tensor | None, ...]:
    gate, up = ctx.saved_tensors
    if torch.is_grad_enabled():
        formula = partial(reference.gated, activation=ctx.activation, gate_first=ctx.gate_first)
        return *naive_gradients(formula, (gate, up), [grad_product]), None, None
    gradients = _gradients_op(grad_product, gate, up, ctx.activation, ctx.gate_first)
    return gradients[0], None if up is None else gradients[1], None, None


_gradients_op = opaque("gated_backward", _gradients, _empty_gradients)
_gated_op = differentiable("gated", _product, _empty_product, _save, _backward)
