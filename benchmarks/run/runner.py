"""Runs the cases of a plan, in waves: all of a wave compile at once, then take the GPU in turn."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import Device, device_for
from fusedformer.benchmarks.core.records import Case, CaseResult
from fusedformer.benchmarks.run.trial import Doing, Trial, TrialSpec
from fusedformer.benchmarks.run.workers import Lost, Worker, cores, explain, first_to_speak

Report = Callable[[Case, Doing], None]

_READY, _GO = "ready", "go"
_MOST_ATTEMPTS = 6
PATIENCE_WITH_COMPILERS = 5
# A context, compiled code and the inputs of a case that waits for its turn, with room to spare.
_BYTES_PER_WORKER = 4 * 2**30


@dataclass(frozen=True)
class Limits:
    jobs: int = 0
    """Cases that compile at once, each in its own process. With 0, all run in this process."""
    budget: float = math.inf
    """Seconds, after which the unfinished cases are left for a resumed run."""
    silence: float = 120.0
    """Seconds that a first call, a check or a sample may take before it counts as hung."""


def default_jobs(device: Device) -> int:
    memory = device.memory_bytes()
    if memory is None or device.simulated:
        return 0
    return max(1, min(cores(), memory // _BYTES_PER_WORKER))


def run_cases(
    specs: list[TrialSpec], device: Device, limits: Limits, report: Report
) -> Iterator[CaseResult]:
    """The results, each as soon as it is there."""
    until = time.monotonic() + limits.budget
    while specs and time.monotonic() < until:
        if limits.jobs == 0:
            spec, *specs = specs
            yield _run_here(spec, device, report)
            continue
        # Waves of equal size: a last wave of one case would cost as much time as a full one.
        size = math.ceil(len(specs) / math.ceil(len(specs) / limits.jobs))
        wave, specs = specs[:size], specs[size:]
        for outcome in _run_wave(wave, device.torch_device, limits, until, report):
            if isinstance(outcome, TrialSpec):
                specs.append(outcome)
            else:
                yield outcome


def _run_here(spec: TrialSpec, device: Device, report: Report) -> CaseResult:
    torch.compiler.reset()
    try:
        trial = Trial(spec, device, lambda doing: report(spec.case, doing))
        return trial.finish()
    except Exception as error:
        return _failed(spec, explain(error))


def serve(connection: Connection, spec: TrialSpec, device: torch.device) -> None:
    """A worker's life."""
    trial = Trial(spec, device_for(device), connection.send)
    if spec.kind != "checks":
        trial.prepare()
    connection.send(_READY)
    connection.recv()
    connection.send(trial.finish())


def _run_wave(
    wave: list[TrialSpec], device: torch.device, limits: Limits, until: float, report: Report
) -> Iterator[CaseResult | TrialSpec]:
    """Results, and the trials that should be tried again without the candidate that broke them."""
    # The workers mostly trace, on one core each, and only now and then all compile kernels at once.
    each = max(1, cores() // min(len(wave), 4))
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(each)}
    specs: dict[Worker, TrialSpec] = {}
    last: dict[Worker, Doing] = defaultdict(lambda: Doing("", "set-up"))

    def listen(active: list[Worker]) -> Iterator[tuple[Worker, object]]:
        """Each worker's next message that is not a progress report."""
        while active and (worker := first_to_speak(active, until)):
            message = worker.receive()
            if isinstance(message, Doing):
                last[worker] = message
                if message.activity == "compilation":
                    worker.allow(limits.silence * PATIENCE_WITH_COMPILERS)
                report(specs[worker].case, message)
            else:
                active.remove(worker)
                yield worker, message

    try:
        for spec in wave:
            specs[Worker(serve, spec, device, limit=limits.silence, environment=threads)] = spec
        ready = []
        for worker, message in listen(list(specs)):
            if isinstance(message, Lost):
                worker.stop()
                yield _after_loss(specs[worker], last[worker], message)
            else:
                ready.append(worker)
        # The largest models are ready last, and so get the memory that the others have left.
        for worker in ready:
            worker.send(_GO)
            for _, message in listen([worker]):
                worker.stop()  # Frees its memory before the next one starts.
                if isinstance(message, CaseResult):
                    yield message
                elif isinstance(message, Lost):
                    yield _after_loss(specs[worker], last[worker], message)
    finally:
        for worker in specs:
            worker.stop()


def _after_loss(spec: TrialSpec, doing: Doing, lost: Lost) -> CaseResult | TrialSpec:
    if doing in spec.casualties or len(spec.casualties) + 1 >= _MOST_ATTEMPTS:
        return _failed(spec, lost.reason)
    return dataclasses.replace(spec, casualties=spec.casualties | {doing: lost.reason})


def _failed(spec: TrialSpec, reason: str) -> CaseResult:
    targets = FAMILIES[spec.case.family].targets_for(spec.case, "training")
    return CaseResult(spec.case, targets, failure=reason)
