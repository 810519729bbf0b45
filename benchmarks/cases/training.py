"""The families that train the two reference models."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.reference import (
    BASE,
    BATCHES,
    LARGE_GPT,
    TINY_GPT,
    WORDS,
    Batch,
    TrainingData,
    build_model,
    draw_batches,
)
from fusedformer.benchmarks.cases.whole_model import TINY, Subject, swapped
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Case, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, Accuracy, Candidate, Family, Workload, ours
from fusedformer.benchmarks.peers.compiler import compiled
from fusedformer.benchmarks.peers.models import ClosedFormTranslationLoss, with_sdpa
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.packing import pack
from fusedformer.transformer.training.recipe import PRESETS
from fusedformer.transformer.training.steps import (
    EvaluationStep,
    TrainingStep,
    text_optimizer,
    translation_optimizer,
)

COMPILED, GRAPHED = "compile + SDPA", "compile + SDPA + graphs"
_CHECKED_SAMPLES = 4


@dataclass(kw_only=True)
class _Training(Workload):
    """`Candidate.make` takes a model and returns its loss."""

    subject: Subject
    data: TrainingData
    steps: int = 1
    evaluations: int = 0
    whole_model: bool = True

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        model = self.subject.fresh()
        loss = candidate.make(model)
        arrange = functools.partial(_arranged, loss)
        if candidate.compiles:
            loss = compiled(loss, self.subject.device)
        optimizer = (text_optimizer if self.data.text else translation_optimizer)(model)
        options: dict[str, Any] = {"graphed": candidate.graphed, "autocast": self.subject.autocast}
        train, evaluate = TrainingStep(loss, optimizer, **options), EvaluationStep(loss, **options)
        loader = itertools.cycle(self.data.batches)

        def step() -> None:
            for batch in itertools.islice(loader, self.steps):
                train(*arrange(batch))
            held_out = list(itertools.islice(loader, self.evaluations))
            if held_out and candidate.name != NAIVE:
                first, second = (torch.cat(side) for side in zip(*held_out, strict=True))
                held_out = [(first, second)]
            for batch in held_out:
                evaluate(*arrange(batch))

        return step

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        # The compiled forms are the eager SDPA one; checking them would take a second compilation.
        if candidate.compiles or candidate.name == NAIVE:
            return None
        forms = (candidate.make, self.data.naive_loss)
        return self.subject.check(*(functools.partial(self._loss, form) for form in forms))

    def _loss(self, make: Callable[[Any], nn.Module], model: nn.Module) -> Tensor:
        loss, (first, second) = make(model), self.data.batches[0]
        inputs = _arranged(loss, (first[:_CHECKED_SAMPLES], second[:_CHECKED_SAMPLES]))
        result: Tensor = loss(
            *(x.to(self.subject.device) if isinstance(x, Tensor) else x for x in inputs)
        )
        return result


def _arranged(loss: nn.Module, batch: Batch) -> Sequence[Any]:
    return pack(*batch) if isinstance(loss, losses.PackedTranslationLoss) else batch


def _candidates(data: TrainingData) -> list[Candidate]:
    def sdpa(model: Any) -> nn.Module:
        return (losses.NaiveTextLoss if data.text else ClosedFormTranslationLoss)(with_sdpa(model))

    def only_swapped(model: Any) -> nn.Module:
        return data.naive_loss(swapped(model))

    best = ours("", losses.FusedTextLoss, note="Fused loss, one graph.")
    if not data.text:
        note = "Fused loss, one graph, no padding. Packing on the host is in the time."
        best = ours("", losses.PackedTranslationLoss, note=note)
    return [
        best,
        ours("swapped", only_swapped, graphed=False, note="Nothing but swap."),
        Candidate(GRAPHED, sdpa, compiles=True),
        Candidate(COMPILED, sdpa, compiles=True, graphed=False),
        Candidate("SDPA", sdpa, graphed=False),
        Candidate(NAIVE, data.naive_loss, graphed=False),
    ]


def _one_step(case: Case, device: torch.device, fill: float) -> Workload:
    subject, data = Subject(case, device, build_model), draw_batches(case, fill)
    padding = 1 - data.tokens / (case.size("batch") * case.size("length"))
    note = "Forward, backward and a fused Adam update."
    note += "" if data.text else f" {padding:.0%} of the batch is padding."
    work: dict[Stage, Work] = {"training": Work(tokens=data.tokens)}
    return _Training(work, _candidates(data), note, BATCHES, subject=subject, data=data)


def _slice_of_run(case: Case, device: torch.device) -> Workload:
    subject, data = Subject(case, device, build_model), draw_batches(case, fill=0.95)
    recipe, steps = PRESETS["gpt"]["tiny"], case.size("steps")
    # Both splits are evaluated at each interval, and once more at the end.
    in_all = 2 * recipe.evaluation_batches * (recipe.steps // recipe.evaluate_every + 1)
    evaluations = round(steps * in_all / recipe.steps)
    note = (
        f"A slice: {steps} of the run's {recipe.steps:,} steps and {evaluations} of its {in_all:,} "
        "evaluation batches, drawn beforehand. All but naive evaluate them as one batch, as "
        "`train` does."
    )
    work: dict[Stage, Work] = {"training": Work(tokens=data.tokens * (steps + evaluations))}
    return _Training(
        work,
        _candidates(data),
        note,
        subject=subject,
        data=data,
        steps=steps,
        evaluations=evaluations,
    )


FAMILIES = [
    Family(
        "padded-training",
        "M1",
        "a Transformer-base training step: 25k tokens, 37k vocabulary, half of it padding",
        [
            Target(8.0, NAIVE, metric="wall"),
            Target(2.0, COMPILED, metric="wall"),
            Target(2.0, COMPILED, metric="memory"),
        ],
        functools.partial(_one_step, fill=0.5),
        defaults=BASE,
        tiny=[TINY],
        quick=[{"batch": 48, "vocabulary": 8000}],
        full=[{"batch": 100, "length": 256}, {"batch": 48}, {"batch": 431, "length": 59}],
        optional=["preset"],
        words=WORDS,
        covers=lambda case: case.size("batch") * case.size("length") >= 16000,
    ),
    Family(
        "dense-training",
        "M2",
        "the same with length-bucketed batches; the 10.8M GPT",
        [Target(4.0, NAIVE, metric="wall"), Target(1.4, COMPILED, metric="wall")],
        functools.partial(_one_step, fill=0.95),
        defaults=BASE,
        tiny=[LARGE_GPT | TINY, TINY | {"dtype": "bf16"}],
        quick=[LARGE_GPT],
        standard=[{}, LARGE_GPT],
        full=[{"batch": 1280, "length": 20}, LARGE_GPT | {"batch": 71, "length": 231}],
        optional=["preset"],
        words=WORDS,
    ),
    Family(
        "tiny-run",
        "M3",
        "the tiny GPT's published run, evaluation included",
        [Target(15.0, NAIVE, metric="wall"), Target(2.0, GRAPHED, metric="wall")],
        _slice_of_run,
        defaults=TINY_GPT | {"steps": 25},
        tiny=[TINY | {"steps": 1}],
        full=[{"steps": 100}],
        optional=["preset"],
        words=WORDS,
    ),
]
