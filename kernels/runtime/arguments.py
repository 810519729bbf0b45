"""Checks that the public functions share. Each error says what was expected and what to do."""

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import unsupported
from fusedformer.kernels.runtime.context import process
from fusedformer.kernels.runtime.torch_compat import in_functorch_transform


def check_floating(name: str, value: object) -> None:
    """Raise unless `value` is a floating-point tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if not value.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor, got {value.dtype}. "
            f"Convert it with {name}.float()."
        )


def check_indices(name: str, value: object) -> None:
    """Raise unless `value` is an int32 or int64 tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(value).__name__}. Wrap it in torch.tensor(...)."
        )
    if value.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"{name} must be an int64 or int32 tensor, got {value.dtype}. "
            f"Convert it with {name}.long()."
        )


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    """Raise unless `value` is on `device`, where the op's other operands are."""
    if value.device != device:
        raise ValueError(
            f"{name} must be on {device} like the other inputs, got {value.device}. "
            f"Move it with {name}.to('{device}')."
        )


def check_operand(name: str, value: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Raise unless `value` is a floating-point tensor of this shape on this device."""
    check_floating(name, value)
    check_device(name, value, device)
    if value.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} to match the input, got {list(value.shape)}."
        )


def check_supported(name: str, value: Tensor) -> None:
    """Raise unless the kernels can take `value`."""
    reason = unsupported(value)
    if reason is not None:
        raise ValueError(f"{name} cannot run on {value.device}: {reason}.")


def dropout_rate(p: float) -> float:
    """The probability to drop with: `p` once it is checked, or 0 inside `without_dropout`."""
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout_p must be between 0 and 1, got {p}")
    return float(p) if process.dropout else 0.0


def is_readable(tensor: Tensor) -> bool:
    """Whether a check can look at the values without a device sync or a break in a trace."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not in_functorch_transform()
    )
