"""Timers, and sampling several of them in turn."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fusedformer.benchmarks.core.device import Call, Device, device_for
from fusedformer.benchmarks.core.records import DTYPES, Ceilings, Timing

Key = TypeVar("Key", bound=Hashable)
Move = Callable[[Tensor, Tensor], object]

Timer = Callable[[], float]
"""Takes one sample: seconds per call."""

COPIES: dict[str, Move] = {
    "copy (memcpy)": lambda source, target: target.copy_(source),
    "copy (kernel)": lambda source, target: torch.neg(source, out=target),
}
"""GPUs differ on which is the faster."""

# A graph of this many calls hides its own launch; a larger one only takes longer to capture.
_MOST_CAPTURED_CALLS = 32
# More calls than this could fill the launch queue, and the host would spin while it waits.
_MOST_QUEUED_CALLS = 64


@dataclass(frozen=True)
class Effort:
    """How long to sample. A slow candidate stops at `least` samples once `seconds` are spent."""

    sample_seconds: float = 0.004
    least: int = 3
    most: int = 15
    seconds: float = 0.4


LEAST_EFFORT = Effort(sample_seconds=0.0, least=2, most=2)
"""For runs whose times mean nothing."""


def wall_timer(device: Device, step: Call, rotation: int, effort: Effort) -> Timer:
    """Eager calls back to back, with one synchronisation after the last."""
    calls = _calls(device.wall_seconds, step, rotation, effort)
    loop = repeated(step, calls)
    return lambda: device.wall_seconds(loop) / calls


def device_timer(
    device: Device, step: Call, rotation: int, effort: Effort, *, capture: bool = True
) -> Timer:
    """Replays of one graph that goes through every set of inputs."""
    calls = _calls(device.wall_seconds, step, rotation, effort, _MOST_CAPTURED_CALLS)
    loop = device.capture(repeated(step, calls)) if capture else repeated(step, calls)
    loop()  # The first replay uploads the graph.
    replays = max(1, round(effort.sample_seconds / device.device_seconds(loop)))
    return lambda: device.device_seconds(repeated(loop, replays)) / (calls * replays)


def host_timer(device: Device, step: Call, rotation: int, effort: Effort) -> Timer:
    """Of many short loops, the best has met no compiler, no collector and no other process."""
    calls = _calls(device.host_seconds, step, rotation, effort, _MOST_QUEUED_CALLS)
    loop = repeated(step, calls)
    return lambda: device.host_seconds(loop) / calls


def interleave(
    timers: Mapping[Key, Callable[[], float | None]], effort: Effort
) -> dict[Key, Timing]:
    """Sample the timers in turn, so that drift in clocks and temperature falls on all alike.

    A timer that returns `None` has failed, and is left out of the answer.
    """
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for turn in range(effort.most):
        keys = list(samples)
        # Nobody always follows the same neighbour, who may have heated the GPU.
        for key in keys if turn % 2 == 0 else reversed(keys):
            if turn >= effort.least and sum(samples[key]) > effort.seconds:
                continue
            sample = timers[key]()
            if sample is None:
                del samples[key]
            else:
                samples[key].append(sample)
    return {key: summarise(values) for key, values in samples.items()}


def summarise(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, (high - low) / median, len(samples), min(samples))


def repeated(step: Call, calls: int) -> Call:
    def loop() -> None:
        for _ in range(calls):
            step()

    return loop


def in_turn(steps: Iterable[Call]) -> Call:
    """A step that takes the next of `steps` on each call, round and round."""
    turns = itertools.cycle(list(steps))
    return lambda: next(turns)()


def rotation_for(device: torch.device, moved_bytes: int) -> int:
    """How many sets of tensors it takes for none to be still in L2 when its turn comes again."""
    # Up to half of what moves is output, whose memory every call reuses.
    sets = math.ceil(4 * device_for(device).cache_bytes / max(1, moved_bytes))
    return min(max(1, sets), _MOST_CAPTURED_CALLS)


def copy_step(move: Move, moved_bytes: int, device: torch.device) -> Call:
    """Reads half of `moved_bytes` and writes the other half."""
    size = max(1, moved_bytes // 8)
    return in_turn(
        functools.partial(move, torch.randn(size, device=device), torch.empty(size, device=device))
        for _ in range(rotation_for(device, moved_bytes))
    )


def measure_ceilings(device: Device, effort: Effort) -> Ceilings:
    """What this GPU does at best, right now, on a large GEMM and a large copy."""
    size, moved = (32, 2**16) if effort == LEAST_EFFORT else (8192, 2**30)

    def gemm(dtype: torch.dtype) -> Call:
        left, right, out = torch.randn(3, size, size, device=device.torch_device, dtype=dtype)
        return lambda: torch.matmul(left, right.T, out=out)

    steps = {name: gemm(dtype) for name, dtype in DTYPES.items()}
    steps |= {name: copy_step(move, moved, device.torch_device) for name, move in COPIES.items()}
    for step in steps.values():
        step()
    timers = {name: device_timer(device, step, 1, effort) for name, step in steps.items()}
    times = interleave(timers, effort)
    return Ceilings(
        gemm_flops={name: 2 * size**3 / times[name].median for name in DTYPES},
        copy_bytes=moved / min(times[name].median for name in COPIES),
    )


def _calls(
    clock: Callable[[Call], float], step: Call, rotation: int, effort: Effort, most: int = 1000
) -> int:
    """Whole turns of the rotation that fill about one sample."""
    turn = clock(repeated(step, rotation))
    return rotation * max(1, min(round(effort.sample_seconds / turn), most // rotation))
