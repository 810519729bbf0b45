"""The nested tensors that `nn.TransformerEncoder` passes to its layers in inference.

They are `[batch, ragged length, width]`, and in memory they are the real tokens, packed.
"""

import torch
from torch import Tensor

from fusedformer.kernels.runtime.torch_compat import nested_sizes, nested_view


def is_packed(x: Tensor) -> bool:
    """Whether `x` is a nested tensor that `tokens_of` can view."""
    return x.is_nested and x.layout == torch.strided and x.dim() == 3 and x.is_contiguous()


def lengths_of(nested: Tensor) -> Tensor:
    """Each sample's length, on the CPU."""
    return nested_sizes(nested)[:, 0]


def tokens_of(nested: Tensor) -> Tensor:
    """View as `[tokens, width]`."""
    return nested.values().view(-1, nested.size(-1))


def nest(tokens: Tensor, like: Tensor) -> Tensor:
    """The reverse of `tokens_of(like)`."""
    return nested_view(tokens.reshape(-1), like)
