"""Dropout, and the feed-forward block's activations, in naive PyTorch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def survivor_scale(p: float) -> float:
    """What dropout multiplies the elements that it keeps by."""
    return 1.0 / (1.0 - p) if p < 1.0 else 0.0


def dropout(x: Tensor, p: float, keep: Tensor | None = None) -> Tensor:
    """Zero elements with probability `p` and rescale the rest. A bool `keep` fixes the draw."""
    if keep is None:
        return functional.dropout(x, p) if p > 0.0 else x
    return x * keep * survivor_scale(p)


def bias_relu_dropout(
    x: Tensor, bias: Tensor | None, dropout_p: float = 0.0, *, keep: Tensor | None = None
) -> Tensor:
    """Return `dropout(relu(x + bias))` in the dtype of `x`."""
    shifted = x if bias is None else (x + bias).to(x.dtype)
    return dropout(shifted.relu(), dropout_p, keep)


def gated(
    gate: Tensor, up: Tensor | None = None, activation: str = "silu", *, gate_first: bool = True
) -> Tensor:
    """Return `activation(gate) * up`. Without `up`, they are the two halves of `gate`."""
    if up is None:
        first, second = gate.chunk(2, dim=-1)
        gate, up = (first, second) if gate_first else (second, first)
    return ACTIVATIONS[activation](gate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    return gated(gate, up)
