"""Peers from packages that may not be installed, and from the user's own files."""

import contextlib
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fusedformer.benchmarks.core.spec import LIGER, Candidate, RefusedError


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def require_gpu(device: torch.device) -> None:
    if device.type == "cpu":
        raise RefusedError("Needs a GPU.")


def gpu_function(module: str, name: str, device: torch.device) -> Any:
    function = getattr(importlib.import_module(module), name)
    require_gpu(device)
    return function


def liger(name: str, device: torch.device) -> Any:
    return gpu_function("liger_kernel.transformers.functional", name, device)


def liger_model(architecture: str, device: torch.device) -> Candidate:
    """Liger's patches of a Transformers model, kept from the other candidates in this process."""
    patches: dict[str, Any] = {}

    @contextlib.contextmanager
    def patched_globals() -> Iterator[None]:
        name = f"transformers.models.{architecture}.modeling_{architecture}"
        names = vars(importlib.import_module(name))
        stock = dict(names)
        names.update(patches)
        try:
            yield
        finally:
            patches.update({key: names[key] for key in stock if names[key] is not stock[key]})
            names.update(stock)

    def patch(model: nn.Module) -> nn.Module:
        name = f"apply_liger_kernel_to_{architecture}"
        gpu_function("liger_kernel.transformers", name, device)(model=model)
        return model

    return Candidate(LIGER, patch, context=patched_globals)


def refusing_unknown_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which refuses a case whose arguments its signature does not take."""

    def call(*tensors: Any, **options: Any) -> Any:
        try:
            return function(*tensors, **options)
        except TypeError:
            try:
                inspect.signature(function).bind(*tensors, **options)
            except TypeError as error:
                raise RefusedError(f"Its signature does not fit: {error}.") from error
            raise

    return call
