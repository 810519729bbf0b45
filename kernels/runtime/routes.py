"""Saying that PyTorch ran a call: to observers each time, and to the user once."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.torch_compat import constant_when_compiled


class FallbackWarning(UserWarning):
    """A drop-in ran the original PyTorch code on a device where the kernels were expected."""


class Route(NamedTuple):
    """A drop-in's call that PyTorch ran."""

    kind: str  # "pytorch" if its kernel is the faster one, "fallback" if ours cannot run.
    reason: str


_observers: list[Callable[[Route], None]] = []
_warned: set[str] = set()


@constant_when_compiled
def report_route(kind: str, reason: str) -> None:
    """Tell the observers that PyTorch runs this call. Compiled code does so while it is traced."""
    for observe in _observers:
        observe(Route(kind, reason))


@constant_when_compiled
def warn_fallback(reason: str) -> None:
    """Say, once per reason, that a drop-in runs the original code. Safe under `torch.compile`."""
    report_route("fallback", reason)
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"fusedformer runs PyTorch here: {reason}", FallbackWarning, stacklevel=3)


@contextlib.contextmanager
def observe_routes(observer: Callable[[Route], None]) -> Iterator[None]:
    """Call `observer` on every call that a drop-in hands to PyTorch, or on which it falls back."""
    _observers.append(observer)
    try:
        with without_plans():
            yield
    finally:
        _observers.remove(observer)
