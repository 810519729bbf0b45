"""Changing how a step computes, one ATen operator at a time.

A step is the user's code, with its own inputs, casts and dropout rates. Beneath it, at the
operators, these can be changed without the model or `swap` taking another branch.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedformer.kernels.runtime.context import without_dropout
from fusedformer.kernels.runtime.torch_compat import (
    aliased_arguments,
    in_backward,
    intercept_operators,
    map_tensors,
)

_DRAWS = {"rand", "randn", "rand_like", "randn_like"}


@contextlib.contextmanager
def dropout_off() -> Iterator[None]:
    """Drop nothing, in PyTorch's ops and in ours, whatever the model's mode and rates."""
    with without_dropout(), intercept_operators(_run_without_dropout):
        yield


def _run_without_dropout(operator: Any, arguments: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name == "bernoulli_" and arguments["self"].is_floating_point():
        # The CPU's dropout, and DropPath, divide this mask by its mean. That now gives ones.
        return arguments["self"].fill_(arguments.get("p", 0.5))
    off = {"train": False, "scale": 1.0} if "dropout" in name else {"dropout_p": 0.0}
    return operator(**{key: off.get(key, value) for key, value in arguments.items()})


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Compute in float64, whatever the inputs' dtypes and the casts in the code."""
    with intercept_operators(_run_in_float64), _MatchingDtypes():
        yield


class _MatchingDtypes(TorchFunctionMode):
    """Some functions, such as `conv2d`, refuse mixed dtypes before they reach an operator."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except RuntimeError:
            args, kwargs = map_tensors(_cast, (args, kwargs or {}))
            return function(*args, **kwargs)


def _run_in_float64(operator: Any, arguments: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name == "_to_copy" and in_backward() and not torch.is_grad_enabled():
        return operator(**arguments)  # Autograd insists on the dtype of the step's own inputs.
    if name in _DRAWS:  # Float64 would draw other numbers.
        return _cast(operator(**arguments | {"dtype": torch.float32}))
    aliased = aliased_arguments(operator)
    arguments = {
        key: value if key in aliased else map_tensors(_cast, value)
        for key, value in arguments.items()
    }
    if aliased:
        return operator(**arguments)
    if getattr(arguments.get("dtype"), "is_floating_point", False):
        arguments["dtype"] = torch.float64
    try:
        result = operator(**arguments)
    except RuntimeError:  # It has no float64 kernel, like the grouped products of MoE layers.
        in_fp32 = functools.partial(_cast, dtype=torch.float32)
        result = operator(**{key: map_tensors(in_fp32, it) for key, it in arguments.items()})
    return map_tensors(_cast, result)


def _cast(x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return x.to(dtype) if x.is_floating_point() else x


@contextlib.contextmanager
def dtypes_used() -> Iterator[set[torch.dtype]]:
    """Collect the floating-point dtypes that operators return."""
    dtypes: set[torch.dtype] = set()

    def run(operator: Any, arguments: dict[str, Any]) -> Any:
        result = operator(**arguments)
        if isinstance(result, Tensor) and result.is_floating_point():
            dtypes.add(result.dtype)
        return result

    with intercept_operators(run):
        yield dtypes
