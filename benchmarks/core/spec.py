"""How a benchmark is described: a family builds, for each case, a workload with candidates."""

import abc
import importlib.util
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import (
    DTYPES,
    Case,
    Metric,
    Options,
    Role,
    Stage,
    Target,
    Work,
)
from fusedformer.kernels.accuracy import Verdict

OURS = "fusedformer"
NAIVE = "naive"
LIGER = "Liger"


class RefusedError(Exception):
    """A peer cannot do this work at all."""


@dataclass(frozen=True)
class Accuracy:
    error: float
    """The largest error against float64, as a share of what the accuracy rule allows."""
    note: str = ""

    @staticmethod
    def worst(verdicts: Sequence[Verdict]) -> "Accuracy":
        worst = max(verdicts, key=share_used)
        return Accuracy(share_used(worst), "" if worst.passed else f"{worst}.")


def share_used(verdict: Verdict) -> float:
    """The error as a share of what the accuracy rule allows."""
    if verdict.allowed == 0 or math.isnan(verdict.error):
        return 0.0 if verdict.passed else math.inf
    return verdict.error / verdict.allowed


@dataclass(frozen=True)
class Candidate:
    """One way to do a workload. Nothing is imported, compiled or allocated before `make`."""

    name: str
    make: Callable[..., Any]
    """Returns what the workload runs: an op's function, or a form of the model that it is given."""
    role: Role = "peer"
    replaces: str = ""
    """Of ours: the stock candidate that a user would give up for it."""
    compiles: bool = False
    """Uses `torch.compile`, which takes too long for the quick run."""
    graphed: bool = True
    """Whether it is replayed as a CUDA graph, where the workload uses them."""
    overwrites: bool = False
    """Works in place, so it gets its own inputs and incoming gradients."""
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around whole loops of calls, so that it does not add to their host time."""
    note: str = ""


def ours(interface: str, make: Callable[..., Any], **traits: Any) -> Candidate:
    """One of fusedformer's candidates. That which the targets speak of has no `interface`."""
    return Candidate(f"{OURS} {interface}".strip(), make, "ours", **traits)


@dataclass
class Workload(abc.ABC):
    """The inputs of one case, and the candidates that run on them. Ours come first."""

    work: dict[Stage, Work]
    candidates: list[Candidate]
    note: str = ""
    rotation: int = 1
    """After how many calls a step has been through all its inputs."""
    whole_model: bool = False
    """Whether what `start` allocates, such as weights, counts as the candidate's memory."""

    @abc.abstractmethod
    def start(self, candidate: Candidate, stage: Stage) -> Call:
        """The step that is timed."""

    @abc.abstractmethod
    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        """`None` if there is nothing to check it against."""

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function for this work, in the form that `Candidate.make` returns."""
        raise RefusedError("This case is more than a single op.")

    def candidate(self, name: str) -> Candidate:
        return {candidate.name: candidate for candidate in self.candidates}[name]

    @property
    def last_stage(self) -> Stage:
        return list(self.work)[-1]


@dataclass(frozen=True)
class Family:
    """The cases behind one speed target. Each list of shapes holds changes to `defaults`."""

    name: str
    id: str
    """An alias. Its letter stands for a group of families."""
    summary: str
    targets: Sequence[Target]
    build: Callable[[Case, torch.device], Workload]
    defaults: Options
    tiny: Sequence[Options]
    """For the CPU and the simulator."""
    quick: Sequence[Options] = ()
    """For the run with no arguments."""
    standard: Sequence[Options] = ({},)
    full: Sequence[Options] = ()
    odd: Callable[[random.Random], Options] | None = None
    """Draws sizes that the tile table was not tuned on."""
    optional: Sequence[str] = ()
    """The options that a case may have besides those in `defaults`."""
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the options that are not sizes may be, apart from `dtype`."""
    covers: Callable[[Case], bool] = lambda case: True
    """Whether the targets speak of a case."""
    parity: float = 1.0
    """The ratio to the fastest peer that the other cases have to reach."""
    needs: str | None = None
    """An optional package without which the family cannot run."""

    @property
    def metric(self) -> Metric:
        """What the family is there to measure."""
        return self.targets[0].metric

    @property
    def available(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def case(self, changes: Options) -> Case:
        return Case(self.name, self.defaults | changes)

    def targets_for(self, case: Case, last_stage: Stage) -> list[Target]:
        if case.origin != "user" and self.covers(case):
            return list(self.targets)
        return [Target(self.parity, None, last_stage, self.metric)]


def dtype_of(case: Case) -> torch.dtype:
    return DTYPES[case.word("dtype")]
