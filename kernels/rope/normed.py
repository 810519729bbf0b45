"""`rms_norm_rope_qk`: the q/k norm of Qwen3 and Gemma 3, fused with the RoPE that follows it."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.norm.api import rms_norm
from fusedformer.kernels.reference.norm import norm
from fusedformer.kernels.reference.rope import rope
from fusedformer.kernels.rope.api import check_rotation, rope_qk
from fusedformer.kernels.rope.normed_kernel import launch_backward, launch_forward
from fusedformer.kernels.rope.rotation import describe_angles
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.arguments import check_operand
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.op import differentiable, naive_gradients, opaque
from fusedformer.kernels.runtime.plans.cache import planned

_WIDEST_HEAD = 1024
_MOST_ROWS = 2**30  # The kernels number them in 32 bits.


@planned
def rms_norm_rope_qk(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    per_feature: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope_qk` of the `rms_norm` of each head of `q` and `k`, which keep their dtypes.

    It is one launch for `[B, H, L, D]` heads whose two halves turn against each other by fixed
    tables, and otherwise three.
    """
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        check_rotation(name, x, cos, sin, None, per_feature)
        check_operand(f"{name}_weight", weight, x.shape[-1:], x.device)
    turned = cos.shape[-1] * (1 if per_feature else 2)
    learned = torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)
    if _fits(q, turned) and _fits(k, turned) and eps >= 0.0 and not (interleaved or learned):
        options = (per_feature, float(eps), float(weight_offset))
        return _op(q, k, q_weight, k_weight, cos, sin, *options)
    q, k = (
        rms_norm(x, x.shape[-1], weight, eps, weight_offset=weight_offset, out_dtype=x.dtype)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return rope_qk(q, k, cos, sin, interleaved=interleaved, per_feature=per_feature)


def _fits(x: Tensor, turned: int) -> bool:
    whole_heads = x.ndim == 4 and x.shape[3] == turned <= _WIDEST_HEAD
    return uses_kernels(x) and whole_heads and 0 < x.numel() // turned < _MOST_ROWS


def _forward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    per_feature: bool,
    eps: float,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    angles = describe_angles(RopeTables(cos, sin), per_feature)
    q, k = launch_forward((q, k), (q_weight, k_weight), angles, eps, weight_offset)
    return q, k


def _gradients(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    per_feature: bool,
    eps: float,
    weight_offset: float,
    grad_q: Tensor,
    grad_k: Tensor,
) -> list[Tensor]:
    angles = describe_angles(RopeTables(cos, sin), per_feature)
    weights = (q_weight, k_weight)
    return launch_backward((grad_q, grad_k), (q, k), weights, angles, eps, weight_offset)


def _empty_gradients(q: Tensor, k: Tensor, *rest: Any) -> list[Tensor]:
    return [torch.empty_like(q), torch.empty_like(k), *(w.new_empty(w.shape) for w in rest[:2])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, cos, sin = ctx.saved_tensors
    per_feature, eps, offset = ctx.options

    def formula(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> list[Tensor]:
        pairs = ((q, q_weight), (k, k_weight))
        normed = (norm(x, w, eps=eps, kind="rms", weight_offset=offset) for x, w in pairs)
        return [rope(x, cos, sin, per_feature=per_feature) for x in normed]

    if torch.is_grad_enabled():
        return *naive_gradients(formula, inputs, (grad_q, grad_k)), *[None] * 5
    return *_gradients_op(*inputs, cos, sin, *ctx.options, grad_q, grad_k), *[None] * 5


_gradients_op: Any = opaque("rms_norm_rope_backward", _gradients, _empty_gradients)
_op = differentiable(
    "rms_norm_rope",
    _forward,
    lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)),
    _save,
    _backward,
)
