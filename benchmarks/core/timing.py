"""Timers, and sampling several of them in turn."""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Ceilings, Timing

Key = TypeVar("Key", bound=Hashable)

Step = Callable[[int], object]
"""One call of a candidate. The argument counts the calls, and so picks the set of inputs."""

Timer = Callable[[], float]
"""Takes one sample: seconds per call."""

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# A graph of this many calls hides its own launch; a larger one only takes longer to capture.
_MOST_CAPTURED_CALLS = 32


@dataclass(frozen=True)
class Effort:
    """How long to sample. A slow candidate stops at `least` samples once `seconds` are spent."""

    sample_seconds: float = 0.004
    least: int = 3
    most: int = 15
    seconds: float = 0.4


REHEARSAL = Effort(sample_seconds=0.0, least=2, most=2)


def wall_timer(device: Device, step: Step, rotation: int, effort: Effort) -> Timer:
    """Eager calls back to back, with one synchronisation after the last."""
    calls = _calls(device, step, rotation, effort)
    loop = _loop(step, calls)
    return lambda: device.wall_seconds(loop) / calls


def device_timer(
    device: Device, step: Step, rotation: int, effort: Effort, *, capture: bool = True
) -> Timer:
    """Replays of one graph that goes through every set of inputs."""
    calls = _calls(device, step, rotation, effort, _MOST_CAPTURED_CALLS)
    loop = device.capture(_loop(step, calls)) if capture else _loop(step, calls)
    loop()  # The first replay uploads the graph.
    replays = max(1, round(effort.sample_seconds / device.device_seconds(loop)))
    repeated = _loop(lambda _: loop(), replays)
    return lambda: device.device_seconds(repeated) / (calls * replays)


def interleave(
    timers: Mapping[Key, Callable[[], float | None]], effort: Effort
) -> dict[Key, Timing]:
    """Sample the timers in turn, so that drift in clocks and temperature falls on all alike.

    A timer that returns `None` has failed, and is left out of the answer.
    """
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for turn in range(effort.most):
        keys = list(samples)
        # Nobody always follows the same neighbour, who may have heated the card.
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
    return Timing(median, (high - low) / median, len(samples))


def rotation_for(device: Device, input_bytes: int) -> int:
    """How many sets of inputs it takes for none to be still in L2 when its turn comes again."""
    return min(max(1, math.ceil(2 * device.cache_bytes / input_bytes)), _MOST_CAPTURED_CALLS)


def copy_steps(device: Device, moved_bytes: int) -> dict[str, Callable[[], Step]]:
    """Two ways to read half of `moved_bytes` and write the other half; cards differ on the best."""

    def start(move: Callable[[torch.Tensor, torch.Tensor], object]) -> Step:
        size, sets = max(1, moved_bytes // 8), rotation_for(device, max(1, moved_bytes // 2))
        pairs = [
            (
                torch.randn(size, device=device.torch_device),
                torch.empty(size, device=device.torch_device),
            )
            for _ in range(sets)
        ]
        return lambda call: move(*pairs[call % sets])

    return {
        "copy (memcpy)": lambda: start(lambda source, target: target.copy_(source)),
        "copy (kernel)": lambda: start(lambda source, target: torch.neg(source, out=target)),
    }


def measure_ceilings(device: Device, effort: Effort) -> Ceilings:
    """What this card does at best, right now, on a large GEMM and a large copy."""
    size, moved = (8192, 2**30) if device.torch_device.type == "cuda" else (32, 2**16)

    def gemm(dtype: torch.dtype) -> Step:
        left, right, out = torch.randn(3, size, size, device=device.torch_device, dtype=dtype)
        return lambda _: torch.matmul(left, right.T, out=out)

    copies = {name: start() for name, start in copy_steps(device, moved).items()}
    steps = {name: gemm(dtype) for name, dtype in DTYPES.items()} | copies
    for step in steps.values():
        step(0)
    times = interleave(
        {k: device_timer(device, step, 1, effort) for k, step in steps.items()}, effort
    )
    return Ceilings(
        gemm_flops={name: 2 * size**3 / times[name].median for name in DTYPES},
        copy_bytes=moved / min(times[name].median for name in copies),
    )


def _calls(device: Device, step: Step, rotation: int, effort: Effort, most: int = 1000) -> int:
    """Whole turns of the rotation that fill about one sample."""
    turn = device.wall_seconds(_loop(step, rotation))
    return rotation * max(1, min(round(effort.sample_seconds / turn), most // rotation))


def _loop(step: Step, calls: int) -> Callable[[], None]:
    def loop() -> None:
        for call in range(calls):
            step(call)

    return loop
