"""Checking and timing one case, and running many in child processes."""

import itertools
import math
import multiprocessing
import operator
import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Cpu, Gpu
from fusedformer.benchmarks.run import runner
from fusedformer.benchmarks.run.runner import Limits, run_cases
from fusedformer.benchmarks.run.trial import Doing, Job, Trial
from fusedformer.benchmarks.run.workers import Lost, Pool
from tests.benchmarks import stand_ins
from tests.benchmarks.stand_ins import run_of


def trial(toy, device=None, log=None, casualties=None, **options):
    job = Job(toy.case(options), "rehearsal", casualties=casualties or {})
    return Trial(job, device or Cpu(), ([] if log is None else log).append)


def rows_of(result, name):
    return [row for row in result.measurements if row.candidate == name]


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
    assert [(row.status, row.time) for row in rows_of(result, "rival")] == [(status, None)] * 2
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
    assert [row.time is not None for row in ours] == [status == "ok" for status in statuses]
    assert said in result.problems[-1]


def test_checks_come_first_and_samples_alternate(toy):
    log = []
    trial(toy, log=log).finish()
    activities = [doing.activity for doing in log]
    assert "check" not in activities[activities.index("timing") :]
    sampled = [name for name, _ in itertools.groupby(c for c, what in log if what == "timing")]
    assert sampled[:5] == ["fusedformer", "rival", "naive", "rival", "fusedformer"]


def test_a_failure_while_the_card_is_shared_gets_another_chance(toy, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(Cpu, "release", lambda self: None)
    shared = [True]
    crowded = stand_ins.BEHAVIOURS["memory"]
    monkeypatch.setitem(
        stand_ins.BEHAVIOURS, "torch", lambda x: (crowded if shared[0] else stand_ins.formula)(x)
    )
    attempt = trial(toy)
    attempt.prepare()
    shared[0] = False
    assert all(row.first_call and row.wall for row in rows_of(attempt.finish(), "rival"))


def test_a_candidate_that_broke_a_capture_is_timed_without_one(toy):
    device = Cpu()
    device.capture = mock.Mock(side_effect=RuntimeError("capture invalidated"))
    log = []
    with pytest.raises(RuntimeError, match="capture invalidated"):
        trial(toy, device, log).finish()
    assert log[-1] == Doing("fusedformer", "capture")

    device.capture = mock.Mock(side_effect=lambda call: call)
    result = trial(toy, device, casualties={log[-1]: "capture invalidated"}).finish()
    assert device.capture.call_count == 4
    assert all(
        row.device and "not in a graph" in row.notes[0] for row in rows_of(result, "fusedformer")
    )


class Scripted(Cpu):
    """A clock that only the steps move."""

    now = 0.0

    def wall_seconds(self, call):
        start = self.now
        call()
        return self.now - start


@pytest.mark.parametrize("make", [timing.wall_timer, timing.device_timer])
def test_timers_give_seconds_per_call_over_whole_rotations(make):
    device, calls = Scripted(), []

    def step(call):
        calls.append(call % 3)
        device.now += (1e-5, 2e-5, 6e-5)[call % 3]

    timer = make(device, step, 3, timing.Effort())
    calls.clear()
    assert timer() == pytest.approx(3e-5)
    assert len(calls) > 100
    assert calls == [0, 1, 2] * (len(calls) // 3)


def test_median_spread_and_the_limit_on_slow_candidates():
    steady = itertools.cycle([1e-3, 2e-3, 3e-3, 4e-3, 90e-3])
    failing = iter([1.0, None])
    timers = {"fast": steady.__next__, "slow": lambda: 1.0, "failing": failing.__next__}
    times = timing.interleave(timers, timing.Effort(least=3, most=5, seconds=0.5))
    assert (times["fast"].median, times["fast"].samples) == (3e-3, 5)
    assert times["fast"].spread == pytest.approx(2 / 3)
    assert times["slow"].samples == 3
    assert "failing" not in times


def test_ceilings_count_flops_and_both_directions_of_a_copy():
    device = Cpu()
    device.wall_seconds = lambda call: call() or 1e-3
    ceilings = timing.measure_ceilings(device, timing.REHEARSAL)
    assert ceilings.gemm_flops["bf16"] == pytest.approx(2 * 32**3 / 1e-3)
    for start in timing.copy_steps(device, 2**16).values():
        assert 2 * start()(0).nbytes == pytest.approx(ceilings.copy_bytes * 1e-3)


def test_the_cuda_seam_against_stand_ins_with_torchs_signatures(monkeypatch, tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(
        '#!/bin/sh\ncase "$*" in *GPU-abc*=clocks.sm*) echo 1755;; '
        "*GPU-abc*) echo '580.1, 1980, 2619, 700.00';; esac\n"
    )
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    properties = SimpleNamespace(
        name="Card", major=9, minor=0, multi_processor_count=132, uuid="abc"
    )
    properties.L2_cache_size, properties.total_memory = 50 * 2**20, 80 * 2**30
    answers = {"current_device": 0, "get_device_properties": properties}
    answers |= {"memory_allocated": 100, "max_memory_allocated": 350}
    others = ["synchronize", "_sleep", "reset_peak_memory_stats", "empty_cache", "Event"]
    for name in (*answers, *others):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
        if name in answers:
            getattr(torch.cuda, name).return_value = answers[name]
    torch.cuda.Event.return_value.elapsed_time.return_value = 2.5
    recorders = mock.MagicMock()
    monkeypatch.setattr("fusedformer.benchmarks.core.device.CudaRecorder", recorders)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)

    gpu, call = Gpu(), mock.Mock()
    assert gpu.device_seconds(call) == 0.0025
    assert gpu.peak_bytes(call) == 250
    assert call.call_count == 2
    gpu.capture(call)()
    recorder = recorders.return_value
    assert [name for name, *_ in recorder.mock_calls] == ["rehearse", "record", "record()"]
    gpu.release()
    assert gpu.clock_mhz() == 1755
    assert gpu.describe().items() >= {"architecture": "sm_90", "power limit, W": "700.00"}.items()
    assert 1 <= runner.default_jobs(gpu) <= 20
    smi.unlink()
    assert (gpu.clock_mhz(), gpu.describe()["driver"]) == (None, "unknown")


def in_children(monkeypatch, cases, **limits):
    monkeypatch.setattr(runner, "serve", stand_ins.serve_with_toy)
    log = []
    found = run_cases(run_of(*cases), Limits(jobs=2, **limits), lambda *event: log.append(event))
    return {result.case.key: result for result in found}, log


def test_a_crash_costs_only_the_candidate_and_the_card_is_taken_in_turn(toy, monkeypatch):
    cases = toy.case({"rival": "crashes"}), toy.case({})
    found, log = in_children(monkeypatch, cases)
    crashed = found[cases[0].key]
    assert [row.status for row in crashed.measurements] == ["ok", "failed", "ok"] * 2
    assert "first call of rival: crashed: Killed" in rows_of(crashed, "rival")[0].notes[0]
    assert all(row.wall for row in found[cases[1].key].measurements)
    timed = [
        index
        for index, (case, doing) in enumerate(log)
        if case == cases[1] and doing.activity == "timing"
    ]
    assert all(case == cases[1] for case, _ in log[timed[0] : timed[-1]])


@pytest.mark.slow
def test_a_hang_of_ours_fails_its_own_case(toy, monkeypatch):
    cases = toy.case({"ours": "hangs"}), toy.case({"rows": -1})
    found, _ = in_children(monkeypatch, cases, silence=15)
    assert "hung: nothing for 15 s" in found[cases[0].key].problems[0]
    assert all(row.wall for row in rows_of(found[cases[0].key], "rival"))
    assert "negative dimension" in found[cases[1].key].failure


def test_the_budget_ends_a_wave_and_its_children(toy, monkeypatch):
    found, _ = in_children(monkeypatch, [toy.case({"ours": "hangs"})], budget=0.2)
    assert not found
    assert not multiprocessing.active_children()


def test_a_pool_keeps_order_and_replaces_lost_workers():
    pool = Pool(1, limit=2)
    try:
        assert pool.map(operator.neg, [1, 2], math.inf) == [-1, -2]
        assert pool.map(os._exit, [3], math.inf) == [Lost("crashed: exit code 3")]
        assert pool.map(time.sleep, [3600, 0], math.inf) == [Lost("hung: nothing for 2 s"), None]
        assert "ValueError" in pool.map(int, ["x"], math.inf)[0].reason
        with pytest.raises(TimeoutError):
            pool.map(time.sleep, [3600], time.monotonic() + 0.1)
    finally:
        pool.close()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["A1", "N1", "M2"])
def test_a_case_on_the_card(family):
    case = FAMILIES[family].case(FAMILIES[family].quick[0])
    result = Trial(Job(case, "measurement", brief=True), Gpu(), lambda _: None).finish()
    assert not result.problems
    for row in rows_of(result, "fusedformer"):
        assert row.time.median > 0
        assert row.peak_bytes > 0
        assert row.launches if family == "M2" else row.device.median < 1.2 * row.wall.median
