"""`profile`."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Call, Cpu, Device, device_for
from fusedformer.benchmarks.model.passes import (
    Backward,
    evaluating,
    gradients_set_aside,
    with_backward,
)
from fusedformer.benchmarks.model.routes import Routing
from fusedformer.benchmarks.model.sides import both_sides, check_arguments, gpu_of
from fusedformer.benchmarks.profile.files import free_paths
from fusedformer.benchmarks.profile.record import module_ranges
from fusedformer.benchmarks.profile.result import Profile
from fusedformer.benchmarks.profile.step import StepProfile, profile_step
from fusedformer.benchmarks.report.document import web_page
from fusedformer.kernels.runtime.files import check_writable, write_atomically

_WARM_UP = 3
_EFFORT = timing.Effort(least=7, most=15, seconds=1.0)


class _Column(NamedTuple):
    """One way to run the step. `switch` puts the model on its side of the swap."""

    switch: Callable[[], None]
    step: Call
    ranges: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def profile(
    model: nn.Module,
    step: Callable[[], object],
    *,
    inference: bool = False,
    compile: bool = False,
    folder: str | Path = ".",
    name: str = "profile",
    **swap_options: Any,
) -> Profile:
    """Time `step` before and after `swap`, in turn, and show where the time goes.

    The model is left as it came, swapped or not. `step` is called dozens of times on each side.

    Args:
        model: If it is swapped already, and no options are given, that swap is the one timed.
        step: Runs `model`. If it returns tensors that need a gradient, backward is added unless
            it runs its own.
        inference: Profile in evaluation mode, without gradients.
        compile: Also time both sides under `torch.compile`.
        folder: Gets `<name>.html`, and a trace for each side, such as `<name>-after.trace.json`.
        name: If those files exist, a number is added to it.
        **swap_options: For `swap`.
    """
    check_arguments("profile", model, step)
    gpu = gpu_of(model)
    titles = ["before", "after", *["compiled-before", "compiled-after"] * compile]
    endings = [".html", *(f"-{title}.trace.json" for title in titles)]
    page, *traces = free_paths(Path(folder), name, endings)
    check_writable(traces[-1])
    with (
        torch.cuda.device(gpu or -1),
        both_sides(model, swap_options) as sides,
        evaluating(model, inference),
        gradients_set_aside(list(model.parameters())),
    ):
        device = device_for(gpu or Cpu.torch_device)
        backward, ranges = Backward(), functools.partial(module_ranges, model)
        eager = with_backward(model, step, backward)
        columns = [_Column(sides.before, eager, ranges), _Column(sides.after, eager, ranges)]
        if compile:
            compiled = with_backward(model, torch.compile(step), backward)
            columns += [_Column(sides.before, compiled), _Column(sides.after, compiled)]
        steps = _measure(columns, device, traces)
        routing = Routing(model, sides)
        if gpu:
            sides.after()
            with routing.observe():
                eager()

    result = Profile(
        before=steps[0],
        after=steps[1],
        swap=sides.report,
        routes=routing.by_module() if gpu else {},
        on_gpu=device.is_gpu,
        simulated=device.simulated,
        backward=backward.ran,
        page=page,
        compiled=(steps[2], steps[3]) if compile else None,
    )
    write_atomically(page, web_page(f"Profile of {type(model).__name__}", result.page_parts()))
    return result


def _measure(columns: list[_Column], device: Device, traces: list[Path]) -> list[StepProfile]:
    # All are timed first, because a profiler that has run slows later launches.
    timers = {index: _timer(column, device) for index, column in enumerate(columns)}
    times = timing.interleave(timers, timing.LEAST_EFFORT if device.simulated else _EFFORT)
    steps = []
    for column, time, trace in zip(columns, times.values(), traces, strict=True):
        _switch_to(column)
        steps.append(profile_step(column.step, device, time, column.ranges(), trace))
    return steps


def _timer(column: _Column, device: Device) -> timing.Timer:
    column.switch()
    timing.repeated(column.step, _WARM_UP)()
    timer = timing.wall_timer(device, column.step, 1, _EFFORT)

    def sample() -> float:
        _switch_to(column)
        return timer()

    return sample


def _switch_to(column: _Column) -> None:
    """The first step after a switch pays for cold caches, so it is not the one measured."""
    column.switch()
    column.step()
