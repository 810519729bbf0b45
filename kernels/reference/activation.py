"""Dropout, and the feed-forward block's activation, in naive PyTorch."""

from torch import Tensor
from torch.nn import functional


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


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    return functional.silu(gate) * up
