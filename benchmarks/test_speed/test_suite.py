"""Each candidate of each case: checked, then timed by pytest-benchmark. See conftest.py."""

import dataclasses
from typing import Any

import pytest
import torch

from fusedformer.benchmarks.core.device import Call, current_device
from fusedformer.benchmarks.core.records import Case, Kind, Stage
from fusedformer.benchmarks.run.trial import Trial, TrialSpec


def test_speed(benchmark: Any, kind: Kind, subject: tuple[Case, Stage, str]) -> None:
    case, stage, name = subject
    device, measured = current_device(), kind == "measurement"
    torch.compiler.reset()
    trial = Trial(TrialSpec(case, kind), device, announce=lambda doing: None)
    row = next(r for r in trial.result.measurements if (r.candidate, r.stage) == (name, stage))
    benchmark.group = f"{case.key}, {stage}" + ("" if measured else f" ({kind.upper()})")
    benchmark.name = name

    def measure(step: Call) -> None:
        def call() -> None:
            step()
            device.synchronize()

        benchmark.pedantic(call, rounds=50 if measured else 2)

    trial.lend(row, measure)
    benchmark.extra_info.update(dataclasses.asdict(trial.result.work[stage]), error=row.error)
    if row.status != "ok":
        (pytest.fail if row.role == "ours" else pytest.skip)(" ".join([row.status, *row.notes]))
