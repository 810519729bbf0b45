"""Checking and timing one case."""

import dataclasses
import itertools
import time
from unittest import mock

import pytest

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import Cpu, Gpu
from fusedformer.benchmarks.core.records import Target
from fusedformer.benchmarks.run.trial import Doing, Trial, TrialSpec
from tests.benchmarks import support
from tests.benchmarks.support import rows_of, tiny


def trial(toy, device=None, log=None, casualties=None, **options):
    spec = TrialSpec(toy.case(options), "dry run", casualties=casualties or {})
    return Trial(spec, device or Cpu(), ([] if log is None else log).append)


@pytest.mark.parametrize(
    ("behaviour", "status"),
    [
        ("missing", "missing"),
        ("refuses", "refused"),
        ("memory", "out of memory"),
        ("raises", "failed"),
        ("scaled", "wrong"),
    ],
)
def test_a_peers_failure_is_shown_and_loses_nothing_else(toy, behaviour, status):
    result = trial(toy, rival=behaviour).finish()
    assert [(row.status, row.seconds) for row in rows_of(result, "rival")] == [(status, None)] * 2
    assert all(row.device and row.wall for row in rows_of(result, "fusedformer"))
    assert not result.problems


@pytest.mark.parametrize(
    ("behaviour", "statuses", "said"),
    [
        ("scaled", ["wrong", "wrong"], "error"),
        ("nan", ["wrong", "wrong"], "error nan"),
        ("backward", ["ok", "wrong"], "dx: error"),
        ("torch", ["failed", "failed"], "No Triton kernel ran"),
        ("refuses", ["failed", "failed"], "Has no such thing"),
    ],
)
def test_ours_is_timed_only_if_right_and_on_triton(toy, behaviour, statuses, said):
    result = trial(toy, ours=behaviour).finish()
    ours = rows_of(result, "fusedformer")
    assert [row.status for row in ours] == statuses
    assert [row.seconds is not None for row in ours] == [status == "ok" for status in statuses]
    assert said in result.problems[-1]


def test_checks_come_first_and_samples_alternate(toy):
    log = []
    trial(toy, log=log).finish()
    activities = [doing.activity for doing in log]
    assert "check" not in activities[activities.index("timing") :]
    sampled = [name for name, _ in itertools.groupby(c for c, what in log if what == "timing")]
    assert sampled[:5] == ["fusedformer", "rival", "naive", "rival", "fusedformer"]


def test_a_failure_while_the_gpu_is_shared_gets_another_chance(toy, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    shared = [True]
    crowded = support.BEHAVIOURS["memory"]
    monkeypatch.setitem(
        support.BEHAVIOURS, "torch", lambda x: (crowded if shared[0] else support.formula)(x)
    )
    attempt = trial(toy)
    attempt.prepare()
    shared[0] = False
    assert all(row.first_call and row.wall for row in rows_of(attempt.finish(), "rival"))


def test_a_candidate_that_breaks_a_capture_is_timed_without_one(toy):
    device = Cpu()
    device.capture = mock.Mock(side_effect=RuntimeError("capture invalidated"))
    for row in trial(toy, device).finish().measurements:
        assert row.device and "capture invalidated" in row.notes[0]

    device.capture = mock.Mock(side_effect=lambda call: call)
    result = trial(toy, device, casualties={Doing("fusedformer", "capture"): "crashed"}).finish()
    assert device.capture.call_count == 4
    assert all(
        row.device and "not in a graph" in row.notes[-1] for row in rows_of(result, "fusedformer")
    )


@pytest.mark.parametrize("casualties", [{}, {Doing("fusedformer", "launch count"): "no CUPTI"}])
def test_a_failed_launch_count_keeps_the_timings(toy, monkeypatch, casualties):
    by_wall_clock = dataclasses.replace(toy, targets=[Target(2.0, metric="wall")])
    monkeypatch.setitem(FAMILIES, toy.name, by_wall_clock)
    counter = mock.Mock(side_effect=RuntimeError("no CUPTI"))
    monkeypatch.setattr("fusedformer.benchmarks.run.trial.count_launches", counter)
    result = trial(toy, casualties=casualties).finish()
    assert not result.problems
    for row in rows_of(result, "fusedformer"):
        assert (row.status, row.launches) == ("ok", None)
        assert row.wall and "no CUPTI" in row.notes[0]


@pytest.mark.gpu
def test_a_graphed_models_memory_includes_what_its_graphs_reserve():
    result = Trial(TrialSpec(tiny("dense-training"), "dry run", brief=True), Gpu(), print).finish()
    assert not result.problems
    (graphed,), (naive,) = rows_of(result, "fusedformer"), rows_of(result, "naive")
    assert graphed.peak_bytes > 2 * 2**20  # The smallest segment that a graph's pool can reserve.
    assert 0 < graphed.launches < naive.launches


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("family", ["padded", "norm", "dense-training"])
def test_a_case_at_its_real_size(family):
    case = FAMILIES[family].case(FAMILIES[family].quick[0])
    result = Trial(TrialSpec(case, "measurement", brief=True), Gpu(), lambda _: None).finish()
    assert not result.problems
    for row in rows_of(result, "fusedformer"):
        assert row.seconds > 0
        assert row.peak_bytes > 0
        assert row.launches if row.device is None else row.device.median < 1.2 * row.wall.median
