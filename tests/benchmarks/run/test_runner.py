"""Running cases in child processes."""

import math
import multiprocessing
import operator
import os
import time

import pytest

from fusedformer.benchmarks.core.device import Cpu
from fusedformer.benchmarks.run import runner
from fusedformer.benchmarks.run.runner import Limits, run_cases
from fusedformer.benchmarks.run.trial import TrialSpec
from fusedformer.benchmarks.run.workers import Lost, Pool
from tests.benchmarks import support
from tests.benchmarks.support import rows_of


def in_children(monkeypatch, cases, **limits):
    monkeypatch.setattr(runner, "serve", support.serve_with_toy)
    log = []
    specs = [TrialSpec(case, "dry run") for case in cases]
    found = run_cases(specs, Cpu(), Limits(jobs=2, **limits), lambda *event: log.append(event))
    return {result.case.key: result for result in found}, log


@pytest.mark.slow
def test_a_crash_costs_only_the_candidate_and_the_gpu_is_taken_in_turn(toy, monkeypatch):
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


@pytest.mark.slow
def test_a_pool_keeps_order_and_replaces_lost_workers():
    pool = Pool(1, limit=2)
    try:
        assert pool.map(operator.neg, [1, 2], math.inf) == [-1, -2]
        assert pool.map(time.sleep, [3600, 0], math.inf) == [Lost("hung: nothing for 2 s"), None]
        assert pool.map(os._exit, [3], math.inf) == [Lost("crashed: exit code 3")]
        with pytest.raises(TimeoutError):
            pool.map(time.sleep, [3600], time.monotonic() + 0.1)
    finally:
        pool.close()
