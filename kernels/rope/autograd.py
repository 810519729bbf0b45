"""RoPE as PyTorch ops. It is linear in `x`, so derivatives of every order run the same kernel."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.reference import rope as reference
from fusedformer.kernels.rope.kernel import rotate_all
from fusedformer.kernels.rope.rotation import describe_angles
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.op import differentiable, naive_gradients


def _rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    per_feature: bool,
    inverse: bool,
) -> Tensor:
    angles = describe_angles(RopeTables(cos, sin, interleaved), per_feature)
    return rotate_all((x,), angles, positions, inverse)[0]


def _rope_qk(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    per_feature: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    angles = describe_angles(RopeTables(cos, sin, interleaved), per_feature)
    q, k = rotate_all((q, k), angles, positions, inverse)
    return q, k


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, cos, sin, positions, ctx.interleaved, ctx.per_feature, ctx.inverse = inputs
    # Only learned tables need the inputs again.
    learned = cos.requires_grad or sin.requires_grad
    ctx.save_for_backward(cos, sin, positions, *(tensors if learned else ()))
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    cos, sin, positions, *tensors = ctx.saved_tensors
    options = (cos, sin, positions, ctx.interleaved, ctx.per_feature, not ctx.inverse)
    wanted = [g if need else None for g, need in zip(gradients, ctx.needs_input_grad, strict=False)]
    turned: tuple[Tensor | None, ...]
    if len(wanted) == 2 and wanted[0] is not None and wanted[1] is not None:
        turned = rope_qk_op(wanted[0], wanted[1], *options)
    else:
        turned = tuple(None if g is None else rope_op(g, *options) for g in wanted)
    if not tensors or all(g is None for g in gradients):
        return *turned, None, None, None, None, None, None

    def formula(cos: Tensor, sin: Tensor) -> list[Tensor]:
        layout = {"interleaved": ctx.interleaved, "per_feature": ctx.per_feature}
        sin = reference.inverse_sin(sin, **layout) if ctx.inverse else sin
        return [reference.rope(x, cos, sin, positions=positions, **layout) for x in tensors]

    again = torch.is_grad_enabled()
    with torch.enable_grad():
        found = naive_gradients(formula, (cos, sin), gradients)
    tables = [g if again or g is None else g.detach() for g in found]
    return *turned, *tables, None, None, None, None


rope_op = differentiable("rope", _rope, lambda x, *_: torch.empty_like(x), _save, _backward)
rope_qk_op = differentiable(
    "rope_qk",
    _rope_qk,
    lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)),
    _save,
    _backward,
)
