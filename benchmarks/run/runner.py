"""Runs the cases of a plan, in waves: all of a wave compile at once, then take the card in turn."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import Device, current_device
from fusedformer.benchmarks.core.records import Case, CaseResult, Run
from fusedformer.benchmarks.run.trial import Doing, Job, Trial
from fusedformer.benchmarks.run.workers import Lost, Worker, cores, explain, first_to_speak

Report = Callable[[Case, Doing], None]

_READY, _GO = "ready", "go"
_MOST_ATTEMPTS = 6
_PATIENCE_WITH_COMPILERS = 5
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
    return 0 if memory is None else max(1, min(cores(), memory // _BYTES_PER_WORKER))


def run_cases(run: Run, limits: Limits, report: Report) -> Iterator[CaseResult]:
    """The results of `run`'s pending cases, each as soon as it is there."""
    jobs = [Job(case, run.kind, run.seed, run.kernels, run.brief) for case in run.pending]
    until = time.monotonic() + limits.budget
    while jobs and time.monotonic() < until:
        if limits.jobs == 0:
            yield _run_here(jobs.pop(0), report)
            continue
        # Waves of equal size: a last wave of one case would cost as much time as a full one.
        size = math.ceil(len(jobs) / math.ceil(len(jobs) / limits.jobs))
        wave, jobs = jobs[:size], jobs[size:]
        for outcome in _run_wave(wave, limits, until, report):
            if isinstance(outcome, Job):
                jobs.append(outcome)
            else:
                yield outcome


def _run_here(job: Job, report: Report) -> CaseResult:
    torch.compiler.reset()
    try:
        trial = Trial(job, current_device(), lambda doing: report(job.case, doing))
        return trial.finish()
    except Exception as error:
        return _failed(job, explain(error))


def serve(connection: Connection, job: Job) -> None:
    """A worker's life."""
    trial = Trial(job, current_device(), connection.send)
    if job.kind != "checks":
        trial.prepare()
    connection.send(_READY)
    connection.recv()
    connection.send(trial.finish())


def _run_wave(
    wave: list[Job], limits: Limits, until: float, report: Report
) -> Iterator[CaseResult | Job]:
    """Results, and the jobs that should be tried again without the candidate that broke them."""
    # The workers mostly trace, on one core each, and only now and then all compile kernels at once.
    each = max(1, cores() // min(len(wave), 4))
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(each)}
    jobs: dict[Worker, Job] = {}
    last: dict[Worker, Doing] = defaultdict(lambda: Doing("", "set-up"))

    def listen(active: list[Worker]) -> Iterator[tuple[Worker, object]]:
        """Each worker's next message that is not a progress report."""
        while active and (worker := first_to_speak(active, until)):
            message = worker.receive()
            if isinstance(message, Doing):
                last[worker] = message
                if message.activity == "compilation":
                    worker.allow(limits.silence * _PATIENCE_WITH_COMPILERS)
                report(jobs[worker].case, message)
            else:
                active.remove(worker)
                yield worker, message

    try:
        for job in wave:
            jobs[Worker(serve, job, limit=limits.silence, environment=threads)] = job
        ready = []
        for worker, message in listen(list(jobs)):
            if isinstance(message, Lost):
                worker.stop()
                yield _after_loss(jobs[worker], last[worker], message)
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
                    yield _after_loss(jobs[worker], last[worker], message)
    finally:
        for worker in jobs:
            worker.stop()


def _after_loss(job: Job, doing: Doing, lost: Lost) -> CaseResult | Job:
    if doing in job.casualties or len(job.casualties) + 1 >= _MOST_ATTEMPTS:
        return _failed(job, lost.reason)
    return dataclasses.replace(job, casualties=job.casualties | {doing: lost.reason})


def _failed(job: Job, reason: str) -> CaseResult:
    targets = FAMILIES[job.case.family].targets_for(job.case)
    return CaseResult(job.case, targets, failure=reason)
