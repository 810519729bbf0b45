"""The simulator is only evidence if it catches synchronisation bugs. Plant some, one at a time."""

import contextlib
import copy
import re
import sys
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from triton.runtime.jit import JITCallable

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.hopper import (
    backward,
    backward_producer,
    forward,
    pipeline,
    scheduler,
    smem,
)
from fusedformer.kernels.runtime.launch import record_launches
from tests.kernels.attention.harness import qkv
from tests.kernels.attention.hopper.cases import BF16, ON_HOPPER, programs
from tests.support import simulator

pytestmark = [*ON_HOPPER, pytest.mark.simulated]

FORWARD, BACKWARD = "attention_hopper_forward", "attention_hopper_backward"
SCHEDULES = 6
RACE, DEADLOCK = "shared race", "deadlock"
UNFENCED_WRITE, UNFENCED_READ = (
    "write without proxy fence",
    "read then TMA write without proxy fence",
)
BROKEN_PROTOCOL = f"{RACE}|too many arrivals|outlives its mbarrier's phase"

BARRIER, FENCE = "bar", "fence.proxy.async"
WAIT, ARRIVE, STORE_WAIT = "mbarrier.try_wait", "mbarrier.arrive", "cp.async.bulk.wait_group"


class Omission(NamedTuple):
    kernel: str
    opcode: str
    functions: list[JITCallable]
    symptom: str


class Edit(NamedTuple):
    kernel: str
    function: JITCallable
    old: str
    new: str
    symptom: str


OMISSIONS = {
    "producer never waits": Omission(FORWARD, WAIT, [pipeline.producer_acquire], BROKEN_PROTOCOL),
    "release without a barrier": Omission(FORWARD, BARRIER, [pipeline.consumer_release], RACE),
    "release without a fence": Omission(FORWARD, FENCE, [pipeline.consumer_release], UNFENCED_READ),
    "store without a fence": Omission(
        FORWARD, FENCE, [smem.stage_for_tma, smem.send_rows], UNFENCED_WRITE
    ),
    "staging reused in flight": Omission(FORWARD, STORE_WAIT, [smem.stage_for_tma], RACE),
    "only one thread awaits TMA": Omission(BACKWARD, BARRIER, [smem.stage_for_tma], RACE),
    "turn never passed": Omission(FORWARD, ARRIVE, [forward._pass_turn], DEADLOCK),
    "exit with a store in flight": Omission(
        FORWARD, STORE_WAIT, [forward._consume], "exit with TMA"
    ),
    "exchange not awaited": Omission(BACKWARD, WAIT, [backward._start_dq], RACE),
    "exchange without a fence": Omission(BACKWARD, FENCE, [backward._start_dq], UNFENCED_WRITE),
}

K_WAIT = "dots = wgmma_wait(1, deps=[pending])"
K_RELEASE = "consumer_release(smem.k_pipeline, step, ONLY_WGMMA_READ=scoring.dropout is None)"
EDITS = {
    "producer waits a lap ahead": Edit(FORWARD, pipeline.producer_acquire, " ^ 1", "", DEADLOCK),
    "stage freed by one consumer": Edit(
        FORWARD, pipeline.new_pipeline, "CONSUMERS), metadata", "1), metadata", RACE
    ),
    # The producer is one warp, whose lanes move together here. So move the write, not the barrier.
    "metadata written after the commit": Edit(
        FORWARD,
        scheduler.commit_end,
        "write_metadata(pipeline, step, 0, END)\n    producer_commit(pipeline, step, 0)",
        "producer_commit(pipeline, step, 0)\n    write_metadata(pipeline, step, 0, END)",
        RACE,
    ),
    "too many bytes expected": Edit(
        FORWARD, pipeline.producer_commit, "(full, BYTES)", "(full, BYTES + 16)", DEADLOCK
    ),
    "too few bytes expected": Edit(
        BACKWARD, backward_producer._load_keys, "4 * k.block", "2 * k.block", BROKEN_PROTOCOL
    ),
    "V not awaited": Edit(FORWARD, forward._start_sums, "consumer_wait(", "(", RACE),
    "scores read in flight": Edit(
        FORWARD, forward._consume, "wgmma_wait(1,", "wgmma_wait(2,", "accumulator used in flight"
    ),
    "K freed before its product ends": Edit(
        FORWARD,
        forward._consume,
        f"{K_WAIT}\n        {K_RELEASE}",
        f"{K_RELEASE}\n        {K_WAIT}",
        RACE,
    ),
    "exchange in one buffer": Edit(BACKWARD, backward._exchanged, "(done & 1)", "(done & 0)", RACE),
}


@pytest.fixture
def launches():
    """Both kernels' launches, by name. One program walks several tiles of several work tiles."""
    with programs(1), tiles.forced(family="hopper"), record_launches() as recorded:
        out = ff.attention(*qkv("cuda", (1, 1, 260, 128), dtype=BF16), dropout_p=0.1)
        out.backward(torch.ones_like(out))
    return {launch.name: launch for launch in recorded}


def edited(bug, kernel, monkeypatch):
    """A copy of `kernel` that will be compiled anew, with the bug."""
    assert bug.function.src.count(bug.old) == 1
    monkeypatch.setattr(bug.function, "_src", bug.function.src.replace(bug.old, bug.new))
    # Each function remembers a hash of all that it calls, by which Triton finds compiled code.
    for name, module in list(sys.modules.items()):
        if name.startswith(forward.__package__):
            for value in vars(module).values():
                if isinstance(value, JITCallable):
                    monkeypatch.setattr(value, "hash", None)
    planted = copy.copy(kernel)
    planted.device_caches = defaultdict(planted.create_binder)
    return planted


def problems_of(kernel, launch):
    """What the simulator finds under several random schedules."""
    for _ in range(SCHEDULES):
        with contextlib.suppress(RuntimeError):  # The findings say what it was.
            kernel.run(*launch.args, grid=launch.grid, warmup=False, **launch.options)
    assert simulator.history.kernels[-SCHEDULES:] == [launch.name] * SCHEDULES
    problems = {x.problem for x in simulator.history.findings if x.kernel == launch.name}
    simulator.history.clear()
    return "; ".join(problems)


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_the_kernels_pass_these_schedules(name, launches):
    assert not problems_of(launches[name].kernel, launches[name])


@pytest.mark.parametrize("name", OMISSIONS)
def test_a_missing_instruction_is_caught(name, launches):
    from tests.support.simulator.mutation import skipping

    bug = OMISSIONS[name]
    launch = launches[bug.kernel]
    with skipping(bug.opcode, *(function.fn for function in bug.functions)):
        problems = problems_of(launch.kernel, launch)
    assert re.search(bug.symptom, problems)


@pytest.mark.parametrize("name", EDITS)
def test_a_wrong_line_is_caught(name, launches, monkeypatch):
    bug = EDITS[name]
    launch = launches[bug.kernel]
    assert re.search(bug.symptom, problems_of(edited(bug, launch.kernel, monkeypatch), launch))
