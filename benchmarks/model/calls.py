"""Watching a model's modules run, without hooks.

`swap` does not fuse across a module that has a hook, so hooks would change what is being watched.
"""

import contextlib
import cProfile
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from fusedformer.kernels.runtime.torch_compat import module_call_code


class ModuleCall(NamedTuple):
    """One call of a submodule, which goes by its name in `named_modules()`."""

    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


OnReturn = Callable[[object], object]


@contextlib.contextmanager
def watch_calls(
    model: nn.Module, on_call: Callable[[ModuleCall], OnReturn | None]
) -> Iterator[None]:
    """Tell `on_call` of each module call on this thread. What it returns gets the call's result."""
    names = {id(module): name for name, module in model.named_modules()}
    call_code = module_call_code()
    waiting: dict[FrameType, OnReturn] = {}

    def watch(frame: FrameType, event: str, result: object) -> None:
        if frame.f_code is not call_code:
            return
        if event == "call" and id(frame.f_locals["self"]) in names:
            local = frame.f_locals
            call = ModuleCall(names[id(local["self"])], local["args"], local["kwargs"])
            if (on_return := on_call(call)) is not None:
                waiting[frame] = on_return
        elif event == "return" and frame in waiting:
            waiting.pop(frame)(result)

    with _profile_function(watch):
        yield


def unwatched(function: Callable[..., None]) -> Callable[..., None]:
    """`function`, which must call no module, without the cost of `watch_calls`."""
    return _profile_function(None)(function)


@contextlib.contextmanager
def _profile_function(function: Callable[[FrameType, str, Any], None] | None) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if isinstance(before, cProfile.Profile):  # Up to Python 3.11 it takes the same place.
            before.enable()


def running(names: Mapping[int, str]) -> list[str]:
    """Of the modules in `names`, by id, those that this thread is inside of, innermost first."""
    found: dict[str, None] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = id(frame.f_locals.get("self"))
            if owner in names:
                found[names[owner]] = None
        frame = frame.f_back
    return list(found)
