"""One case from start to finish: first calls, then checks, then timing."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.launches import count_launches, fused_kernel_names
from fusedformer.benchmarks.core.records import Case, CaseResult, Kind, Measurement, Stage, Status
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Candidate, RefusedError
from fusedformer.benchmarks.run.workers import explain
from fusedformer.kernels.runtime.backend import interpret
from fusedformer.kernels.tiles import forced

T = TypeVar("T")
Activity = Literal[
    "set-up", "compilation", "first call", "check", "warm-up", "capture", "timing", "launch count"
]

# Leaving out a peer that is a little less accurate would flatter us, so it is timed, with a note.
_PEER_LENIENCY = 10.0
_TRIES_FOR_MEMORY, _SECONDS_FOR_MEMORY = 4, 3.0
_MODEL_EFFORT = timing.Effort(sample_seconds=0.03, least=3, most=9, seconds=0.8)


class Doing(NamedTuple):
    """What is about to run, and so who is to blame if the process dies."""

    candidate: str
    activity: Activity


@dataclass(frozen=True)
class Job:
    """A case, and how to run it."""

    case: Case
    kind: Kind
    seed: int = 0
    kernels: str | None = None
    brief: bool = False
    casualties: dict[Doing, str] = field(default_factory=dict)
    """What took down earlier attempts at this case, and how."""


class Trial:
    """`prepare` may share the card with other processes; `finish` needs it alone."""

    def __init__(self, job: Job, device: Device, announce: Callable[[Doing], None]) -> None:
        self._job, self._host, self._announce = job, device, announce
        family = FAMILIES[job.case.family]
        torch.manual_seed(job.seed)
        self._workload = workload = family.build(job.case, device)
        candidates = [c for c in workload.candidates if not (job.brief and c.compiles)]
        stages = list(workload.work)
        if job.kind == "checks":
            candidates = [c for c in candidates if c.role == "ours" and not c.compiles]
            stages = stages[-1:]
        self._candidates = {candidate.name: candidate for candidate in candidates}
        rows = [
            Measurement(c.name, c.role, stage, notes=[c.note] if c.note else [])
            for stage in stages
            for c in candidates
        ]
        self.result = CaseResult(
            job.case, family.targets_for(job.case), workload.work, rows, workload.note
        )
        for doing, reason in job.casualties.items():
            for row in rows:
                # Our other interfaces run the same kernels, and would hang or crash in turn.
                alike = doing.candidate == OURS and row.role == "ours"
                if (alike or row.candidate == doing.candidate) and doing.activity != "capture":
                    row.status = "failed"
                    row.notes.append(f"In the {doing.activity} of {doing.candidate}: {reason}")
        self._effort = _MODEL_EFFORT if workload.whole_model else timing.Effort()
        if job.kind != "measurement":
            self._effort = timing.REHEARSAL

    def prepare(self) -> None:
        """Make the first call and the check of each candidate that compiles kernels."""
        for index, row in enumerate(self.result.measurements):
            candidate = self._candidates[row.candidate]
            eager_model = (
                self._workload.whole_model and row.role == "peer" and not candidate.compiles
            )
            if row.candidate == NAIVE or eager_model:
                continue
            # Others use the card's memory now, so a failure proves nothing: `finish` tries again.
            for _ in range(_TRIES_FOR_MEMORY):
                attempt = dataclasses.replace(row, notes=list(row.notes))
                self._admit(attempt)
                self._host.release()
                if attempt.status != "out of memory":
                    break
                time.sleep(_SECONDS_FOR_MEMORY)
            if attempt.status == "ok":
                self.result.measurements[index] = attempt

    def finish(self) -> CaseResult:
        for row in self.result.measurements:
            if row.first_call is None:
                self._admit(row)
        if self._job.kind == "checks":
            return self.result
        for stage in self._workload.work:
            self._host.release()
            self._time(stage)
        return self.result

    def lend(self, row: Measurement, use: Callable[[timing.Step], None]) -> None:
        """Check and warm up one candidate, then hand its step to another timer."""
        self._admit(row)
        self._attempt(row, "timing", lambda: use(self._warm_up(row)))

    def _admit(self, row: Measurement) -> None:
        """The first call, then the check."""
        candidate = self._candidates[row.candidate]
        if self._job.kind != "checks":
            row.first_call = self._attempt(
                row,
                "compilation" if candidate.compiles else "first call",
                lambda: self._host.wall_seconds(lambda: candidate.start(row.stage)(0)),
            )
        self._attempt(row, "check", functools.partial(self._check, row))

    def _check(self, row: Measurement) -> None:
        check = self._candidates[row.candidate].check
        if check is None:
            return
        on_cpu = self._host.torch_device.type == "cpu"
        with interpret(on_cpu and row.role == "ours"), fused_kernel_names() as kernels:
            outcome = check(row.stage)
        row.error = outcome.error if math.isfinite(outcome.error) else None
        row.notes += [outcome.note] if outcome.note else []
        if outcome.error > (1.0 if row.role == "ours" else _PEER_LENIENCY):
            row.status = "wrong"
        elif row.role == "ours" and not kernels:
            row.status = "failed"
            row.notes.append("No Triton kernel ran.")
        elif row.role == "ours" and self._job.kernels:
            # A forced family does not take every input, so say what really ran.
            row.notes.append(f"Ran {', '.join(sorted(kernels))}.")

    def _time(self, stage: Stage) -> None:
        rows = {row.candidate: row for row in self.result.measurements if row.stage == stage}
        steps: dict[str, timing.Step] = {}
        timers: dict[tuple[str, str], Callable[[], float | None]] = {}
        for name, row in rows.items():
            step = self._attempt(row, "warm-up", functools.partial(self._warm_up, row))
            if step is not None:
                steps[name] = step
                for clock, timer in self._timers(row, step).items():
                    timers[name, clock] = functools.partial(self._attempt, row, "timing", timer)
        for (name, clock), summary in timing.interleave(timers, self._effort).items():
            setattr(rows[name], clock, summary)
        self.result.clock_mhz = self._host.clock_mhz()
        # Last of all, because a profiler that has run once slows later launches in its process.
        if self._workload.whole_model and stage == list(self._workload.work)[-1]:
            for name, step in steps.items():
                count = functools.partial(count_launches, functools.partial(step, 0), self._host)
                rows[name].launches = self._attempt(rows[name], "launch count", count)

    def _warm_up(self, row: Measurement) -> timing.Step:
        steps: list[timing.Step] = []

        def start() -> None:
            steps.append(self._candidates[row.candidate].start(row.stage))
            # Twice through the inputs: a step that brings its own graphs captures the second time.
            for call in range(2 * self._workload.rotation):
                steps[0](call)

        # A model's peak includes its weights, optimiser state and graphs; an op's, no inputs.
        row.peak_bytes = self._host.peak_bytes(start)
        if not self._workload.whole_model:
            row.peak_bytes = self._host.peak_bytes(lambda: steps[0](0))
        return steps[0]

    def _timers(self, row: Measurement, step: timing.Step) -> dict[str, timing.Timer]:
        arguments = self._host, step, self._workload.rotation, self._effort
        timers = {"wall": self._attempt(row, "warm-up", lambda: timing.wall_timer(*arguments))}
        if not self._workload.whole_model:
            capture = self._capturable(self._candidates[row.candidate])
            if not capture:
                row.notes.append("Device time is between events, not in a graph.")
            build = functools.partial(timing.device_timer, *arguments, capture=capture)
            timers["device"] = self._attempt(row, "capture" if capture else "warm-up", build)
        return {clock: timer for clock, timer in timers.items() if timer is not None}

    def _capturable(self, candidate: Candidate) -> bool:
        return candidate.capturable and Doing(candidate.name, "capture") not in self._job.casualties

    def _attempt(self, row: Measurement, activity: Activity, action: Callable[[], T]) -> T | None:
        """Run `action` for a candidate that is still in the race; a failure takes it out."""
        if row.status != "ok":
            return None
        self._announce(Doing(row.candidate, activity))
        try:
            with forced(family=self._job.kernels), self._candidates[row.candidate].context():
                outcome = action()
            self._host.synchronize()
        except Exception as error:
            status = _classify(error, row)
            if activity == "capture":
                raise  # A capture that broke off leaves the generator and the allocator unusable.
            self._host.synchronize()  # After an illegal access this raises, and ends the process.
            row.status = status
            if status != "out of memory":
                row.notes.append(str(error) if isinstance(error, RefusedError) else explain(error))
            return None
        return outcome


def _classify(error: Exception, row: Measurement) -> Status:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return "out of memory"
    if isinstance(error, ImportError):
        return "missing"
    if isinstance(error, RefusedError | NotImplementedError) and row.role != "ours":
        return "refused"
    return "failed"
