"""Continuing text with the GPT."""

from typing import cast

import torch
from torch import Tensor

from fusedformer.transformer.execution import device_of, evaluating, precision
from fusedformer.transformer.fused import gpt
from fusedformer.transformer.fused.linears import PreparedLinears
from fusedformer.transformer.fused.plain import require_plain
from fusedformer.transformer.generation.cache import KVCache
from fusedformer.transformer.generation.loop import Choose, Workspace, check_tokens, extend
from fusedformer.transformer.generation.sampling import Sampling
from fusedformer.transformer.graphs import Graphed
from fusedformer.transformer.models.gpt import GPT, Block, MultiHeadAttention


class TextGenerator:
    """`GPT.generate` with a KV cache and CUDA graphs. Keep it: later calls reuse the graphs.

    Each step has the logits of the naive model in eval mode. Past `block_size` that model numbers
    its context from 0 again, which changes every key, so those steps run the whole window.

    Args:
        model: Swapped or not. Each call reads its present weights.
        sampling: A `Sampling`, by default at temperature 1, or any function from logits `[B, V]`
            to tokens `[B, 1]` that does not wait for the device.
        graphed: On CUDA, replay each step as a graph.
        autocast: The dtype of the GEMMs and the cache, if not the model's.
    """

    def __init__(
        self,
        model: GPT,
        sampling: Choose | None = None,
        *,
        graphed: bool = True,
        autocast: torch.dtype | None = None,
    ) -> None:
        require_plain(model, GPT)
        self.model, self.graphed, self.autocast = model, graphed, autocast
        self.sampling = sampling or Sampling()
        self._workspace: Workspace[_Steps] = Workspace(model, autocast)

    def __call__(
        self, prompt: Tensor, max_new_tokens: int, *, eos: int | None = None, pad: int | None = None
    ) -> Tensor:
        """Return `prompt`, `[B, T]`, followed by up to `max_new_tokens` more tokens a row.

        With `eos`, a row ends at the first that it generates and is filled up with `pad` (by
        default `eos`), and the result is as long as its longest row.
        """
        model, device = self.model, device_of(self.model)
        require_plain(model, GPT)
        check_tokens("prompt", prompt, model.config.vocab_size)
        with evaluating(model), precision(device, self.autocast):
            steps = self._workspace.state(
                (len(prompt), self.sampling, self.graphed),
                [*gpt.linear_groups(model), (model.lm_head,)],
                lambda linears: _Steps(self, linears, len(prompt)),
            )

            def following(tokens: Tensor) -> Tensor:
                length = tokens.size(1)
                if length > model.config.block_size:
                    return steps.window(tokens[:, -model.config.block_size :])
                if length == prompt.size(1) and length > 1:
                    return steps.prefill(tokens)
                return steps.cached(tokens[:, -1:], steps.cache.span(length - 1))

            return extend(prompt.to(device), max_new_tokens, following, eos, pad)


class _Steps:
    """The three ways from a context to its next token, for one batch size."""

    def __init__(self, owner: TextGenerator, linears: PreparedLinears, batch: int) -> None:
        model, config, device = owner.model, owner.model.config, device_of(owner.model)
        self._model, self._linears, self._choose = model, linears, owner.sampling
        heads = gpt.heads_of(cast(Block, model.blocks[0]).sa)
        self.cache = KVCache(
            (len(model.blocks), batch, config.block_size, len(heads), config.head_size),
            owner.autocast or model.lm_head.weight.dtype,
            device,
            heads[0].rotary,
        )
        self.cached = Graphed(self._cached, device, enabled=owner.graphed)
        self.window = Graphed(self._window, device, enabled=owner.graphed)

    def prefill(self, tokens: Tensor) -> Tensor:
        def attend(layer: int, module: MultiHeadAttention, x: Tensor) -> Tensor:
            qkv = self._linears.joined(x, gpt.projections(module))
            self.cache.fill(layer, qkv)
            return gpt.causal_attention(module, qkv, gpt.heads_of(module)[0].scale)

        return self._next(tokens, attend)

    def _cached(self, token: Tensor, span: Tensor) -> Tensor:
        def attend(layer: int, module: MultiHeadAttention, x: Tensor) -> Tensor:
            qkv = self._linears.joined(x, gpt.projections(module))
            return self.cache.attend(layer, qkv, span, gpt.heads_of(module)[0].scale)

        return self._next(token, attend, span[0, :1])

    def _window(self, tokens: Tensor) -> Tensor:
        return self._next(tokens, gpt.self_attention(self._linears))

    def _next(self, tokens: Tensor, attend: gpt.Attend, positions: Tensor | None = None) -> Tensor:
        states = gpt.states(self._model, tokens, attend, self._linears, positions)
        return self._choose(self._linears.joined(states[:, -1], (self._model.lm_head,)))
