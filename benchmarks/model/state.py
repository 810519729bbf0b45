"""Running a step many times from the same state, and leaving no trace."""

import contextlib
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedformer.benchmarks.model.passes import gradients_set_aside
from fusedformer.kernels.runtime.torch_compat import own_buffers, own_parameters

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class State:
    """A model's weights and buffers as they are now. The copies are on the CPU."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = [*model.parameters(), *model.buffers()]
        self._values = [(x, x.detach().to("cpu", copy=True)) for x in tensors]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to the model, and to the random generators."""
        with (
            _optimizers_idle(),
            _attributes_preserved(self._model),
            generators_preserved(),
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


def widen_to_float64(model: nn.Module) -> None:
    """Give the modules float64 copies of their weights and buffers, until a `preserved` ends.

    `model.double()` would change the user's own tensors, and cut them off from autograd's hooks.
    """
    copies: dict[Tensor, Tensor] = {}
    for x in (*model.parameters(), *model.buffers()):
        if x.is_floating_point():
            copy = x.detach().to(torch.float64, copy=True)
            copies[x] = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
    for module in model.modules():
        for table in (own_parameters(module), own_buffers(module)):
            table.update({name: copies[x] for name, x in table.items() if x in copies})


@contextlib.contextmanager
def _optimizers_idle() -> Iterator[None]:
    """An optimiser passes over weights without a gradient, so its own state stays too."""
    as_if_disabled: dict[str, Any] = dict.fromkeys(["step", "update", "unscale_"], mock.Mock())
    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()),
        mock.patch.multiple(torch.amp.GradScaler, scale=lambda _, x: x, **as_if_disabled),
    ):
        yield


@contextlib.contextmanager
def _attributes_preserved(model: nn.Module) -> Iterator[None]:
    """The mode is an attribute. So are the tables and hooks that a first call may set up."""
    attributes = [vars(module) for module in model.modules()]
    values = [value for table in attributes for value in table.values()]
    containers = [it for it in [*attributes, *values] if type(it) in _CONTAINERS]
    contents = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


@contextlib.contextmanager
def generators_preserved() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
