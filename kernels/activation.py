"""The feed-forward block's bias, ReLU and dropout."""

from torch import Tensor

from fusedformer.kernels.reference import activation as reference


def bias_relu_dropout(x: Tensor, bias: Tensor | None, dropout_p: float = 0.0) -> Tensor:
    """Return `dropout(relu(x + bias))` in the dtype of `x`."""
    return reference.bias_relu_dropout(x, bias, dropout_p)
