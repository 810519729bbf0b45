"""One model on both sides of `swap`, whichever side it arrives on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedformer.transformer.swap.api import SwapReport, report_of, snapshot, swap, unswap
from fusedformer.transformer.swap.mechanism import swap_of


class Sides(NamedTuple):
    """`before()` makes the model the original, and `after()` the swapped one."""

    report: SwapReport
    before: Callable[[], None]
    after: Callable[[], None]
    parts: dict[str, set[str | None]]
    """For each swapped module, the switches of `swap` that changed it."""

    @property
    def fuses_loss(self) -> bool:
        return any("loss" in parts for parts in self.parts.values())


@contextlib.contextmanager
def both_sides(model: nn.Module, options: Mapping[str, Any]) -> Iterator[Sides]:
    """A swapped model is taken as it stands, unless there are `options` for a swap of its own."""
    as_it_was = snapshot(model)
    try:
        report = report_of(model)
        if options or not report.swapped:
            unswap(model)
            report = swap(model, **options)
        after = snapshot(model)
        parts: dict[str, set[str | None]] = {
            name: {rule.part for rule in swap_of(model.get_submodule(name)).rules}
            for name in report.swapped
        }
        unswap(model)
        yield Sides(report, snapshot(model), after, parts)
    finally:
        as_it_was()


def check_arguments(function: str, model: object, step: object) -> None:
    if not isinstance(model, nn.Module) or not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            f"{function} expects a torch.nn.Module and a function that runs one step, got "
            f"{type(model).__name__} and {type(step).__name__}. "
            f"Call it as {function}(model, lambda: model(x))."
        )


def gpu_of(model: nn.Module) -> torch.device | None:
    """The first GPU that holds a part of `model`; `None` if it is on the CPU."""
    devices = [x.device for x in (*model.parameters(), *model.buffers())]
    for device in devices:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"Expected a model on a CUDA device or the CPU, got one on {device}. "
                "Load its weights there first."
            )
    return next((device for device in devices if device.type == "cuda"), None)
