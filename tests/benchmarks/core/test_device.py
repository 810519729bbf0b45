"""The seam to the GPU, on a real or the simulated one."""

import time

import pytest
import torch

from fusedformer.benchmarks.core.device import ASSUMED_LAUNCH_SECONDS, Cpu, Gpu
from fusedformer.benchmarks.core.launches import count_launches
from fusedformer.benchmarks.run.runner import default_jobs

MIB = 2**20
gpu = pytest.mark.gpu


def empty(mebibytes, **options):
    return torch.empty(mebibytes * MIB // 4, device="cuda", **options)


def test_waiting_is_not_host_time():
    assert Cpu().host_seconds(lambda: time.sleep(0.05)) < 0.025


@gpu
def test_a_capture_repeats_the_device_work_without_the_host_work():
    device, counter, calls = Gpu(), torch.zeros((), device="cuda"), []
    replay = device.capture(lambda: calls.append(counter.add_(1)))
    assert (len(calls), counter.item()) == (2, 1)  # The warm-up ran, and the capture did not.
    assert 0 < device.device_seconds(replay) < 0.1
    assert (len(calls), counter.item()) == (2, 2)
    assert count_launches(lambda: (replay(), counter.neg()), device) == 2


@gpu
def test_an_ops_peak_does_not_count_the_last_gradients_as_held():
    device, x, incoming = Gpu(), empty(1, requires_grad=True), empty(1)

    def step():
        return torch.autograd.grad(x.neg(), x, incoming)

    peaks = set()
    for _ in range(30):
        step()
        peaks.add(device.peak_bytes(step))
    assert peaks == {2 * MIB}


@gpu
def test_a_graph_holds_all_that_it_reserves():
    device = Gpu()
    device.capture(lambda: empty(1).zero_())  # Whatever the first capture sets up.
    device.release()
    held, reserved = device.held_bytes(), torch.cuda.memory_reserved()
    replay = device.capture(lambda: [empty(size).zero_().sum() for size in (12, 24)])
    device.release()
    grown = torch.cuda.memory_reserved() - reserved
    assert grown >= 24 * MIB
    assert device.peak_bytes(replay) < MIB
    assert device.held_bytes() - held == pytest.approx(grown, abs=2 * MIB)


@gpu
def test_simulated_launches_are_charged_for(monkeypatch):
    device, x = Gpu(), torch.zeros((), device="cuda")
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    charged = device.host_seconds(lambda: x.neg().neg())
    assert charged == pytest.approx(2 * ASSUMED_LAUNCH_SECONDS * device.simulated)


@gpu
def test_the_description_with_and_without_nvidia_smi(monkeypatch, tmp_path):
    device, properties = Gpu(), torch.cuda.get_device_properties()
    smi = tmp_path / "nvidia-smi"
    smi.write_text(
        f'#!/bin/sh\ncase "$*" in *GPU-{properties.uuid}*=clocks.sm*) echo 1755;; '
        f"*GPU-{properties.uuid}*) echo '580.1, 1980, 2619, 700.00';; esac\n"
    )
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert device.clock_mhz() == 1755
    expected = {"architecture": f"sm_{properties.major}{properties.minor}"}
    assert device.describe().items() >= (expected | {"power limit, W": "700.00"}).items()
    smi.unlink()
    assert (device.clock_mhz(), device.describe()["driver"]) == (None, "unknown")
    assert device.computes
    device.simulated = False
    assert 1 <= default_jobs(device) <= properties.total_memory // 2**32
