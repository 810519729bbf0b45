"""The model is only evidence if it catches synchronisation bugs. Plant some, one at a time."""

import pytest
import torch

from fusedformer.kernels.attention.hopper import (
    backward,
    backward_loads,
    forward,
    launch,
    pipeline,
    smem,
)
from tests.kernels.attention.harness import qkv
from tests.kernels.attention.hopper.cases import BF16, check
from tests.kernels.attention.hopper.machine import ProtocolError
from tests.kernels.attention.hopper.stand_in import modelled_card

SCHEDULES = 12

# The function, the text to replace in it, and the replacement.
BUGS = {
    "producer never waits": (pipeline.reserve, "mbarrier.wait(", "("),
    "producer waits a lap ahead": (pipeline.reserve, " ^ 1", ""),
    "slot freed by one consumer": (pipeline.new_ring, "CONSUMERS), notes", "1), notes"),
    "release without a barrier": (pipeline.release, "sync_threads()", "pass"),
    "notes published without a barrier": (pipeline.publish, "sync_threads()", "pass"),
    "too many bytes expected": (pipeline.publish, "(full, BYTES)", "(full, BYTES + 16)"),
    "too few bytes expected": (backward_loads._load_keys, "4 * k.block", "2 * k.block"),
    "store without a fence": (smem.stage, "fence()", "pass"),
    "staging reused in flight": (smem.stage, "tma_wait(0)", "pass"),
    "only one thread awaits TMA": (smem.stage, "tma_wait(0)\n    sync_threads()", "tma_wait(0)"),
    "V not awaited": (forward._start_sums, "receive(shared.weighted, step)", "pass"),
    "scores read in flight": (forward._consume, "wgmma_wait(1,", "wgmma_wait(2,"),
    "turn never passed": (forward._pass_turn, "mbarrier.arrive(", "("),
    "exit with a store in flight": (forward._consume, "tma_wait(0)", "pass"),
    "K freed before its product ends": (
        forward._consume,
        "dots = wgmma_wait(1, deps=[pending])\n        release(shared.keys, step)",
        "release(shared.keys, step)\n        dots = wgmma_wait(1, deps=[pending])",
    ),
    "exchange not awaited": (backward._start_dq, "mbarrier.wait(", "("),
    "exchange without a fence": (backward._start_dq, "fence()", "pass"),
    "exchange in one buffer": (backward._exchanged, "(done & 1)", "(done & 0)"),
}


def _run_schedules():
    for seed in range(SCHEDULES):
        torch.manual_seed(seed)
        with modelled_card(seed):
            check(*qkv("cpu", (1, 1, 260, 128), dtype=BF16), causal=True)


@pytest.fixture(autouse=True)
def _one_program(monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 1)


def test_the_kernels_pass_these_schedules():
    _run_schedules()


@pytest.mark.parametrize("bug", BUGS)
def test_the_model_catches(bug, monkeypatch):
    function, old, new = BUGS[bug]
    assert function.src.count(old) == 1
    planted = {}
    exec(function.src.replace(old, new), function.fn.__globals__, planted)
    monkeypatch.setattr(function, "fn", planted[function.__name__])
    with pytest.raises(AssertionError) as caught:
        _run_schedules()
    assert caught.type is ProtocolError or "accuracy rule" in str(caught.value)
