"""Each candidate of each case: checked, then timed by pytest-benchmark. See conftest.py."""

import dataclasses
import itertools

import pytest

from fusedformer.benchmarks import card
from fusedformer.benchmarks.measure import Job, Trial


def test_speed(benchmark, subject):
    case, stage, name = subject
    host = card.current()
    kind = "measurement" if host.device.type == "cuda" else "rehearsal"
    trial = Trial(Job(case, kind), host, announce=lambda doing: None)
    row = next(r for r in trial.result.measurements if (r.candidate, r.stage) == (name, stage))
    benchmark.group = f"{case.key}, {stage}" + (" (REHEARSAL)" if kind == "rehearsal" else "")
    benchmark.name = name

    def measure(step):
        def call():
            step(next(calls))
            host.synchronize()

        calls = itertools.count()
        benchmark.pedantic(call, rounds=50 if kind == "measurement" else 2)

    trial.lend(row, measure)
    benchmark.extra_info.update(dataclasses.asdict(trial.result.work[stage]), error=row.error)
    if row.status != "ok":
        (pytest.fail if row.role == "ours" else pytest.skip)(" ".join([row.status, *row.notes]))
