"""The figures of one step: its time and memory, and where the time goes."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.core.launches import count_launches, fused_kernel_names
from fusedformer.benchmarks.core.records import Timing
from fusedformer.benchmarks.profile.record import record
from fusedformer.benchmarks.profile.trace import Activity, busy_seconds
from fusedformer.kernels.runtime.launch import nvtx_ranges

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

    wall: Timing
    """Measured with the profiler off."""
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
    def seconds(self) -> float:
        return self.wall.median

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


def profile_step(
    step: Call, device: Device, timing: Timing, ranges: AbstractContextManager[object], path: Path
) -> StepProfile:
    """Measure all but the time. `ranges` marks the modules in the trace, which goes to `path`."""
    held, peak = device.held_bytes(), device.peak_bytes(step)
    record(step, device)  # The profiler's own start-up would land on the first kernels.
    with ranges, nvtx_ranges(), fused_kernel_names() as fused:
        trace = record(step, device, keep=path)
    activities = trace.kernels() if device.is_gpu else trace.operators()
    seen = device.is_gpu and bool(activities)
    return StepProfile(
        timing,
        _by_name(activities),
        _by_module(activities),
        frozenset(fused),
        path,
        launches=len(activities) if seen else count_launches(step, device),
        host_syncs=trace.host_syncs() if seen else None,
        idle_share=max(0.0, 1 - busy_seconds(activities) / timing.median) if seen else None,
        peak_bytes=None if peak is None else held + peak,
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
