"""The models that `fusedformer profile` takes, each with a step that runs it."""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusedformer.benchmarks.cases.reference import built_in
from fusedformer.benchmarks.core.device import Call, Device

_CONTRACT = "Return (model, inputs), with inputs a tensor, a tuple or a dict; or (model, step)."


def load(target: str, device: Device) -> tuple[nn.Module, Call]:
    if target in ("gpt", "encoder-decoder"):
        model, forward = built_in(target, device.torch_device, small=not device.is_gpu)
        return model, _forward_and_backward(model, forward)
    made = find_function(target)()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(f"{target} returned {type(made).__name__}. {_CONTRACT}")
    model, inputs = made
    if callable(inputs):
        return model, inputs
    if isinstance(inputs, Mapping):
        return model, _forward_and_backward(model, lambda: model(**inputs))
    if isinstance(inputs, Tensor | tuple | list):
        arguments = [inputs] if isinstance(inputs, Tensor) else inputs
        return model, _forward_and_backward(model, lambda: model(*arguments))
    raise ValueError(f"{target} returned inputs of type {type(inputs).__name__}. {_CONTRACT}")


def find_function(target: str) -> Callable[[], Any]:
    module_name, _, name = target.partition(":")
    if not (all(part.isidentifier() for part in module_name.split(".")) and name):
        raise ValueError(
            f"Expected gpt, encoder-decoder or package.module:factory, got {target!r}."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # As `python -m` does, but a console script does not.
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot import {module_name}: {error}. Run from the folder that holds it, "
            "or install what is missing."
        ) from error
    factory: Callable[[], Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise ValueError(f"{module_name} has no function {name!r}. Check the name after the colon.")
    return factory


def _forward_and_backward(model: nn.Module, forward: Call) -> Call:
    """Backward starts from the loss if there is one; else every output gets a random gradient."""
    gradients: list[Tensor] = []

    def step() -> None:
        model.zero_grad()
        outputs = [x for x in tree_leaves(forward()) if isinstance(x, Tensor) and x.requires_grad]
        outputs = [x for x in outputs if x.ndim == 0][:1] or outputs
        if not gradients:
            gradients.extend(torch.randn_like(x) if x.ndim else torch.ones_like(x) for x in outputs)
        if outputs:
            torch.autograd.backward(outputs, gradients)

    return step
