"""The family that generates with the two reference models."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.reference import BASE, LARGE_GPT, TINY_GPT, WORDS, build_model
from fusedformer.benchmarks.cases.training import GRAPHED
from fusedformer.benchmarks.cases.whole_model import TINY, Subject, sentences
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Case, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, Accuracy, Candidate, Family, Workload, ours
from fusedformer.benchmarks.peers import generation as peers
from fusedformer.benchmarks.peers.generation import BOS, Generate
from fusedformer.transformer.generation.loop import Choose
from fusedformer.transformer.generation.sampling import GREEDY, Sampling
from fusedformer.transformer.generation.text import TextGenerator
from fusedformer.transformer.generation.translation import Translator
from fusedformer.transformer.models.gpt import GPT

_CHECKED_STEPS = 4


@dataclass(kw_only=True)
class _Generation(Workload):
    """`Candidate.make` has the arguments of `_fused`."""

    subject: Subject
    choose: Choose
    prompt: Tensor
    checked_prompt: Tensor
    tokens: int
    whole_model: bool = True

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        model = self.subject.fresh().eval()
        generate = candidate.make(model, self.choose, tuned=True, autocast=self.subject.autocast)
        return functools.partial(generate, self.prompt, self.tokens)

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        if candidate.name == NAIVE:
            return None
        forms = (candidate.make, peers.naive)
        return self.subject.check(*(functools.partial(self._logits, form) for form in forms))

    def _logits(self, make: Callable[..., Generate], model: nn.Module) -> Tensor:
        """Of a few steps along fixed tokens."""
        seen: list[Tensor] = []

        def choose(logits: Tensor) -> Tensor:
            seen.append(logits.clone())
            rows, words = logits.shape
            return torch.full((rows, 1), len(seen) % words, device=logits.device)

        is_oracle = next(model.parameters()).dtype == torch.float64
        autocast = None if is_oracle else self.subject.autocast
        make(model, choose, tuned=False, autocast=autocast)(self.checked_prompt, _CHECKED_STEPS)
        return torch.stack(seen)


def _fused(model: Any, choose: Choose, *, tuned: bool, autocast: torch.dtype | None) -> Generate:
    if isinstance(model, GPT):
        return TextGenerator(model, choose, graphed=tuned, autocast=autocast)
    return functools.partial(Translator(model, choose, graphed=tuned, autocast=autocast), bos=BOS)


def _generate(case: Case, device: torch.device) -> Workload:
    batch, length, words, tokens = case.sizes("batch", "length", "vocabulary", "tokens")
    subject, text = Subject(case, device, build_model), case.word("model") == "gpt"
    source = sentences(batch, length, words, fill=1.0 if text else 0.75).to(device)
    fixed_window = "One graph over a fixed window; no KV cache."
    candidates = [
        ours("", _fused),
        Candidate(GRAPHED, peers.fixed_window, compiles=True, note=fixed_window),
        Candidate(NAIVE, peers.naive),
    ]
    note = f"{'Sampling' if text else 'Greedy decoding of'} {tokens} tokens a row."
    if text and length < tokens < 2000:
        note += " A slice of the 2,000 that the full suite generates."
    return _Generation(
        {"forward": Work(tokens=batch * tokens)},
        candidates,
        note,
        subject=subject,
        choose=Sampling() if text else GREEDY,
        prompt=source[:, :1] if text else source,
        # The GPT's checked steps cross the end of its window.
        checked_prompt=source[:, : max(1, length - 2)] if text else source,
        tokens=tokens,
    )


FAMILIES = [
    Family(
        "generation",
        "M4",
        "generating: tiny GPT, 2,000 tokens; 10.8M GPT, 256; Transformer-base, 32 sentences of 64",
        [Target(15.0, NAIVE, "forward", "wall"), Target(2.0, GRAPHED, "forward", "wall")],
        _generate,
        defaults=TINY_GPT | {"batch": 1, "tokens": 250},
        tiny=[model | TINY | {"tokens": 8} for model in (TINY_GPT, BASE)],
        standard=[{}, LARGE_GPT | {"batch": 1, "tokens": 256}, BASE | {"batch": 32, "tokens": 64}],
        full=[{"tokens": 2000}, BASE | {"batch": 7, "length": 45, "tokens": 51}],
        optional=["preset"],
        words=WORDS,
    )
]
