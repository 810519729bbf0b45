"""Profile one step of a model, before and after `swap`."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Cpu, Device, Gpu
from fusedformer.benchmarks.core.launches import fused_kernel_names
from fusedformer.benchmarks.profile.record import module_ranges, record
from fusedformer.benchmarks.profile.trace import Activity, busy_seconds
from fusedformer.kernels.runtime.launch import nvtx_ranges
from fusedformer.transformer.swap.api import SwapReport, swap, unswap
from fusedformer.transformer.swap.mechanism import layers_of

_WARM_UP = 3
_EFFORT = timing.Effort(least=3, most=9, seconds=1.0)
# A GPU that is idle for more than this share of a step is waiting for the host.
_STARVED = 1 / 3
_KINDS = {
    "attention": r"attention|attn|fmha|flash|sdpa",
    "matrix products": r"gemm|gemv|nvjet|cutlass|cublas|xmma|conv(?!ert)|aten::(add|b|badd)?b?mm",
}
_OTHER = "memory traffic (elementwise, norms, reductions, copies)"


@dataclass(frozen=True)
class Total:
    seconds: float
    calls: int


@dataclass(frozen=True)
class StepProfile:
    """One step. Without a GPU, operators take the place of kernels and the last four are `None`."""

    seconds: float
    """The median wall time, measured with the profiler off."""
    kernels: dict[str, Total]
    """By name, the costliest first."""
    modules: dict[str, tuple[float, float]]
    """Seconds of each module's own kernels, forward and backward; its submodules' are not in."""
    fused_kernels: frozenset[str]
    trace: Path
    launches: int | None
    host_syncs: int | None
    idle_share: float | None
    peak_bytes: int | None

    @property
    def bound(self) -> str:
        """What bounds the step, in words."""
        if self.idle_share is not None and self.idle_share > _STARVED:
            cause = "its syncs and launches" if self.host_syncs else "its launches"
            return f"the host ({cause}): the GPU is idle {self.idle_share:.0%} of the time"
        kinds: dict[str, float] = {}
        for name, total in self.kernels.items():
            matches = (kind for kind, words in _KINDS.items() if re.search(words, name.lower()))
            kind = next(matches, _OTHER)
            kinds[kind] = kinds.get(kind, 0.0) + total.seconds
        if not any(kinds.values()):
            return "unknown: the profiler saw no kernel"
        largest = max(kinds, key=kinds.__getitem__)
        return f"{largest}: {kinds[largest] / sum(kinds.values()):.0%} of the time at work"


@dataclass(frozen=True)
class Profile:
    """The result of `profile`. Printing it gives the tables of `fusedformer profile`."""

    before: StepProfile
    after: StepProfile
    swap: SwapReport
    on_gpu: bool

    def __str__(self) -> str:
        from fusedformer.benchmarks.report.document import plain_text
        from fusedformer.benchmarks.report.profile import describe

        return plain_text(describe(self))


def profile(
    model: nn.Module,
    step: Callable[[], object],
    *,
    folder: str | Path = ".",
    name: str = "profile",
) -> Profile:
    """Profile `step`, which runs `model`, first as it is and then after `swap`.

    `step` is called a dozen times or so on each side. The model is left unswapped. The traces go to
    `folder`, as `<name>-before.trace.json` and `<name>-after.trace.json`; if those exist, a number
    is added to the name.
    """
    if not isinstance(model, nn.Module) or not callable(step):
        raise TypeError(
            "profile expects a torch.nn.Module and a function that runs one step, got "
            f"{type(model).__name__} and {type(step).__name__}. "
            "Call it as profile(model, lambda: model(x).mean().backward())."
        )
    devices = (x.device for x in (*model.parameters(), *model.buffers()) if x.is_cuda)
    gpu = next(devices, None)
    endings = ["-before.trace.json", "-after.trace.json"]
    before_file, after_file = free_paths(Path(folder), name, endings)
    if any(layers_of(module) for module in model.modules()):
        raise ValueError(
            "profile expects a model that is not swapped yet, so that there is a 'before'. "
            "Call unswap(model) first."
        )
    with torch.cuda.device(gpu or -1):
        device = Gpu() if gpu else Cpu()
        # Both sides are timed first, because a profiler that has run slows later launches.
        unprofiled = _time_step(step, device)
        with _swapped(model) as report:
            unprofiled_after = _time_step(step, device)
            after = _profile_step(model, step, device, after_file, *unprofiled_after)
        before = _profile_step(model, step, device, before_file, *unprofiled)
    return Profile(before, after, report, gpu is not None)


@contextlib.contextmanager
def _swapped(model: nn.Module) -> Iterator[SwapReport]:
    try:
        yield swap(model)
    finally:
        unswap(model)


def free_paths(folder: Path, name: str, endings: list[str]) -> list[Path]:
    """`name` with each ending, numbered if that is what it takes to overwrite nothing."""
    paths, number = [folder / f"{name}{ending}" for ending in endings], 1
    while any(path.exists() for path in paths):
        number += 1
        paths = [folder / f"{name}-{number}{ending}" for ending in endings]
    return paths


def _time_step(step: Callable[[], object], device: Device) -> tuple[float, int | None]:
    """The wall time and the peak memory, weights included."""
    for _ in range(_WARM_UP):
        step()
    held = device.held_bytes()
    peak = device.peak_bytes(step)
    seconds = timing.interleave({"": lambda: device.wall_seconds(step)}, _EFFORT)[""].median
    return seconds, None if peak is None else held + peak


def _profile_step(
    model: nn.Module,
    step: Callable[[], object],
    device: Device,
    path: Path,
    seconds: float,
    peak_bytes: int | None,
) -> StepProfile:
    on_gpu = device.torch_device.type == "cuda"
    record(step, device)  # The profiler's own start-up would land on the first kernels.
    with module_ranges(model), nvtx_ranges(), fused_kernel_names() as fused:
        trace = record(step, device, keep=path)
    activities = trace.kernels() if on_gpu else trace.operators()
    seen = on_gpu and bool(activities)
    return StepProfile(
        seconds,
        _by_name(activities),
        _by_module(activities),
        frozenset(fused),
        path,
        launches=len(activities) if seen else None,
        host_syncs=trace.host_syncs() if seen else None,
        idle_share=max(0.0, 1 - busy_seconds(activities) / seconds) if seen else None,
        peak_bytes=peak_bytes,
    )


def _by_name(activities: list[Activity]) -> dict[str, Total]:
    calls = Counter(activity.name for activity in activities)
    seconds = dict.fromkeys(calls, 0.0)
    for activity in activities:
        seconds[activity.name] += activity.seconds
    names = sorted(calls, key=seconds.__getitem__, reverse=True)
    return {name: Total(seconds[name], calls[name]) for name in names}


def _by_module(activities: Iterable[Activity]) -> dict[str, tuple[float, float]]:
    totals: dict[str, list[float]] = {}
    for activity in activities:
        totals.setdefault(activity.module, [0.0, 0.0])[activity.backward] += activity.seconds
    return {name: (forward, backward) for name, (forward, backward) in totals.items()}
