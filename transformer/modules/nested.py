"""The nested tensors that `nn.TransformerEncoder` passes to its layers in inference.

They are `[batch, ragged length, width]`, and in memory they are the real tokens, packed.
"""

import torch
from torch import Tensor


def is_packed(x: Tensor) -> bool:
    """Whether `x` is a nested tensor that `tokens_of` can view."""
    return x.is_nested and x.layout == torch.strided and x.dim() == 3 and x.is_contiguous()


def lengths_of(nested: Tensor) -> Tensor:
    """Each sample's length, on the CPU."""
    lengths: Tensor = nested._nested_tensor_size()[:, 0]
    return lengths


def tokens_of(nested: Tensor) -> Tensor:
    """View as `[tokens, width]`."""
    return nested.values().view(-1, nested.size(-1))


def nest(tokens: Tensor, like: Tensor) -> Tensor:
    """The reverse of `tokens_of(like)`."""
    return torch._nested_view_from_buffer(
        tokens.reshape(-1),
        like._nested_tensor_size(),
        like._nested_tensor_strides(),
        like._nested_tensor_storage_offsets(),
    )
