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
from fusedformer.kernels.runtime.plans.allocations import follow_axes, layout_of
from fusedformer.kernels.runtime.plans.launches import record_launch
from fusedformer.kernels.runtime.plans.script import Script
from fusedformer.kernels.runtime.plans.signature import current_settings, spelled_out
from fusedformer.kernels.runtime.plans.steps import Effect
from fusedformer.kernels.runtime.plans.values import Values, concrete
from fusedformer.kernels.runtime.torch_compat import cuda_allocator, tree_leaves

# Queries whose answers the guards fix.
_FIXED = {
    *("dtype", "device", "layout", "ndim", "dim", "requires_grad", "element_size", "itemsize"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_floating_point", "promote_types"),
    "get_device",
}
_ABOUT_LAYOUT = {"shape", "size", "stride", "numel", "is_contiguous", "data_ptr", "storage_offset"}
_AXIS_AT = {"unbind": 1, "chunk": 2, "split": 2}
_ON_SIZES = {"sym_max": max, "sym_min": min}
# These may return their input.
_CONVERSIONS = {"contiguous", "to", "flatten", "float", "long", "int"}
_KEEP_SHAPE = {*_CONVERSIONS, "clone", "empty_like"} - {"flatten"}
# These never copy, given no tensor as an index.
_VIEWS = {
    *("__getitem__", "chunk", "detach", "expand", "narrow", "permute", "select", "split"),
    "split_with_sizes",
    *("squeeze", "t", "T", "mT", "transpose", "unbind", "unflatten", "unsqueeze", "view"),
}
_UNREPEATABLE = ("rand", "dropout", "apply", "scaled_dot_product_attention")


class Recorder(TorchFunctionMode):
    """Records one call. The sizes named in `varying` stay variables of the plan."""

    def __init__(self, varying: Set[str], inlines_all: bool) -> None:
        super().__init__()
        self.script = Script()
        self.values = Values(self.script, varying)
        self.in_step = False  # It stays True if a step raises.
        self._inlines_all = inlines_all
        self._settings = current_settings()
        self._grad_is_off = False

    def run(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        """Call `function`, and return its result. Afterwards `script` is complete."""
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.script.require(f"len({name}) == {len(bound.arguments[name])}")
        admitted = self.values.admit(spelled_out(bound))
        args, named = admitted[: len(bound.args)], admitted[len(bound.args) :]
        try:
            with without_plans(), self, _recording_with(self):
                result = function(*args, **dict(zip(bound.kwargs, named, strict=True)))
        finally:
            self.values.close()
        self.script.finish(self.values.source(result), may_repeat_work=not self._inlines_all)
        return concrete(result)

    def inlines(self) -> bool:
        """Whether a planned function that is called now becomes part of this plan, or one step.

        A guard on the result of some work would waste that work when it fails. An op that needs
        such guards keeps plans of its own.
        """
        return self._inlines_all or not self.script.has_worked

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if thread.recorder is not self or name in _FIXED:
            return func(*args, **kwargs)
        if name in _ON_SIZES:
            return _ON_SIZES[name](*args)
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
        name = _name_of(func)
        effect = _effect_of(name, args)
        if name in _AXIS_AT:  # The number of results follows from the length of that axis.
            axis = kwargs.get("dim", (*args, 0, 0)[_AXIS_AT[name]])
            int(self.values.variable(args[0]).vector("shape", args[0].shape)[axis])
        with _recording_with(None):
            self.in_step = True
            result = func(*concrete(args), **{key: concrete(v) for key, v in kwargs.items()})
            self.in_step = False
            if current_settings() != self._settings:
                self.script.abandon(f"it calls {name} under settings of its own")
            layout = layout_of(self.values, name, args, kwargs, result)
            if layout is not None and "empty" in name and _is_on_current_device(result):
                func, args, kwargs = cuda_allocator(), (*layout, result.dtype), {}
            self._write_call(func, args, kwargs, result, effect)
            if layout is not None:
                self.values.variable(result).lay_out(*layout, self.values.varies(layout))
            elif name in _KEEP_SHAPE and result is not args[0]:
                shape = self.values.variable(args[0]).vector("shape", args[0].shape)
                self.values.variable(result).know("shape", shape)
            else:
                follow_axes(self.values, name, args, kwargs, result)
        return result

    def _write_call(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        effect: Effect,
    ) -> None:
        name, operands = _name_of(func), (*args, *kwargs.values())
        varies = self.values.varies(operands)
        step = f"{self.script.constant(func)}({self._arguments(args, kwargs)})"
        if name in _CONVERSIONS and result is args[0]:
            if varies and (name == "contiguous" or "memory_format" in kwargs):  # It might copy.
                self.script.require(f"{step} is {self.values.source(result)}", late=True)
            return
        step = f"{self._target(result, varies, name)} = {step}"
        if self._grad_is_off and any(getattr(x, "requires_grad", 0) for x in tree_leaves(operands)):
            step = f"with {self.script.constant(torch.no_grad)}(): {step}"
        self.script.write(step, effect)

    def _target(self, result: object, varies: bool, step: str) -> str:
        """What to assign the result of a step to. A tensor changed in place keeps its name."""
        if isinstance(result, tuple | list):
            return f"[{', '.join(self._target(member, varies, step) for member in result)}]"
        if isinstance(result, Tensor):
            if not self.values.knows(result):
                return self.values.add(result, varies)
            # No view of it may move ahead of the step that gives it a gradient.
            variable = self.values.variable(result)
            return variable.name if variable.late and result.requires_grad else "_"
        if result is not None:
            self.script.abandon(f"{step} gave it a {type(result).__name__} that no guard covers")
        return "_"

    @contextlib.contextmanager
    def no_grad(self) -> Iterator[None]:
        """The one change of settings that a plan can follow."""
        before = self._settings, self._grad_is_off
        with _recording_with(None), torch.no_grad(), _recording_with(self):
            self._settings, self._grad_is_off = current_settings(), True
            try:
                yield
            finally:
                self._settings, self._grad_is_off = before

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


def _effect_of(name: str, args: tuple[Any, ...]) -> Effect:
    if any(word in name for word in _UNREPEATABLE):
        return Effect.UNREPEATABLE
    if name in _VIEWS and not any(isinstance(x, Tensor) for x in tree_leaves(args[1:])):
        return Effect.NONE
    return Effect.ALLOCATION if "empty" in name else Effect.WORK


def _is_on_current_device(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()
