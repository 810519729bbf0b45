"""The reference models as an expert would speed them up with PyTorch alone."""

import math
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusedformer.transformer.models.encoder_decoder import MultiHeadedAttention
from fusedformer.transformer.models.gpt import Block, Head, MultiHeadAttention
from fusedformer.transformer.training.losses import NaiveTranslationLoss

M = TypeVar("M", bound=nn.Module)


class _JoinedHeads(nn.Module):
    """One GEMM for all heads' k, q and v, then SDPA. The weights keep their order."""

    def __init__(self, original: MultiHeadAttention) -> None:
        super().__init__()
        first = cast(Head, original.heads[0])
        self.joined = nn.Parameter(torch.cat(list(original.heads.parameters())).detach())
        self.proj, self.dropout = original.proj, original.dropout
        self.heads, self.scale, self.p = len(original.heads), first.scale, first.dropout.p
        self.training = original.training

    def forward(self, x: Tensor) -> Tensor:
        joined = functional.linear(x, self.joined).unflatten(-1, (self.heads, 3, -1))
        k, q, v = (part.transpose(1, 2) for part in joined.unbind(3))
        p = self.p * self.training
        out = functional.scaled_dot_product_attention(q, k, v, None, p, True, scale=self.scale)
        result: Tensor = self.dropout(self.proj(out.transpose(1, 2).flatten(2)))
        return result


class _SdpaAttention(MultiHeadedAttention):
    """With padding on the right, causal attention needs no mask for the rows that count."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        q, k, v = (
            linear(x).unflatten(-1, (self.h, self.d_k)).transpose(1, 2)
            for linear, x in zip(self.linears, (query, key, value), strict=False)
        )
        causal = mask is not None and mask.size(1) > 1
        visible = None if mask is None or causal else mask[:, None]
        p = self.dropout.p * self.training
        out = functional.scaled_dot_product_attention(q, k, v, visible, p, causal)
        result: Tensor = self.linears[3](out.transpose(1, 2).flatten(2))
        return result


def with_sdpa(model: M) -> M:
    """`model`, its attention changed in place."""
    for module in list(model.modules()):
        if isinstance(module, Block):
            module.add_module("sa", _JoinedHeads(module.sa))
        elif isinstance(module, MultiHeadedAttention):
            module.__class__ = _SdpaAttention
    return model


class ClosedFormTranslationLoss(NaiveTranslationLoss):
    """The same divergence without the smoothed labels as a tensor, which a compiler can fuse."""

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        target, labels = target[:, :-1], target[:, 1:]
        states = self.model(source, target, *self._masks(source, target))
        log_probs = self.model.generator(states).float()
        right, others = 1 - self.smoothing, self.smoothing / (log_probs.size(-1) - 2)
        at_label = log_probs.gather(-1, labels[..., None])[..., 0]
        elsewhere = log_probs.sum(-1) - at_label - log_probs[..., self.pad]
        entropy = right * math.log(right) + self.smoothing * math.log(others)
        real = labels != self.pad
        loss: Tensor = ((entropy - right * at_label - others * elsewhere) * real).sum() / real.sum()
        return loss
