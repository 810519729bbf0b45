"""The output projection and its losses in naive PyTorch. These hold all the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float | None = None,
    softcap: float | None = None,
    z_loss: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy of `hidden @ weight.T + bias`, `[..., V]`, against class indices `[...]`."""
    logits, labels = _logits(hidden, weight, bias), target.reshape(-1).long()
    if logit_scale is not None:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if class_weight is not None:
        class_weight = class_weight.to(logits.dtype)
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
    loss = functional.cross_entropy(
        logits, labels, class_weight, label_smoothing=label_smoothing, **options
    )
    if z_loss is not None:
        # `nll_loss` weights, ignores and reduces the rows as `cross_entropy` has.
        penalty = z_loss * logits.logsumexp(-1, keepdim=True).square()
        loss = loss + functional.nll_loss(
            -penalty.expand_as(logits), labels, class_weight, **options
        )
    return loss.view(target.shape) if reduction == "none" else loss


def linear_smoothed_kl(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    padding_idx: int,
    smoothing: float,
    reduction: str = "sum",
) -> Tensor:
    """KL divergence of the softmax of the logits from a smoothed one-hot target.

    The target has `1 - smoothing` on the label, nothing on the padding class and an equal share on
    each of the other `V - 2`. Rows labelled `padding_idx` do not count.
    """
    log_probs = _logits(hidden, weight, bias).log_softmax(-1)
    labels = target.reshape(-1, 1).long()
    real = labels != padding_idx
    wanted = torch.full_like(log_probs, smoothing / max(weight.shape[0] - 2, 1))
    wanted.scatter_(1, labels, 1.0 - smoothing)
    wanted[:, padding_idx] = 0.0
    wanted = wanted * real
    # A class with no target mass costs nothing, even where its log-probability is -inf.
    log_probs = log_probs.masked_fill(wanted == 0.0, 0.0)
    losses = functional.kl_div(log_probs, wanted, reduction="none").sum(-1)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / real.sum() if reduction == "mean" else losses.sum()


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `[tokens, V]` logits in at least fp32: a sum over tokens overflows fp16."""
    logits = functional.linear(hidden, weight, bias).reshape(-1, weight.shape[0])
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
