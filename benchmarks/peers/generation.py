"""Generating with PyTorch alone. Both forms take our generators' arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusedformer.benchmarks.peers.compiler import compiled
from fusedformer.benchmarks.peers.models import with_sdpa
from fusedformer.transformer.execution import device_of, precision
from fusedformer.transformer.generation.loop import Choose, extend
from fusedformer.transformer.graphs import Graphed
from fusedformer.transformer.models.encoder_decoder import subsequent_mask
from fusedformer.transformer.models.gpt import GPT

Generate = Callable[[Tensor, int], Tensor]
"""From a prompt, or source sentences, and a number of tokens to make."""

BOS = 1


def naive(model: Any, choose: Choose, *, tuned: bool, autocast: torch.dtype | None) -> Generate:
    """The whole context through the model for each token, as the tutorials do."""

    def text(prompt: Tensor, count: int) -> Tensor:
        def following(tokens: Tensor) -> Tensor:
            return choose(model(tokens[:, -model.config.block_size :])[0][:, -1])

        return extend(prompt, count, following, None, None)

    def translation(source: Tensor, count: int) -> Tensor:
        visible = (source != 0)[:, None]
        memory = model.encode(source, visible)

        def following(tokens: Tensor) -> Tensor:
            states = model.decode(
                memory, visible, tokens, subsequent_mask(tokens.size(1), tokens.device)
            )
            return choose(model.generator.proj(states[:, -1]))

        return extend(torch.full_like(source[:, :1], BOS), count, following, None, None)

    return _for_inference(text if isinstance(model, GPT) else translation, model, autocast)


def fixed_window(
    model: Any, choose: Choose, *, tuned: bool, autocast: torch.dtype | None
) -> Generate:
    """The context padded on the right to one shape, so that one compiled graph serves each step.

    Unless `tuned`, the same code runs uncompiled, to be checked.
    """
    model, device = with_sdpa(model), device_of(model)
    if tuned and autocast is not None:
        for module in model.modules():  # Spares it autocast's casts of the weights on every step.
            if hasattr(module, "joined") or isinstance(module, nn.Linear):
                module.to(autocast)

    def stepper(logits_at: Callable[..., Tensor]) -> Callable[..., Tensor]:
        run = compiled(logits_at, device) if tuned else logits_at
        graph = Graphed(lambda *inputs: choose(run(*inputs)), device, enabled=tuned)

        def following(tokens: Tensor, window: int, places: Tensor, *others: Tensor) -> Tensor:
            used = min(tokens.size(1), window)
            padded = functional.pad(tokens[:, -used:], (0, window - used))
            return graph(padded, places[used - 1 : used], *others)

        return following

    def text_logits(tokens: Tensor, place: Tensor) -> Any:
        return model(tokens)[0].index_select(1, place)[:, 0]

    def translation_logits(tokens: Tensor, place: Tensor, memory: Tensor, visible: Tensor) -> Any:
        states = model.decode(memory, visible, tokens, subsequent_mask(tokens.size(1), device))
        return model.generator.proj(states.index_select(1, place)[:, 0])

    step = stepper(text_logits if isinstance(model, GPT) else translation_logits)

    def text(prompt: Tensor, count: int) -> Tensor:
        window = model.config.block_size
        places = torch.arange(window, device=device)
        return extend(prompt, count, lambda tokens: step(tokens, window, places), None, None)

    def translation(source: Tensor, count: int) -> Tensor:
        visible, places = (source != 0)[:, None], torch.arange(count, device=device)
        others = places, model.encode(source, visible), visible
        start = torch.full_like(source[:, :1], BOS)
        return extend(start, count, lambda tokens: step(tokens, count, *others), None, None)

    return _for_inference(text if isinstance(model, GPT) else translation, model, autocast)


def _for_inference(generate: Generate, model: Any, autocast: torch.dtype | None) -> Generate:
    def call(start: Tensor, count: int) -> Tensor:
        with torch.no_grad(), precision(device_of(model), autocast):
            return generate(start, count)

    return call
