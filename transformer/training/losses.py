"""Each reference model's training loss as a module: naive, fused and, for sentences, packed.

All return the mean over the tokens that count, as a scalar on the device. The naive ones call the
model, so they also run a swapped, compiled or pasted one. The fused ones read the weights of one of
our two models, swapped or not, and never hold all the logits.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.loss.api import linear_cross_entropy, linear_smoothed_kl
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.transformer.fused import encoder_decoder, gpt
from fusedformer.transformer.fused.encoder_decoder import Layout, Packed, Padded
from fusedformer.transformer.fused.linears import PreparedLinears
from fusedformer.transformer.fused.plain import require_plain
from fusedformer.transformer.models.encoder_decoder import EncoderDecoder, subsequent_mask
from fusedformer.transformer.models.gpt import GPT
from fusedformer.transformer.training.packing import PackedBatch


class NaiveTextLoss(nn.Module):
    """The GPT's own cross-entropy, from `tokens` and `targets`, both `[B, T]`."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return cast(Tensor, self.model(tokens, targets)[1])


class FusedTextLoss(NaiveTextLoss):
    """`NaiveTextLoss` on the fused kernels."""

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        model = self.model
        require_plain(model, GPT)
        linears = PreparedLinears(gpt.linear_groups(model), autocast_dtype(tokens))
        states = gpt.states(model, tokens, gpt.self_attention(linears), linears)
        return linear_cross_entropy(states, model.lm_head.weight, targets, model.lm_head.bias)


class _TranslationLoss(nn.Module):
    def __init__(self, model: EncoderDecoder, pad: int = 0, smoothing: float = 0.1) -> None:
        super().__init__()
        self.model, self.pad, self.smoothing = model, pad, smoothing

    def _masks(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        earlier = subsequent_mask(target.size(1), target.device)
        return (source != self.pad)[:, None], (target != self.pad)[:, None] & earlier

    def _fused(
        self, source: Tensor, target: Tensor, labels: Tensor, layouts: tuple[Layout, Layout, Layout]
    ) -> Tensor:
        """From the embedded sides, and the layouts of encoder, decoder and cross-attention."""
        model, (encoder, decoder, cross) = self.model, layouts
        linears = PreparedLinears(encoder_decoder.linear_groups(model), autocast_dtype(source))
        memory = encoder_decoder.encode(model, source, encoder, linears)
        own = encoder_decoder.self_attention(decoder, linears)
        other = encoder_decoder.cross_attention(memory, cross, linears)
        return linear_smoothed_kl(
            encoder_decoder.decode(model, target, own, other, linears),
            model.generator.proj.weight,
            labels,
            model.generator.proj.bias,
            padding_idx=self.pad,
            smoothing=self.smoothing,
            reduction="mean",
        )


class NaiveTranslationLoss(_TranslationLoss):
    """KL divergence from the smoothed labels, for `source` `[B, S]` and `target` `[B, L + 1]`.

    The decoder reads `target[:, :-1]` and is to predict `target[:, 1:]`. The smoothed label has
    `1 - smoothing` on the right class, nothing on `pad`, and equal shares on the rest.
    """

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        target, labels = target[:, :-1], target[:, 1:, None]
        log_probs = self.model.generator(self.model(source, target, *self._masks(source, target)))
        dtype = torch.promote_types(log_probs.dtype, torch.float32)
        wanted = torch.full_like(log_probs, self.smoothing / (log_probs.size(-1) - 2), dtype=dtype)
        wanted.scatter_(-1, labels, 1 - self.smoothing)
        wanted[..., self.pad].zero_()
        wanted.masked_fill_(labels == self.pad, 0.0)
        return F.kl_div(log_probs.to(dtype), wanted, reduction="sum") / (labels != self.pad).sum()


class FusedTranslationLoss(_TranslationLoss):
    """`NaiveTranslationLoss` on the fused kernels, padding included. It may be anywhere."""

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        require_plain(self.model, EncoderDecoder)
        target, labels = target[:, :-1], target[:, 1:]
        over_source, over_target = (Padded(mask).prepared() for mask in self._masks(source, target))
        return self._fused(
            encoder_decoder.embed(self.model.source_embed, source),
            encoder_decoder.embed(self.model.target_embed, target),
            labels,
            (over_source, over_target, over_source),
        )


class PackedTranslationLoss(_TranslationLoss):
    """`NaiveTranslationLoss` with no work on padding: call it with `*pack(source, target)`."""

    def forward(self, *fields: Tensor | int) -> Tensor:
        model, batch = self.model, PackedBatch._make(fields)
        require_plain(model, EncoderDecoder)
        encoder_decoder.check_length(model.source_embed, batch.longest)
        sources, targets = batch.source_starts, batch.target_starts
        return self._fused(
            encoder_decoder.embed(model.source_embed, batch.source, batch.source_positions),
            encoder_decoder.embed(model.target_embed, batch.target, batch.target_positions),
            batch.labels,
            (
                Packed(sources, sources, batch.longest),
                Packed(targets, targets, batch.longest, causal=True),
                Packed(targets, sources, batch.longest),
            ),
        )
