"""Which tensors run the Triton kernels, and what their device can do."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from fusedformer.kernels.runtime.language import HAS_TRITON

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OLDEST_ARCHITECTURE = 80

# Bytes of shared memory that one program may opt in to.
SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}

_NO_TRITON = "Triton is not installed; it is available on Linux, with `pip install triton`"


F = TypeVar("F", bound=Callable[..., Any])


def _constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class _Offline:
    """What stands in for a GPU. Process-wide, so that it also holds in autograd's threads."""

    def __init__(self) -> None:
        self.cpu = False
        self.meta = False
        self.architecture = 90


offline = _Offline()


class FallbackWarning(UserWarning):
    """A drop-in ran the original PyTorch code on a device where the kernels were expected."""


def uses_kernels(tensor: torch.Tensor) -> bool:
    """Whether ops on `tensor` run Triton, as opposed to PyTorch."""
    return tensor.is_cuda or (offline.cpu and tensor.is_cpu) or (offline.meta and tensor.is_meta)


@contextlib.contextmanager
def interpret(enabled: bool = True) -> Iterator[None]:
    """Run the real Triton kernels on CPU tensors, in Triton's interpreter. Slow: for checking."""
    if enabled and not HAS_TRITON:
        raise ValueError(f"cannot interpret the kernels: {_NO_TRITON}")
    before, offline.cpu = offline.cpu, enabled
    try:
        yield
    finally:
        offline.cpu = before


@functools.cache
def _card(device: torch.device) -> tuple[int, int]:
    card = torch.cuda.get_device_properties(device)
    return card.major * 10 + card.minor, card.multi_processor_count


@_constant_when_compiled
def architecture(device: torch.device) -> int:
    """The compute capability that kernels on `device` are built for: 90 for an H100."""
    return _card(device)[0] if device.type == "cuda" else offline.architecture


def multiprocessors(device: torch.device) -> int:
    """How many programs run side by side. The interpreter plays a small card, meta an H100."""
    if device.type == "cuda":
        return _card(device)[1]
    return 132 if device.type == "meta" else 4


def unsupported(tensor: torch.Tensor) -> str | None:
    """Why the kernels cannot take `tensor`, and what to do; `None` if they can."""
    if tensor.dtype not in DTYPES:
        return f"the kernels take float32, float16 or bfloat16, not {tensor.dtype}; cast the input"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "the kernels take dense tensors, not nested or sparse ones; pad or densify the input"
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return "the kernels do not run under torch.func transforms; use torch.autograd"
    if not HAS_TRITON:
        return _NO_TRITON
    if tensor.is_cuda and architecture(tensor.device) < OLDEST_ARCHITECTURE:
        return (
            f"the kernels need compute capability 8.0 or newer, and {tensor.device} is older; "
            "use PyTorch's own ops on this card"
        )
    return None


_warned: set[str] = set()


@_constant_when_compiled
def warn_fallback(reason: str) -> None:
    """Say, once per reason, that a drop-in runs the original code. Safe under `torch.compile`."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"fusedformer runs PyTorch here: {reason}", FallbackWarning, stacklevel=3)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The lower precision that autocast asks for on `tensor`'s device, if it is on."""
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None
