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

from fusedformer.kernels.runtime.torch_compat import in_backward, module_call_code


class ModuleCall(NamedTuple):
    """One call of a submodule, which goes by its name in `named_modules()`.

    A direct call of `forward` comes without its arguments.
    """

    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


OnReturn = Callable[[object], object]


@contextlib.contextmanager
def watch_calls(model: nn.Module, on_call: Callable[[ModuleCall], OnReturn]) -> Iterator[None]:
    """Tell `on_call` of each module call on this thread. What it returns gets the call's result."""
    names = {id(module): name for name, module in model.named_modules()}
    call_code = module_call_code()
    # A fused layer calls its children's `forward` directly.
    forwards = {getattr(it.forward, "__code__", None) for it in model.modules()}
    waiting: dict[FrameType, tuple[str, OnReturn]] = {}

    def watch(frame: FrameType, event: str, result: object) -> None:
        code = frame.f_code
        if event == "return" and frame in waiting:
            waiting.pop(frame)[1](result)
        elif event == "call" and (code is call_code or code in forwards):
            name, local = names.get(id(_first_argument(frame))), frame.f_locals
            if name is not None and all(name != open_call for open_call, _ in waiting.values()):
                arguments = (local["args"], local["kwargs"]) if code is call_code else ((), {})
                waiting[frame] = name, on_call(ModuleCall(name, *arguments))

    before: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if isinstance(before, cProfile.Profile):  # Up to Python 3.11 it takes the same place.
            before.enable()


def running(names: Mapping[int, str]) -> list[str]:
    """Of the modules in `names`, by id, those in their forward pass here, innermost first.

    A function works for the module that is its first argument, as a method does.
    """
    found: dict[str, None] = {}
    frame = None if in_backward() else inspect.currentframe()
    while frame is not None:
        if (owner := id(_first_argument(frame))) in names:
            found[names[owner]] = None
        frame = frame.f_back
    return list(found)


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    if code.co_flags & inspect.CO_VARARGS:  # Their name follows those of the keyword arguments.
        arguments = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount])
        return arguments[0] if isinstance(arguments, tuple) and arguments else None
    return None
