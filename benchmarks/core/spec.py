"""The vocabulary of the suite: a family builds, for each case, a workload with candidates."""

import importlib.util
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Role, Stage, Target, Work
from fusedformer.benchmarks.core.timing import DTYPES, Step
from fusedformer.kernels.accuracy import Verdict

Options = dict[str, int | str]

OURS = "fusedformer"
NAIVE = "naive"


class RefusedError(Exception):
    """A peer cannot do this work at all."""


@dataclass(frozen=True)
class Check:
    error: float
    """The largest error against float64, as a share of what the accuracy rule allows."""
    note: str = ""

    @staticmethod
    def worst(verdicts: Sequence[Verdict], note: str = "") -> "Check":
        shares = {
            verdict: math.inf if math.isnan(verdict.error) else verdict.error / verdict.allowed
            for verdict in verdicts
        }
        worst = max(shares, key=shares.__getitem__)
        return Check(shares[worst], note if worst.passed else f"{worst}. {note}".strip())


@dataclass(frozen=True)
class Candidate:
    """One way to do a workload. Nothing is imported, compiled or allocated before `start`."""

    name: str
    role: Role
    start: Callable[[Stage], Step]
    check: Callable[[Stage], Check] | None = None
    compiles: bool = False
    """Uses `torch.compile`, which takes too long for the quick run."""
    capturable: bool = True
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around whole loops of calls, so that it does not add to their host time."""
    note: str = ""


@dataclass(frozen=True)
class Workload:
    work: dict[Stage, Work]
    candidates: Sequence[Candidate]
    rotation: int = 1
    """How many sets of inputs the steps go through."""
    whole_model: bool = False
    """Steps bring their own graphs, are timed by the wall clock, and have launches counted."""
    note: str = ""


@dataclass(frozen=True)
class Family:
    """The cases behind one speed target. Each list of shapes holds changes to `defaults`."""

    id: str
    name: str
    summary: str
    targets: Sequence[Target]
    build: Callable[[Case, Device], Workload]
    defaults: Options
    standard: Sequence[Options]
    full: Sequence[Options]
    tiny: Sequence[Options]
    """For the CPU."""
    odd: Callable[[random.Random], Options] | None = None
    """Draws sizes that the tile table was not tuned on."""
    quick: Sequence[Options] = ()
    """For the run with no arguments."""
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the options that are not sizes may be, apart from `dtype`."""
    covers: Callable[[Case], bool] = lambda case: True
    """Whether the targets speak of a case. The others only have to match the fastest peer."""
    needs: str | None = None
    """An optional package without which the family cannot run."""

    @property
    def available(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def case(self, changes: Options) -> Case:
        return Case(self.id, self.defaults | changes)

    def targets_for(self, case: Case) -> list[Target]:
        if case.origin != "user" and self.covers(case):
            return list(self.targets)
        stages = {target.stage for target in self.targets}
        stage: Stage = "forward" if stages == {"forward"} else "training"
        return [Target(1.0, None, stage, self.targets[0].metric)]


def dtype_of(case: Case) -> torch.dtype:
    return DTYPES[case.word("dtype")]
