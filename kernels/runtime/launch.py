"""The one way to start a kernel, on a GPU or on what stands in for one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusedformer.kernels.runtime.backend import offline
from fusedformer.kernels.runtime.context import process, thread, without_plans


class Launch(NamedTuple):
    """One start of a kernel. `options` holds compile-time arguments and Triton's own options."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)


_observers: list[Callable[[Launch], None]] = []


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *args: Any,
    warps: int = 4,
    stages: int = 1,
    **options: Any,
) -> None:
    """Run `kernel[grid](*args, **options)` on `device` and its current stream.

    CPU tensors go to the interpreter. Meta tensors and empty grids run nothing.
    """
    if 0 in grid:
        return
    options["num_warps"], options["num_stages"] = warps, stages
    options["enable_fp_fusion"] = True  # No longer the default from Triton 3.10 on.
    described = Launch(kernel, grid, args, options)
    if thread.recorder is not None:
        thread.recorder.launch(described, device)
    else:
        run_launch(described, device)


def run_launch(launch: Launch, device: torch.device) -> Any:
    """Start a kernel through Triton's JIT. On a GPU, return the compiled kernel that ran."""
    for observe in _observers:
        observe(launch)
    if device.type == "cpu":
        if offline.run_interpreted is None:
            raise RuntimeError(f"{launch.name} got CPU tensors outside `ff.interpret()`")
        offline.run_interpreted(launch)
    if device.type != "cuda":
        return None
    start = launch.kernel[launch.grid]
    if not _ranges.enabled and device.index == torch.cuda.current_device():
        return start(*launch.args, **launch.options)
    with torch.cuda.device(device), torch.cuda.nvtx.range(launch.name):
        return start(*launch.args, **launch.options)


@contextlib.contextmanager
def observe_launches(observer: Callable[[Launch], None]) -> Iterator[None]:
    """Call `observer` before each launch. Meanwhile no call takes a plan, so none is missed."""
    _observers.append(observer)
    try:
        with without_plans():
            yield
    finally:
        _observers.remove(observer)


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. The list keeps their tensors alive."""
    launches: list[Launch] = []
    with observe_launches(launches.append):
        yield launches


class _Ranges:
    enabled = os.environ.get("FUSEDFORMER_NVTX") == "1"


_ranges = _Ranges()
if _ranges.enabled:
    process.watchers.append(None)


@contextlib.contextmanager
def nvtx_ranges() -> Iterator[None]:
    """Put an NVTX range around each launch, as `FUSEDFORMER_NVTX=1` does for a whole process."""
    before, _ranges.enabled = _ranges.enabled, True
    try:
        with without_plans():
            yield
    finally:
        _ranges.enabled = before


def ceil_div(count: int, step: int) -> int:
    """`triton.cdiv` for the host, at a tenth of its cost."""
    return (count + (step - 1)) // step


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`, and at least 1."""
    return 1 << max(count - 1, 0).bit_length()
