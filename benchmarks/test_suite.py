"""Each candidate of each case: checked, then timed by pytest-benchmark. See conftest.py."""

import dataclasses
import itertools
from typing import Any

import pytest
import torch

from fusedformer.benchmarks.core.device import current_device
from fusedformer.benchmarks.core.records import Case, Kind, Stage
from fusedformer.benchmarks.core.timing import Step
from fusedformer.benchmarks.run.trial import Job, Trial


def test_speed(benchmark: Any, subject: tuple[Case, Stage, str]) -> None:
    case, stage, name = subject
    device = current_device()
    torch.compiler.reset()
    kind: Kind = "measurement" if device.torch_device.type == "cuda" else "rehearsal"
    trial = Trial(Job(case, kind), device, announce=lambda doing: None)
    row = next(r for r in trial.result.measurements if (r.candidate, r.stage) == (name, stage))
    benchmark.group = f"{case.key}, {stage}" + (" (REHEARSAL)" if kind == "rehearsal" else "")
    benchmark.name = name

    def measure(step: Step) -> None:
        def call() -> None:
            step(next(calls))
            device.synchronize()

        calls = itertools.count()
        benchmark.pedantic(call, rounds=50 if kind == "measurement" else 2)

    trial.lend(row, measure)
    benchmark.extra_info.update(dataclasses.asdict(trial.result.work[stage]), error=row.error)
    if row.status != "ok":
        (pytest.fail if row.role == "ours" else pytest.skip)(" ".join([row.status, *row.notes]))
