"""Translating with the encoder-decoder."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedformer.kernels.attention.masks import PreparedMask
from fusedformer.transformer.execution import device_of, evaluating, precision
from fusedformer.transformer.fused import encoder_decoder as wiring
from fusedformer.transformer.fused.linears import PreparedLinears
from fusedformer.transformer.fused.plain import require_plain
from fusedformer.transformer.generation.cache import KVCache
from fusedformer.transformer.generation.loop import Choose, Workspace, check_tokens, extend
from fusedformer.transformer.generation.sampling import GREEDY
from fusedformer.transformer.graphs import Graphed, bucket
from fusedformer.transformer.models.encoder_decoder import (
    DecoderLayer,
    Embeddings,
    EncoderDecoder,
    MultiHeadedAttention,
)


class Translator:
    """Decodes with a KV cache and CUDA graphs. Keep it: later calls reuse the graphs.

    Each step has the logits of the naive model in eval mode. The encoder, and the keys and values
    of cross-attention, run once a call. The options are `TextGenerator`'s, but greedy by default.
    """

    def __init__(
        self,
        model: EncoderDecoder,
        sampling: Choose = GREEDY,
        *,
        graphed: bool = True,
        autocast: torch.dtype | None = None,
    ) -> None:
        require_plain(model, EncoderDecoder)
        self.model, self.sampling, self.graphed, self.autocast = model, sampling, graphed, autocast
        self._workspace: Workspace[_Steps] = Workspace(model, autocast)

    def __call__(
        self, source: Tensor, max_new_tokens: int, *, bos: int, eos: int | None = None, pad: int = 0
    ) -> Tensor:
        """Return `bos`, followed by up to `max_new_tokens` tokens, for each row of `source`.

        `source` is `[B, S]`, and its `pad` tokens are hidden. With `eos`, a row ends at its first
        and is filled up with `pad`, and the result is as long as its longest row.
        """
        model, device = self.model, device_of(self.model)
        require_plain(model, EncoderDecoder)
        words = cast(Embeddings, model.source_embed[0]).lut.num_embeddings
        check_tokens("source", source, words)
        check_tokens("pad", torch.tensor([[pad]], device="cpu"), words)
        check_tokens("bos", torch.tensor([[bos]], device="cpu"), model.generator.proj.out_features)
        if not source.is_meta and (source == pad).all(dim=1).any():
            raise ValueError(f"Expected a token in each row of source, got only padding ({pad}).")
        wiring.check_length(model.source_embed, source.size(1))
        wiring.check_length(model.target_embed, max_new_tokens)
        # Rounding up lets one graph serve many lengths, where the table of sinusoids has room.
        length = bucket(source.size(1), 16) if source.size(1) <= 4096 else source.size(1)
        shape = (len(source), length, bucket(max_new_tokens, 64))
        source = F.pad(source.to(device, torch.int64), (0, length - source.size(1)), value=pad)
        with evaluating(model), precision(device, self.autocast):
            steps = self._workspace.state(
                (shape, self.sampling, self.graphed),
                [*wiring.linear_groups(model), (model.generator.proj,)],
                lambda linears: _Steps(self, linears, *shape),
            )
            steps.encode(source, pad)

            def following(tokens: Tensor) -> Tensor:
                return steps.decode(tokens[:, -1:], steps.cache.span(tokens.size(1) - 1))

            start = source.new_full((len(source), 1), bos)
            return extend(start, max_new_tokens, following, eos, pad)


def _layout(visible: Tensor) -> wiring.Padded:
    return wiring.Padded(visible[:, None], blind_rows=False).prepared()


class _Steps:
    """The buffers and graphs for one batch size, source length and cache capacity."""

    def __init__(
        self, owner: Translator, linears: PreparedLinears, batch: int, length: int, capacity: int
    ) -> None:
        model, device = owner.model, device_of(owner.model)
        self._model, self._linears, self._choose = model, linears, owner.sampling
        layers = len(model.decoder.layers)
        first = cast(MultiHeadedAttention, cast(DecoderLayer, model.decoder.layers[0]).self_attn)
        dtype = owner.autocast or model.generator.proj.weight.dtype
        shape = (layers, batch, capacity, first.h, first.d_k)
        self.cache = KVCache(shape, dtype, device, first.rotary)
        self._memory = torch.empty(
            (2 * layers, batch, length, first.h * first.d_k), dtype=dtype, device=device
        )
        self._over_source = _layout(torch.ones((batch, length), dtype=torch.bool, device=device))
        self.encode = Graphed(self._encode, device, enabled=owner.graphed)
        self.decode = Graphed(self._decode, device, enabled=owner.graphed)

    def _encode(self, source: Tensor, pad: int) -> Tensor:
        # The graph of `decode` holds the addresses of the mask's tensors.
        masks = (
            cast(PreparedMask, each.mask) for each in (self._over_source, _layout(source != pad))
        )
        for kept, new in zip(*masks, strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(cast(Tensor, new))
        x = wiring.embed(self._model.source_embed, source)
        memory = wiring.encode(self._model, x, self._over_source, self._linears)
        return torch.stack(memory, out=self._memory)

    def _decode(self, token: Tensor, span: Tensor) -> Tensor:
        model, linears = self._model, self._linears

        def own(layer: int, module: MultiHeadedAttention, x: Tensor) -> Tensor:
            return self.cache.attend(layer, linears.joined(x, wiring.projections(module)[:3]), span)

        cross = wiring.cross_attention(self._memory.unbind(), self._over_source, linears)
        x = wiring.embed(model.target_embed, token, span[0, :1])
        states = wiring.decode(model, x, own, cross, linears)
        return self._choose(linears.joined(states[:, -1], (model.generator.proj,)))
