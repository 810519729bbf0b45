"""One case from start to finish: first calls, then checks, then timing."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.core.launches import count_launches, fused_kernel_names
from fusedformer.benchmarks.core.records import Case, CaseResult, Kind, Measurement, Stage, Status
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Candidate, RefusedError
from fusedformer.benchmarks.model.loading import find_function
from fusedformer.benchmarks.peers.optional import refusing_unknown_options
from fusedformer.benchmarks.run.workers import explain
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.runtime.fallback import Route, observe_routes
from fusedformer.kernels.tiles import forced

T = TypeVar("T")
Activity = Literal[
    "set-up", "compilation", "first call", "check", "warm-up", "capture", "timing", "launch count"
]
Peer = str | Callable[..., Any]
"""A user's function, or where to find it."""

# A candidate is timed even if one of these fails.
_DISPENSABLE: tuple[Activity, ...] = ("capture", "launch count")
# Leaving out a peer that is a little less accurate would flatter us, so it is timed, with a note.
_PEER_LENIENCY = 10.0
_TRIES_FOR_MEMORY, _SECONDS_FOR_MEMORY = 4, 3.0
_EFFORTS = {
    "wall": timing.Effort(sample_seconds=0.03, least=3, most=9, seconds=0.8),
    "host": timing.Effort(sample_seconds=0.002, least=12, most=50, seconds=0.25),
}


class Doing(NamedTuple):
    """What is about to run, and so who is to blame if the process dies."""

    candidate: str
    activity: Activity


@dataclass(frozen=True)
class TrialSpec:
    """A case, and how to run it."""

    case: Case
    kind: Kind
    seed: int = 0
    kernels: str | None = None
    brief: bool = False
    peers: Mapping[str, Peer] = field(default_factory=dict)
    casualties: dict[Doing, str] = field(default_factory=dict)
    """What took down earlier attempts at this case, and how."""


def is_small(kind: Kind, device: Device) -> bool:
    """Whether to take tiny sizes and few samples. A simulator that computes nothing need not."""
    return kind != "measurement" and (device.computes or kind != "simulation")


class Trial:
    """`prepare` may share the GPU with other processes; `finish` needs it alone."""

    def __init__(self, spec: TrialSpec, device: Device, announce: Callable[[Doing], None]) -> None:
        self._spec, self._device, self._announce = spec, device, announce
        self._family = suite.FAMILIES[spec.case.family]
        self._workload = workload = suite.build(spec.case, device.torch_device, spec.seed)
        if taken := {candidate.name for candidate in workload.candidates} & set(spec.peers):
            raise ValueError(f"The name {taken.pop()!r} is taken. Give your peer another.")
        workload.candidates += [self._users(name, peer) for name, peer in spec.peers.items()]
        targets = self._family.targets_for(spec.case, workload.last_stage)
        self.result = CaseResult(spec.case, targets, workload.work, self._rows(), workload.note)
        self._mark_casualties()
        self._effort = _EFFORTS.get(self._family.metric, timing.Effort())
        if is_small(spec.kind, device):
            self._effort = timing.LEAST_EFFORT

    def prepare(self) -> None:
        """Make the first call and the check of each candidate that compiles kernels."""
        for index, row in enumerate(self.result.measurements):
            compiles = row.role == "ours" or self._candidate(row).compiles
            if row.candidate == NAIVE or (self._workload.whole_model and not compiles):
                continue
            # Others use the GPU's memory now, so a failure proves nothing: `finish` tries again.
            for _ in range(_TRIES_FOR_MEMORY):
                attempt = dataclasses.replace(row, notes=list(row.notes))
                self._admit(attempt)
                self._device.release()
                if attempt.status != "out of memory":
                    break
                time.sleep(_SECONDS_FOR_MEMORY)
            if attempt.status == "ok":
                self.result.measurements[index] = attempt

    def finish(self) -> CaseResult:
        for row in self.result.measurements:
            if row.first_call is None:
                self._admit(row)
        if self._spec.kind == "checks":
            return self.result
        steps = [step for stage in self._workload.work for step in self._time(stage)]
        # Last of all, because a profiler that has run once slows later launches in its process.
        for row, step in steps:
            count = functools.partial(count_launches, step, self._device)
            row.launches = self._attempt(row, "launch count", count)
        return self.result

    def lend(self, row: Measurement, use: Callable[[Call], None]) -> None:
        """Check and warm up one candidate, then hand its step to another timer."""
        self._admit(row)
        self._attempt(row, "timing", lambda: use(self._warm_up(row)))

    def _users(self, name: str, peer: Peer) -> Candidate:
        def make() -> Any:
            function = find_function(peer) if isinstance(peer, str) else peer
            return self._workload.adapt(refusing_unknown_options(function))

        return Candidate(name, make, "user", overwrites=True)

    def _rows(self) -> list[Measurement]:
        candidates = [c for c in self._workload.candidates if not (self._spec.brief and c.compiles)]
        stages = list(self._workload.work)
        if self._spec.kind == "checks":
            candidates = [c for c in candidates if c.role in ("ours", "user") and not c.compiles]
            stages = stages[-1:]
        return [
            Measurement(c.name, c.role, stage, notes=[c.note] * bool(c.note), replaces=c.replaces)
            for stage in stages
            for c in candidates
        ]

    def _mark_casualties(self) -> None:
        for doing, reason in self._spec.casualties.items():
            fatal = doing.activity not in _DISPENSABLE
            for row in self.result.measurements:
                # Our other interfaces run the same kernels, and would hang or crash in turn.
                alike = fatal and doing.candidate == OURS and row.role == "ours"
                if alike or row.candidate == doing.candidate:
                    row.status = "failed" if fatal else row.status
                    row.notes.append(f"In the {doing.activity} of {doing.candidate}: {reason}")

    def _candidate(self, row: Measurement) -> Candidate:
        return self._workload.candidate(row.candidate)

    def _start(self, row: Measurement) -> Call:
        return self._workload.start(self._candidate(row), row.stage)

    def _admit(self, row: Measurement) -> None:
        """The first call, then the check."""
        if self._spec.kind != "checks":
            row.first_call = self._attempt(
                row,
                "compilation" if self._candidate(row).compiles else "first call",
                lambda: self._device.wall_seconds(lambda: self._start(row)()),
            )
        if self._device.computes:
            self._attempt(row, "check", functools.partial(self._check, row))

    def _check(self, row: Measurement) -> None:
        routes: list[Route] = []
        with (
            interpret(row.role == "ours" and not self._device.is_gpu),
            fused_kernel_names() as kernels,
            observe_routes(routes.append),
        ):
            accuracy = self._workload.check(self._candidate(row), row.stage)
        if accuracy is None:
            return
        row.error = accuracy.error if math.isfinite(accuracy.error) else None
        row.notes += [accuracy.note] if accuracy.note else []
        handed_over = {route.reason for route in routes if route.kind == "pytorch"}
        row.notes += [f"Handed to PyTorch: {reason}." for reason in sorted(handed_over)]
        by_a_peer = row.role == "peer" or (handed_over and not kernels)
        if accuracy.error > (_PEER_LENIENCY if by_a_peer else 1.0):
            row.status = "wrong"
        elif row.role == "ours" and not (kernels or handed_over):
            row.status = "failed"
            row.notes.append("No Triton kernel ran.")
        elif row.role == "ours" and self._spec.kernels and kernels:
            # A forced family does not take every input, so say what really ran.
            row.notes.append(f"Ran {', '.join(sorted(kernels))}.")

    def _time(self, stage: Stage) -> list[tuple[Measurement, Call]]:
        """Returns the steps whose launches are to be counted."""
        self._device.release()
        rows = {row.candidate: row for row in self.result.measurements if row.stage == stage}
        steps: list[tuple[Measurement, Call]] = []
        timers: dict[tuple[str, str], Callable[[], float | None]] = {}
        for name, row in rows.items():
            if step := self._attempt(row, "warm-up", functools.partial(self._warm_up, row)):
                steps.append((row, step))
                for clock, timer in self._timers(row, step).items():
                    timers[name, clock] = functools.partial(self._attempt, row, "timing", timer)
        for (name, clock), summary in timing.interleave(timers, self._effort).items():
            setattr(rows[name], clock, summary)
        self.result.clock_mhz = self._device.clock_mhz()
        return [] if self._family.metric == "device" else steps

    def _warm_up(self, row: Measurement) -> Call:
        """Also reads the peak: a model's with its weights, optimiser state and graphs."""
        if self._workload.whole_model:
            self._device.release()
        before = self._device.held_bytes()
        step = self._start(row)
        # Twice through the inputs: a step that brings its own graphs captures the second time.
        timing.repeated(step, 2 * self._workload.rotation)()
        held = self._device.held_bytes() - before if self._workload.whole_model else 0
        peak = self._device.peak_bytes(step)
        row.peak_bytes = None if peak is None else held + peak
        return step

    def _timers(self, row: Measurement, step: Call) -> dict[str, timing.Timer]:
        """By the name of their field in `Measurement`."""

        def timer(make: Any, activity: Activity = "warm-up", **options: bool) -> Any:
            arguments = self._device, step, self._workload.rotation, self._effort
            return self._attempt(row, activity, lambda: make(*arguments, **options))

        metric, timers = self._family.metric, {}
        if metric == "host":
            timers["host"] = timer(timing.host_timer)
        if metric in ("device", "wall"):
            timers["wall"] = timer(timing.wall_timer)
        if metric == "device" and self._candidate(row).graphed:
            timers["device"] = timer(timing.device_timer, "capture")
        if metric == "device" and not timers.get("device"):
            row.notes.append("Device time is between events, not in a graph.")
            timers["device"] = timer(timing.device_timer, capture=False)
        return {clock: timer for clock, timer in timers.items() if timer is not None}

    def _attempt(self, row: Measurement, activity: Activity, action: Callable[[], T]) -> T | None:
        """Run `action` for a candidate that is still in the race; a failure takes it out."""
        doing = Doing(row.candidate, activity)
        if row.status != "ok" or doing in self._spec.casualties:
            return None
        self._announce(doing)
        try:
            with forced(family=self._spec.kernels), self._candidate(row).context():
                outcome = action()
            self._device.synchronize()
        except Exception as error:
            self._device.synchronize()  # After an illegal access this raises, and ends the process.
            if activity in _DISPENSABLE:
                row.notes.append(f"The {activity} failed: {explain(error)}")
                return None
            row.status = _classify(error, row)
            if row.status != "out of memory":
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
