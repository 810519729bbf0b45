"""When a drop-in runs the kernels, and when it runs the code that it replaced."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import (
    MAX_HEAD_DIM,
    FallbackWarning,
    Route,
    report_route,
    route_observers,
    unsupported,
    uses_kernels,
    warn_fallback,
)
from fusedformer.kernels.runtime.torch_compat import in_forward_ad, in_jit_trace

__all__ = [
    "FallbackWarning",
    "Route",
    "kernels_serve",
    "observe_routes",
    "obstacle",
    "report_route",
    "warn_fallback",
]


@contextlib.contextmanager
def observe_routes(observer: Callable[[Route], None]) -> Iterator[None]:
    """Call `observer` on every call that a drop-in hands to PyTorch, or on which it falls back."""
    route_observers.append(observer)
    try:
        yield
    finally:
        route_observers.remove(observer)


def obstacle(x: Tensor, *others: Tensor | None) -> str | None:
    """Why the kernels cannot serve a call on `x` and these further operands; None if they can."""
    for tensor in (x, *others):
        if hasattr(tensor, "__tensor_flatten__"):
            return "the kernels take ordinary tensors, and got a sharded, quantised or nested one"
    if not torch.compiler.is_compiling():
        if in_jit_trace():
            return "the kernels cannot run under torch.jit.trace"
        if in_forward_ad():
            return "the kernels have no forward-mode derivative"
    return unsupported(x)


def kernels_serve(x: Tensor, *others: Tensor | None, head_dim: int = 1) -> bool:
    """Whether to run the kernels. Where they were expected and cannot run, warn once."""
    if not uses_kernels(x):
        return False
    reason = obstacle(x, *others)
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        reason = f"the attention kernels take head dims of 1 to {MAX_HEAD_DIM}"
    if reason is not None:
        warn_fallback(reason)
    return reason is None
