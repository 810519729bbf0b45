"""Running a step many times from the same state, and leaving no trace."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedformer.benchmarks.profile.passes import gradients_set_aside
from fusedformer.kernels.runtime.torch_compat import own_buffers, own_parameters


class State:
    """A model's weights and buffers as they are now. The copies are on the CPU."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = [*model.parameters(), *model.buffers()]
        self._values = [(x, x.detach().to("cpu", copy=True)) for x in tensors]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to the model, and to the random generators."""
        # An optimiser passes over weights without a gradient, so its own state stays too.
        idle_optimizers = register_optimizer_step_pre_hook(lambda it, *_: it.zero_grad())
        with (
            idle_optimizers,
            _attributes_preserved(self._model),
            _generators_preserved(),
            gradients_set_aside(list(self._model.parameters())),
        ):
            try:
                yield
            finally:
                self._restore_values()

    def _restore_values(self) -> None:
        for tensor, value in self._values:
            if not torch.equal(tensor.detach().cpu(), value):
                tensor.data.copy_(value)


def replace_tensors(
    model: nn.Module, tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]
) -> None:
    """Give the modules changed copies of the floating-point `tensors`, until a `preserved` ends."""
    copies: dict[Tensor, Tensor] = {}
    for x in tensors:
        if x.is_floating_point():
            copy = change(x.detach())
            copies[x] = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
    for module in model.modules():
        for table in (own_parameters(module), own_buffers(module)):
            table.update({name: copies[x] for name, x in table.items() if x in copies})


@contextlib.contextmanager
def _attributes_preserved(model: nn.Module) -> Iterator[None]:
    """The mode is an attribute, and so is a table that a module builds on its first call."""
    tables: list[dict[str, Any]] = []
    for module in model.modules():
        tables += [vars(module), own_parameters(module), own_buffers(module)]
    contents = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)


@contextlib.contextmanager
def _generators_preserved() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
