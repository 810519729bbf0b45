"""When a drop-in runs the kernels, and when it runs the code that it replaced."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusedformer.kernels.runtime.backend import (
    MAX_HEAD_DIM,
    is_ordinary,
    offline,
    unsupported,
    uses_kernels,
)
from fusedformer.kernels.runtime.routes import (
    FallbackWarning,
    Route,
    observe_routes,
    report_route,
    warn_fallback,
)
from fusedformer.kernels.runtime.torch_compat import in_jit_trace

__all__ = [
    "FallbackWarning",
    "Route",
    "kernels_serve",
    "left_to_pytorch",
    "observe_routes",
    "obstacle",
    "report_route",
    "warn_fallback",
]

_ORDINARY = (Tensor, torch.nn.Parameter, type(None))
# A layer with fewer elements than this between its sublayers waits for the host.
SMALL_INPUT = 2_000_000


def left_to_pytorch(backend: str = "auto", lone_input: Any = None) -> bool:
    """Whether a drop-in norm, RoPE or activation is to run the code that it replaced.

    Inductor fuses that code with its neighbours, such as the residual add. It cannot see into our
    ops, which would cost up to one more pass over memory.

    Args:
        lone_input: The input, if that code is one call of ATen, which no launch from Python beats
            on the host.
    """
    if backend == "triton" or offline.cpu:
        return False
    is_eager = type(lone_input) is Tensor and not is_dynamo_compiling()
    if is_eager and lone_input.is_cuda and lone_input.numel() < SMALL_INPUT:
        reason = "on a small input, PyTorch's own norm takes less host time"
    elif is_compiling():
        reason = "torch.compile fuses norms, RoPE and activations with their neighbours"
    else:
        return False
    report_route("pytorch", reason)
    return True


def obstacle(x: Tensor, *others: Tensor | None) -> str | None:
    """Why the kernels cannot serve a call on `x` and these further operands; None if they can."""
    for tensor in (x, *others):
        if type(tensor) not in _ORDINARY and hasattr(tensor, "__tensor_flatten__"):
            return "the kernels take ordinary tensors, and got a sharded, quantised or nested one"
    if is_ordinary(x):
        return None
    if in_jit_trace():
        return "the kernels cannot run under torch.jit.trace"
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
