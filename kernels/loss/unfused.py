"""The loss's three kernels in PyTorch, for chunks on a device that does not run Triton."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels.loss.objective import Objective


def softmax_loss(
    logits: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    losses: Tensor,
    row_scales: Tensor | None,
    objective: Objective,
    with_gradient: bool,
) -> None:
    """See `softmax.launch_softmax_loss`."""
    on, off, constant = objective.distribution(logits.shape[1])
    ignored = (target == objective.ignored)[:, None]
    label = target[:, None].long().masked_fill(ignored, 0)
    weights = losses.new_ones(logits.shape[1]) if class_weight is None else class_weight
    shares, extra_share = off * weights, (on - off) * weights[label]

    z = _transformed(logits.to(losses.dtype), bias, objective)
    log_probs = z.log_softmax(1)
    loss = constant - extra_share * log_probs.gather(1, label)
    if objective.divergence:
        shares[objective.ignored] = 0.0
        log_probs[:, objective.ignored].clamp_(min=torch.finfo(z.dtype).min)  # 0 * -inf is NaN.
    if off:
        loss.addmm_(log_probs, shares[:, None], alpha=-1)
    mass = extra_share + shares.sum()
    if objective.z_loss is not None:
        lse = z.amax(1, keepdim=True) - log_probs.amax(1, keepdim=True)
        loss += objective.z_loss * weights[label] * lse * lse
        mass += 2 * objective.z_loss * weights[label] * lse
    losses.copy_(loss.masked_fill_(ignored, 0.0)[:, 0])
    if not with_gradient:
        return

    gradient = log_probs.exp_().mul_(mass).sub_(shares).scatter_add_(1, label, -extra_share)
    if objective.softcap is not None:
        gradient *= z.div_(objective.softcap).square_().neg_().add_(1.0)
    scale = torch.full_like(losses, objective.gradient_scale)
    if row_scales is not None:
        scale *= row_scales
    torch.mul(gradient, scale[:, None].masked_fill_(ignored, 0.0), out=logits)


def _transformed(z: Tensor, bias: Tensor | None, objective: Objective) -> Tensor:
    """Bias, scale and cap `z` in place."""
    if bias is not None:
        z += bias
    if objective.logit_scale is not None:
        z *= objective.logit_scale
    if objective.softcap is not None:
        z.div_(objective.softcap).tanh_().mul_(objective.softcap)
    return z


def reduce(
    losses: Tensor,
    class_weight: Tensor | None,
    target: Tensor,
    loss: Tensor,
    factor: Tensor,
    ignored: int,
    mean: bool,
) -> None:
    """See `reduction.launch_reduce`."""
    divisor = losses.new_ones(())
    if mean:
        counted = target != ignored
        weights = counted if class_weight is None else class_weight[target * counted] * counted
        divisor = weights.sum(dtype=losses.dtype)
    loss.copy_(losses.sum() / divisor)
    factor.copy_(divisor.where(divisor != 0.0, 1.0).reciprocal())


def scale(
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    upstream: Tensor,
    factor: Tensor,
    by: float,
) -> None:
    """See `reduction.launch_scale`."""
    for source, result in zip(sources, results, strict=True):
        torch.mul(source, upstream * factor * by, out=result)
