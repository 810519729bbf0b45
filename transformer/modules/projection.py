"""Apply several `nn.Linear` layers to one input as one GEMM, where nobody could tell.

Everything here is decided at call time, because adapters, hooks and sharding may arrive after a
swap. Reading `.weight` from a layer that has any of them would silently drop their effect.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.runtime.torch_compat import has_hooks, own_parameters
from fusedformer.transformer.modules.split import split_evenly

# Above this many weights, copying them together costs a short input more than the saved launches.
_CHEAP_TO_COPY = 1 << 20


def is_plain_tensor(tensor: Tensor | None) -> bool:
    """Whether `tensor` is absent or an ordinary tensor: not sharded, quantised or lazy."""
    return tensor is None or type(tensor) is nn.Parameter or type(tensor) is Tensor


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling `module` is exactly `F.linear(x, module.weight, module.bias)`."""
    return (
        type(module) is nn.Linear
        and not has_hooks(module)
        and is_plain_tensor(module.weight)
        and is_plain_tensor(module.bias)
    )


def join_parameters(layers: Sequence[nn.Module]) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of one Linear that does the work of `layers`, or None if none can."""
    if not _can_join(layers):
        return None
    weights = [own_parameters(layer)["weight"] for layer in layers]
    biases = [own_parameters(layer)["bias"] for layer in layers]
    weight = torch.cat([each for each in weights if each is not None])
    present: list[Tensor] = [each for each in biases if each is not None]
    return weight, torch.cat(present) if present else None


def project(x: Tensor, layers: Sequence[nn.Module]) -> tuple[Tensor, ...]:
    """`tuple(layer(x) for layer in layers)`; the results may be slices of one tensor."""
    joined = join_parameters(layers) if _worth_joining(x, layers) else None
    if joined is None:
        return tuple(layer(x) for layer in layers)
    widths = [layer.weight.shape[0] for layer in layers if isinstance(layer, nn.Linear)]
    if min(widths) == max(widths):
        return split_evenly(F.linear(x, *joined), len(layers))
    return F.linear(x, *joined).split_with_sizes(widths, dim=-1)


def project_joined(x: Tensor, layers: Sequence[nn.Module]) -> Tensor:
    """`torch.cat([layer(x) for layer in layers], dim=-1)`."""
    joined = join_parameters(layers) if _worth_joining(x, layers) else None
    if joined is None:
        return torch.cat([layer(x) for layer in layers], dim=-1)
    return F.linear(x, *joined)


def _can_join(layers: Sequence[nn.Module]) -> bool:
    first = layers[0]
    return isinstance(first, nn.Linear) and all(
        is_plain_linear(layer)
        and "weight" in own_parameters(layer)
        and layer.weight.dtype == first.weight.dtype
        and (layer.bias is None) == (first.bias is None)
        for layer in layers
    )


def _worth_joining(x: Tensor, layers: Sequence[nn.Module]) -> bool:
    first = layers[0]
    if len(layers) < 2 or not isinstance(first, nn.Linear):
        return False
    weights = len(layers) * first.in_features * first.out_features
    return weights <= _CHEAP_TO_COPY or x.numel() >= first.in_features**2
