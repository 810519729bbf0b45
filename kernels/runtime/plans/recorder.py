"""Run a function's host code, and write down the PyTorch calls and the launches that it makes."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedformer.kernels.runtime.context import thread, without_plans
from fusedformer.kernels.runtime.launch import Launch
from fusedformer.kernels.runtime.plans.launches import record_launch
from fusedformer.kernels.runtime.plans.script import Script
from fusedformer.kernels.runtime.plans.signature import current_settings, spelled_out
from fusedformer.kernels.runtime.plans.values import Values, concrete
from fusedformer.kernels.runtime.torch_compat import cuda_allocator

# Queries whose answers the guards fix.
_FIXED = {
    *("dtype", "device", "layout", "ndim", "dim", "requires_grad", "element_size", "itemsize"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_floating_point", "promote_types"),
}
_ABOUT_LAYOUT = {"shape", "size", "stride", "numel", "is_contiguous", "data_ptr", "storage_offset"}
_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
# A second run of these would draw other numbers, or save tensors for the backward pass again.
_UNREPEATABLE = ("rand", "dropout", "apply", "scaled_dot_product_attention")


class Recorder(TorchFunctionMode):
    """Records one call. The sizes named in `varying` stay variables of the plan."""

    def __init__(self, varying: Set[str]) -> None:
        super().__init__()
        self.script = Script()
        self.values = Values(self.script, varying)
        self.in_step = False  # It stays True if a step raises.
        self._settings = current_settings()

    def run(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        """Call `function`, and return its result. Afterwards `script` is complete."""
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.script.require(f"len({name}) == {len(bound.arguments[name])}")
        admitted = [self.values.admit(*argument) for argument in spelled_out(bound).items()]
        args, named = admitted[: len(bound.args)], admitted[len(bound.args) :]
        self.script.require_setting(current_settings, self._settings)
        try:
            with without_plans(), self, _recording_with(self):
                result = function(*args, **dict(zip(bound.kwargs, named, strict=True)))
        finally:
            self.values.close()
        self.script.write(f"return {self.values.source(result)}", late=True)
        return concrete(result)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if thread.recorder is not self or name in _FIXED:
            return func(*args, **kwargs)
        if name in _ABOUT_LAYOUT:
            answer = func(*concrete(args), **kwargs)
            return self._answer(name, answer, args[0], *args[1:], **kwargs)
        return self.call(func, args, kwargs)

    def _answer(self, query: str, answer: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The `answer` to a query about `tensor`, in `Size`s wherever it may change."""
        variable = self.values.variable(tensor)
        if query in ("data_ptr", "storage_offset"):
            return variable.number(f"{query}()", answer)
        if not variable.varies:
            return answer
        if query == "is_contiguous":
            asked = f"{variable.name}.is_contiguous({self._arguments(args, kwargs)})"
            self.script.require(f"{asked} is {answer}", variable.late)
            return answer
        if query == "stride":
            sizes = tuple(variable.vector("stride()", tensor.stride()))
        else:
            sizes = torch.Size(variable.vector("shape", tensor.shape))
        if query == "numel":
            return math.prod(sizes)
        return sizes if isinstance(answer, tuple) else sizes[args[0] if args else kwargs["dim"]]

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `func`, and make that a step."""
        name, varies = _name_of(func), self.values.varies((args, *kwargs.values()))
        if any(word in name for word in _UNREPEATABLE):
            self.script.repeatable = False
        with _recording_with(None):
            self.in_step = True
            result = func(*concrete(args), **{key: concrete(v) for key, v in kwargs.items()})
            self.in_step = False
            if current_settings() != self._settings:
                self.script.abandon(f"it calls {name} under settings of its own")
            if name in _ALLOCATIONS and not varies and _is_on_current_device(result):
                layout = (result.shape, result.stride(), result.dtype)
                func, args, kwargs = cuda_allocator(), layout, {}
        step = f"{self.script.constant(func)}({self._arguments(args, kwargs)})"
        if name.endswith("_") and args and (result is args[0] or result is None):
            self.script.write(step, late=True)  # It works in place.
        elif isinstance(result, Tensor) and self.values.knows(result):
            self._returned_as_is(step, result, varies or "out" in kwargs)
        else:
            self.script.write(f"{self._target(result, varies, name)} = {step}", late=True)
        return result

    def _returned_as_is(self, step: str, result: Tensor, must_run: bool) -> None:
        """A step such as `contiguous()` made no new tensor. At other sizes it might."""
        if must_run:
            self.script.require(f"{step} is {self.values.source(result)}", late=True)

    def _target(self, result: object, varies: bool, step: str) -> str:
        """What to assign the result of a step to."""
        if isinstance(result, tuple | list):
            return f"[{', '.join(self._target(member, varies, step) for member in result)}]"
        if isinstance(result, Tensor) and not self.values.knows(result):
            return self.values.add(result, varies)
        if result is not None:
            self.script.abandon(f"{step} gave it a {type(result).__name__} that no guard covers")
        return "_"

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        named = [f"{key}={self.values.source(value)}" for key, value in kwargs.items()]
        return ", ".join([*map(self.values.source, args), *named])

    def launch(self, launch: Launch, device: torch.device) -> None:
        """Run `launch`, and make that a step."""
        with _recording_with(None):
            record_launch(self.values, launch, device)


@contextlib.contextmanager
def _recording_with(recorder: Recorder | None) -> Iterator[None]:
    before, thread.recorder = thread.recorder, recorder
    try:
        yield
    finally:
        thread.recorder = before


def _name_of(func: Any) -> str:
    """The name of a function, a method, or the property that `func` gets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def _is_on_current_device(tensor: Tensor) -> bool:
    """Whether the allocator itself can stand in for the PyTorch call that made `tensor`."""
    return tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()
