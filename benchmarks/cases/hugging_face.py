"""The family that trains models of the Transformers library after `swap`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases import architectures
from fusedformer.benchmarks.cases.architectures import with_eager_attention
from fusedformer.benchmarks.cases.whole_model import (
    MODEL_DTYPES,
    TINY,
    Subject,
    sentences,
    swapped,
)
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Case, Options, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, Accuracy, Candidate, Family, Workload, ours
from fusedformer.transformer.training.steps import TrainingStep, text_optimizer

DEFAULT = "Transformers default"
_MODELS = ("gpt2", "bert", "t5", "llama")
_PADDED = ("bert", "t5")
_LONGEST_CHECKED = 300  # The oracle keeps every layer's scores in float64.


class _Objective(nn.Module):
    """Predict the real tokens of a batch that is padded with 0."""

    def __init__(self, model: nn.Module, padded: bool, field: str = "loss") -> None:
        super().__init__()
        self.model, self.padded, self.field = model, padded, field

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).long() if self.padded else None
        outputs = self.model(
            tokens, attention_mask=mask, labels=tokens.masked_fill(tokens == 0, -100)
        )
        result: Tensor = outputs[self.field]
        return result


@dataclass(kw_only=True)
class _FineTuning(Workload):
    """`Candidate.make` takes a model and returns it, changed."""

    subject: Subject
    padded: bool
    tokens: Tensor
    checked_tokens: Tensor
    whole_model: bool = True

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        loss = _Objective(candidate.make(self.subject.fresh()), self.padded)
        optimizer = text_optimizer(loss, lr=1e-4)
        train = TrainingStep(loss, optimizer, graphed=False, autocast=self.subject.autocast)
        return functools.partial(train, self.tokens)

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        if candidate.name == NAIVE:
            return None
        forms = (candidate.make, with_eager_attention)
        return self.subject.check(*(functools.partial(self._logits, form) for form in forms))

    def _logits(self, change: Callable[[Any], Any], model: nn.Module) -> Tensor:
        tokens = self.checked_tokens.to(self.subject.device)
        logits: Tensor = _Objective(change(model), self.padded, "logits")(tokens)
        return logits[tokens != 0]


def _train(case: Case, device: torch.device) -> Workload:
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    subject = Subject(case, device, functools.partial(architectures.build_model, use_cache=False))
    padded = case.word("model") in _PADDED
    fill = 0.75 if padded else 1.0
    tokens = sentences(batch, length, words, fill)
    candidates = [
        ours("", swapped),
        Candidate(DEFAULT, lambda model: model),
        Candidate(NAIVE, with_eager_attention),
    ]
    note = "Forward, backward and a fused AdamW update, all eager. Naive is their eager attention."
    note += " Real lengths are uniform in [L/2, L]." * padded
    return _FineTuning(
        {"training": Work(tokens=int(torch.count_nonzero(tokens)))},
        candidates,
        note,
        subject=subject,
        padded=padded,
        tokens=tokens,
        checked_tokens=sentences(2, min(length, _LONGEST_CHECKED), words, fill),
    )


_GPT2: Options = {"model": "gpt2", "layers": 12, "width": 768, "heads": 12, "vocabulary": 50257}
_T5_SMALL: Options = {"model": "t5", "layers": 6, "width": 512, "heads": 8, "vocabulary": 32128}

FAMILIES = [
    Family(
        "transformers",
        "M5",
        "GPT-2, BERT, T5 and a small Llama from Transformers, training after swap",
        [Target(1.3, DEFAULT, metric="wall"), Target(1.0, DEFAULT, metric="wall")],
        _train,
        defaults=_GPT2 | {"batch": 8, "length": 1024, "dtype": "bf16"},
        tiny=[TINY | {"model": model} for model in _MODELS],
        standard=[
            {},
            {"model": "bert", "vocabulary": 30522, "batch": 32, "length": 512},
            _T5_SMALL | {"batch": 16, "length": 512},
            {"model": "llama", "vocabulary": 32000, "batch": 8, "length": 2048},
        ],
        full=[
            {"model": model, "batch": batch, "length": length}
            for model in _MODELS
            for batch, length in ((1, 128), (11, 437))
        ],
        words={"model": _MODELS, "dtype": MODEL_DTYPES},
        needs="transformers",
    )
]
