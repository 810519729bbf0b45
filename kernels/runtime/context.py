"""What a call depends on besides its arguments, and how host code cooperates with launch plans."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
R = TypeVar("R")


class _Process:
    """Process-wide, so that it also holds in autograd's threads."""

    def __init__(self) -> None:
        self.tile_choices: Hashable = None  # Stands for the forced tiles and the loaded tables.
        self.dropout = True
        self.watchers: list[None] = []  # An entry for each open `without_plans`.


class _Thread(threading.local):
    recorder: Any = None  # The `Recorder` that is writing a plan.


process = _Process()
thread = _Thread()


@contextlib.contextmanager
def without_plans() -> Iterator[None]:
    """Run every op's own host code, for those who watch what it does."""
    process.watchers.append(None)
    try:
        yield
    finally:
        process.watchers.pop()


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    """Have every op act as if its `dropout_p` were 0, so that two runs can be compared."""
    before, process.dropout = process.dropout, False
    try:
        yield
    finally:
        process.dropout = before


def one_step(function: Callable[P, R]) -> Callable[P, R]:
    """Have plans call `function` each time, as they do a PyTorch op, and not look inside.

    This is for code with a state of its own, such as a cache. It returns tensors, whose shapes and
    strides follow from those of its arguments.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling() or thread.recorder is None:
            return function(*args, **kwargs)
        return cast(R, thread.recorder.call(function, args, kwargs))

    return call


def no_grad() -> contextlib.AbstractContextManager[None]:
    """`torch.no_grad()`, in a form that plans follow."""
    return torch.no_grad() if thread.recorder is None else thread.recorder.no_grad()


def setting(read: Callable[[], R]) -> R:
    """`read()`. A plan that is being recorded will hold only while that gives the same."""
    value = read()
    if not torch.compiler.is_compiling() and thread.recorder is not None:
        thread.recorder.script.require_setting(read, value)
    return value
