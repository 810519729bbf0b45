"""The timers, on a clock that only the steps move."""

import itertools

import pytest

from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Cpu


class Scripted(Cpu):
    now = 0.0

    def wall_seconds(self, call):
        start = self.now
        call()
        return self.now - start

    host_seconds = wall_seconds


@pytest.mark.parametrize(
    ("make", "least"),
    [(timing.wall_timer, 100), (timing.device_timer, 100), (timing.host_timer, 60)],
)
def test_timers_give_seconds_per_call_over_whole_rotations(make, least):
    device, calls, turns = Scripted(), [], itertools.cycle(range(3))

    def step():
        calls.append(next(turns))
        device.now += (1e-5, 2e-5, 6e-5)[calls[-1]]

    timer = make(device, step, 3, timing.Effort())
    calls.clear()
    assert timer() == pytest.approx(3e-5)
    assert len(calls) > least
    assert calls == [0, 1, 2] * (len(calls) // 3)


def test_a_compilation_is_no_part_of_host_time():
    device, costs = Scripted(), itertools.chain([0.01, 1.0], itertools.repeat(0.01))

    def step():
        device.now += next(costs)

    timer = timing.host_timer(device, step, 1, timing.Effort())
    assert timing.interleave({"": timer}, timing.Effort())[""].best == pytest.approx(0.01)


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
    ceilings = timing.measure_ceilings(device, timing.LEAST_EFFORT)
    assert ceilings.gemm_flops["bf16"] == pytest.approx(2 * 32**3 / 1e-3)
    for move in timing.COPIES.values():
        written = timing.copy_step(move, 2**16, device.torch_device)()
        assert 2 * written.nbytes == pytest.approx(ceilings.copy_bytes * 1e-3)
