"""Generating with the two reference models: M4."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.training import GRAPHED
from fusedformer.benchmarks.cases.whole_model import (
    BASE,
    FOR_THE_CPU,
    LARGE_GPT,
    TINY_GPT,
    WORDS,
    reference_model,
    sentences,
)
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Role, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Candidate, Check, Family, Workload
from fusedformer.benchmarks.core.timing import Step
from fusedformer.benchmarks.peers import generation as peers
from fusedformer.benchmarks.peers.generation import BOS, Generate
from fusedformer.transformer.generation.loop import Choose
from fusedformer.transformer.generation.sampling import GREEDY, Sampling
from fusedformer.transformer.generation.text import TextGenerator
from fusedformer.transformer.generation.translation import Translator
from fusedformer.transformer.models.gpt import GPT

_CHECKED_STEPS = 4


def _ours(model: Any, choose: Choose, *, tuned: bool, autocast: torch.dtype | None) -> Generate:
    if isinstance(model, GPT):
        return TextGenerator(model, choose, graphed=tuned, autocast=autocast)
    return functools.partial(Translator(model, choose, graphed=tuned, autocast=autocast), bos=BOS)


def _generate(case: Case, device: Device) -> Workload:
    batch, length, words, tokens = case.sizes("batch", "length", "vocabulary", "tokens")
    subject, text = reference_model(case, device), case.word("model") == "gpt"
    source = sentences(batch, length, words, fill=1.0 if text else 0.75).to(device.torch_device)
    prompt = source[:, :1] if text else source

    def forced_logits(make: Callable[..., Generate], model: nn.Module) -> Tensor:
        """Of a few steps along fixed tokens. The GPT's cross the end of its window."""
        seen: list[Tensor] = []

        def choose(logits: Tensor) -> Tensor:
            seen.append(logits.clone())
            return torch.full((len(logits), 1), len(seen) % words, device=logits.device)

        autocast = subject.autocast if next(model.parameters()).dtype == torch.float32 else None
        start = source[:, : max(1, length - 2)] if text else source
        make(model, choose, tuned=False, autocast=autocast)(start, _CHECKED_STEPS)
        return torch.stack(seen)

    def candidate(name: str, make: Callable[..., Generate], note: str = "") -> Candidate:
        def start(_: Stage) -> Step:
            choose = Sampling() if text else GREEDY
            generate = make(subject.fresh().eval(), choose, tuned=True, autocast=subject.autocast)
            return lambda _: generate(prompt, tokens)

        def check(_: Stage) -> Check:
            forms = (functools.partial(forced_logits, each) for each in (make, peers.naive))
            return subject.check(*forms)

        role: Role = "ours" if name == OURS else "peer"
        return Candidate(
            name, role, start, None if name == NAIVE else check, name == GRAPHED, note=note
        )

    candidates = [
        candidate(OURS, _ours),
        candidate(GRAPHED, peers.fixed_window, "One graph over a fixed window; no KV cache."),
        candidate(NAIVE, peers.naive),
    ]
    note = f"{'Sampling' if text else 'Greedy decoding of'} {tokens} tokens a row."
    if text and length < tokens < 2000:
        note += " A slice of the 2,000 that the full suite generates."
    work: dict[Stage, Work] = {"forward": Work(tokens=batch * tokens)}
    return Workload(work, candidates, whole_model=True, note=note)


FAMILIES = [
    Family(
        "M4",
        "generation",
        "generating: tiny GPT, 2,000 tokens; 10.8M GPT, 256; Transformer-base, 32 sentences of 64",
        [Target(15.0, NAIVE, "forward", "wall"), Target(2.0, GRAPHED, "forward", "wall")],
        _generate,
        defaults={**TINY_GPT, "batch": 1, "tokens": 250},
        standard=[
            {},
            {**LARGE_GPT, "batch": 1, "tokens": 256},
            {**BASE, "batch": 32, "tokens": 64},
        ],
        full=[{"tokens": 2000}, {**BASE, "batch": 7, "length": 45, "tokens": 51}],
        tiny=[{**model, **FOR_THE_CPU, "tokens": 8} for model in (TINY_GPT, BASE)],
        words=WORDS,
    )
]
