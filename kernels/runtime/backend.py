"""Which tensors run the Triton kernels, and what their device can do."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusedformer.kernels.runtime.language import HAS_TRITON
from fusedformer.kernels.runtime.routes import warn_fallback
from fusedformer.kernels.runtime.torch_compat import (
    constant_when_compiled,
    in_forward_ad,
    in_functorch_transform,
    is_intercepted,
)

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OLDEST_ARCHITECTURE = 80
MAX_HEAD_DIM = 256  # Of attention.

# Bytes of shared memory that one program may opt in to.
SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}

NO_TRITON = "Triton is not installed; it is available on Linux, with `pip install triton`"


class _Offline:
    """What stands in for a GPU. Process-wide, so that it also holds in autograd's threads."""

    def __init__(self) -> None:
        self.cpu = False
        self.run_interpreted: Callable[[Any], None] | None = None
        self.meta = False
        self.architecture = 90


offline = _Offline()


def expects_kernels(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is where Triton runs: on a GPU, or on what stands in for one."""
    return tensor.is_cuda or (offline.cpu and tensor.is_cpu) or (offline.meta and tensor.is_meta)


def uses_kernels(tensor: torch.Tensor) -> bool:
    """Whether ops on `tensor` run Triton, as opposed to PyTorch."""
    if not (tensor.is_cuda or expects_kernels(tensor)):
        return False
    if in_forward_ad():
        warn_fallback("the kernels have no forward-mode derivative")
        return False
    return True


@functools.cache
def _properties(device: torch.device | int) -> tuple[int, int]:
    found = torch.cuda.get_device_properties(device)
    return found.major * 10 + found.minor, found.multi_processor_count


@constant_when_compiled
def architecture(device: torch.device) -> int:
    """The compute capability that kernels on `device` are built for: 90 for an H100."""
    return _properties(device)[0] if device.type == "cuda" else offline.architecture


def multiprocessors(device: torch.device) -> int:
    """How many programs run side by side. The interpreter plays a small GPU, meta an H100."""
    if device.type == "cuda":
        return _properties(device)[1]
    return 132 if device.type == "meta" else 4


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A quick test, which the usual eager call passes, that the kernels can take `tensor`."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(tensor) is torch.Tensor
        and tensor.is_cuda
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or is_intercepted())
        and HAS_TRITON
        and _properties(tensor.get_device())[0] >= OLDEST_ARCHITECTURE
    )


def unsupported(tensor: torch.Tensor) -> str | None:
    """Why the kernels cannot take `tensor`, and what to do; `None` if they can."""
    if tensor.dtype not in DTYPES:
        return f"the kernels take float32, float16 or bfloat16, not {tensor.dtype}; cast the input"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "the kernels take dense tensors, not nested or sparse ones; pad or densify the input"
    if in_functorch_transform():
        return "the kernels do not run under torch.func transforms; use torch.autograd"
    if not HAS_TRITON:
        return NO_TRITON
    if tensor.is_cuda and architecture(tensor.device) < OLDEST_ARCHITECTURE:
        return (
            f"the kernels need compute capability 8.0 or newer, and {tensor.device} is older; "
            "use PyTorch's own ops on this GPU"
        )
    return None


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The lower precision that autocast asks for on `tensor`'s device, if it is on."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None
