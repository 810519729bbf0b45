"""`torch.nn`'s norm layers, on the fused kernels."""

import torch
from torch import Tensor, nn

from fusedformer.kernels.norm.api import layer_norm, rms_norm
from fusedformer.kernels.runtime.fallback import left_to_pytorch


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and state-dict keys.

    With `unbiased_std=True` it divides by `x.std(-1) + eps`, as the Annotated Transformer does.
    """

    # A default on the class serves instances that became this class without running `__init__`.
    unbiased_std: bool = False

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        unbiased_std: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.unbiased_std = unbiased_std

    def forward(self, input: Tensor) -> Tensor:
        """Normalize the trailing `normalized_shape` dimensions."""
        if not self.unbiased_std and left_to_pytorch() and _has_dtype_of(self.weight, input):
            return super().forward(input)
        return layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            unbiased_std=self.unbiased_std,
        )

    def extra_repr(self) -> str:
        """Describe the layer as PyTorch does, and name the variant."""
        return super().extra_repr() + (", unbiased_std=True" if self.unbiased_std else "")


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments and state-dict keys."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize the trailing `normalized_shape` dimensions."""
        if left_to_pytorch() and _has_dtype_of(self.weight, x):
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


def _has_dtype_of(weight: Tensor | None, x: Tensor) -> bool:
    """PyTorch's own layers, unlike ours, need that."""
    return weight is None or weight.dtype == x.dtype
