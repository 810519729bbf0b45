"""Training the two reference models: M1 to M3."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.ops import compiled
from fusedformer.benchmarks.cases.whole_model import (
    BASE,
    FOR_THE_CPU,
    LARGE_GPT,
    TINY_GPT,
    WORDS,
    Subject,
    reference_model,
    sentences,
    swapped,
)
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Candidate, Check, Family, Workload
from fusedformer.benchmarks.core.timing import Step
from fusedformer.benchmarks.peers.models import ClosedFormTranslationLoss, with_sdpa
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.packing import pack
from fusedformer.transformer.training.steps import (
    EvaluationStep,
    TrainingStep,
    text_optimizer,
    translation_optimizer,
)

Batch = tuple[Tensor, Tensor]

COMPILED, GRAPHED = "compile + SDPA", "compile + SDPA + graphs"
_BATCHES = 3
_CHECKED_SAMPLES = 4
# The published run has 5,000 steps and 20,400 evaluation batches.
_EVALUATIONS_PER_STEP = 20400 / 5000


@dataclass(frozen=True)
class Task:
    """A model and batches to train it on. The batches are on the CPU, as a loader leaves them."""

    subject: Subject[Any]
    batches: list[Batch]
    tokens: int
    """Predicted in one batch, on average."""
    text: bool

    def naive_loss(self, model: Any) -> nn.Module:
        return losses.NaiveTextLoss(model) if self.text else losses.NaiveTranslationLoss(model)


@dataclass(frozen=True)
class _Form:
    name: str
    loss: Callable[[Any], nn.Module]
    graphed: bool = False
    compiles: bool = False
    arrange: Callable[..., Sequence[Any]] = lambda *batch: batch
    note: str = ""


def task_for(case: Case, device: Device) -> Task:
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    if case.word("model") == "gpt":
        texts = torch.randint(words, (_BATCHES, batch, length + 1))
        batches = [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]
        subject = reference_model(case, device, dropout=0.0 if case.family == "M3" else 0.2)
        return Task(subject, batches, batch * length, text=True)
    fill = 0.5 if case.family == "M1" else 0.95
    batches = [
        (sentences(batch, length, words, fill), sentences(batch, length + 1, words, fill))
        for _ in range(_BATCHES)
    ]
    tokens = sum(int(target[:, 1:].count_nonzero()) for _, target in batches) // _BATCHES
    return Task(reference_model(case, device, dropout=0.1), batches, tokens, text=False)


def _forms(task: Task) -> list[_Form]:
    def sdpa(model: Any) -> nn.Module:
        return (losses.NaiveTextLoss if task.text else ClosedFormTranslationLoss)(with_sdpa(model))

    best = _Form(OURS, losses.FusedTextLoss, graphed=True, note="Fused loss, one graph.")
    if not task.text:
        note = "Fused loss, one graph, no padding. Packing on the host is in the time."
        best = _Form(OURS, losses.PackedTranslationLoss, graphed=True, arrange=pack, note=note)
    return [
        best,
        _Form(
            f"{OURS} swapped",
            lambda model: task.naive_loss(swapped(model)),
            note="Nothing but swap.",
        ),
        _Form(GRAPHED, sdpa, graphed=True, compiles=True),
        _Form(COMPILED, sdpa, compiles=True),
        _Form("SDPA", sdpa),
        _Form(NAIVE, task.naive_loss),
    ]


def _candidate(task: Task, form: _Form, steps: int, evaluations: int) -> Candidate:
    subject = task.subject

    def start(_: Stage) -> Step:
        model = subject.fresh()
        loss = compiled(form.loss(model), subject.device) if form.compiles else form.loss(model)
        optimizer = (text_optimizer if task.text else translation_optimizer)(model)
        train = TrainingStep(loss, optimizer, graphed=form.graphed, autocast=subject.autocast)
        evaluate = EvaluationStep(loss, graphed=form.graphed, autocast=subject.autocast)

        def step(call: int) -> None:
            for index in range(call, call + steps):
                train(*form.arrange(*task.batches[index % _BATCHES]))
            batches = [task.batches[index % _BATCHES] for index in range(evaluations)]
            if batches and form.name != NAIVE:
                first, second = (torch.cat(side) for side in zip(*batches, strict=True))
                batches = [(first, second)]
            for batch in batches:
                evaluate(*form.arrange(*batch))

        return step

    def loss_of(form: _Form, model: nn.Module) -> Tensor:
        batch = form.arrange(*(x[:_CHECKED_SAMPLES] for x in task.batches[0]))
        loss: Tensor = form.loss(model)(
            *(x.to(subject.device) if isinstance(x, Tensor) else x for x in batch)
        )
        return loss

    def check(_: Stage) -> Check:
        naive = _Form(NAIVE, task.naive_loss)
        return subject.check(functools.partial(loss_of, form), functools.partial(loss_of, naive))

    return Candidate(
        form.name,
        "ours" if form.name.startswith(OURS) else "peer",
        start,
        # The compiled forms are the eager SDPA one; checking them would take a second compilation.
        check=None if form.compiles or form.name == NAIVE else check,
        compiles=form.compiles,
        note=form.note,
    )


def _one_step(case: Case, device: Device) -> Workload:
    task = task_for(case, device)
    batch, length = case.sizes("batch", "length")
    padding = 1 - task.tokens / (batch * length)
    note = "Forward, backward and a fused Adam update."
    note += "" if task.text else f" {padding:.0%} of the batch is padding."
    candidates = [_candidate(task, form, 1, 0) for form in _forms(task)]
    work: dict[Stage, Work] = {"training": Work(tokens=task.tokens)}
    return Workload(work, candidates, _BATCHES, whole_model=True, note=note)


def _slice_of_run(case: Case, device: Device) -> Workload:
    task, (steps,) = task_for(case, device), case.sizes("steps")
    evaluations = round(steps * _EVALUATIONS_PER_STEP)
    note = (
        f"A slice: {steps} of the run's 5,000 steps and {evaluations} of its 20,400 evaluation "
        "batches, drawn beforehand. All but naive evaluate them as one batch, as `train` does."
    )
    candidates = [_candidate(task, form, steps, evaluations) for form in _forms(task)]
    work: dict[Stage, Work] = {"training": Work(tokens=task.tokens * (steps + evaluations))}
    return Workload(work, candidates, whole_model=True, note=note)


def _full_size(case: Case) -> bool:
    batch, length = case.sizes("batch", "length")
    return batch * length >= 16000


FAMILIES = [
    Family(
        "M1",
        "padded-training",
        "a Transformer-base training step: 25k tokens, 37k vocabulary, half of it padding",
        [
            Target(8.0, NAIVE, metric="wall"),
            Target(2.0, COMPILED, metric="wall"),
            Target(2.0, COMPILED, metric="memory"),
        ],
        _one_step,
        defaults=BASE,
        quick=[{"batch": 48, "vocabulary": 8000}],
        standard=[{}],
        full=[{"batch": 100, "length": 256}, {"batch": 48}, {"batch": 431, "length": 59}],
        tiny=[FOR_THE_CPU],
        words=WORDS,
        covers=_full_size,
    ),
    Family(
        "M2",
        "dense-training",
        "the same with length-bucketed batches; the 10.8M GPT",
        [Target(4.0, NAIVE, metric="wall"), Target(1.4, COMPILED, metric="wall")],
        _one_step,
        defaults=BASE,
        quick=[LARGE_GPT],
        standard=[{}, LARGE_GPT],
        full=[{"batch": 1280, "length": 20}, {**LARGE_GPT, "batch": 71, "length": 231}],
        tiny=[LARGE_GPT | FOR_THE_CPU, {**FOR_THE_CPU, "dtype": "bf16"}],
        words=WORDS,
    ),
    Family(
        "M3",
        "tiny-run",
        "the tiny GPT's published run, evaluation included",
        [Target(15.0, NAIVE, metric="wall"), Target(2.0, GRAPHED, metric="wall")],
        _slice_of_run,
        defaults={**TINY_GPT, "steps": 25},
        standard=[{}],
        full=[{"steps": 100}],
        tiny=[{**FOR_THE_CPU, "steps": 1}],
        words=WORDS,
    ),
]
