"""Two ways to apply a model's `nn.Linear` layers: as they are, or joined and cast beforehand.

Adapters, hooks and sharding may arrive after a swap, and reading `.weight` from a layer that has
any of them would silently drop their effect. So `Linears` decides on each call.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import Linear
from torch.nn import functional as F

from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.op import is_traced
from fusedformer.kernels.runtime.torch_compat import (
    foreach_copy,
    has_hooks,
    is_intercepted,
    linear_relu,
    own_parameters,
)
from fusedformer.transformer.fused.guard import is_stock
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.modules.split import split_evenly

Group = tuple[nn.Module, ...]
Affine = tuple[Tensor, Tensor | None]

# Above this many weights, copying them together costs a short input more than the saved launches.
_CHEAP_TO_COPY = 1 << 20
# In training, joining also saves two thirds of the backward pass's launches.
_CHEAP_IN_TRAINING = 1 << 22
STOCK_LINEAR = Linear.forward if is_stock(Linear.forward, "Linear.forward") else None
_PLAIN = (nn.Parameter, Tensor, type(None))


def is_plain_tensor(tensor: object) -> bool:
    """Whether `tensor` is absent or an ordinary tensor: not sharded, quantised or lazy."""
    return type(tensor) in _PLAIN


def affine_of(layer: Any) -> Affine | None:
    """The weight and bias, if calling `layer` is exactly `F.linear` with them."""
    if type(layer) is not Linear or Linear.forward is not STOCK_LINEAR or has_hooks(layer):
        return None
    parameters = own_parameters(layer)
    try:
        weight, bias = parameters["weight"], parameters["bias"]
    except KeyError:
        return None
    return (weight, bias) if type(weight) in _PLAIN and type(bias) in _PLAIN else None


def call_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, without the host time of a module's call, and without keeping a norm's output."""
    if type(x) is Tensor and x.requires_grad and recompute.is_offered(x):
        return recompute.sparingly([x], layer, x)  # type: ignore[no-any-return]
    affine = affine_of(layer)
    return layer(x) if affine is None else F.linear(x, *affine)


def joined_affine(
    x: Tensor, layers: Sequence[Any], any_length: bool = False
) -> tuple[Tensor, Tensor | None, list[int]] | None:
    """The layers' joined weight and bias, and their widths, if nobody could tell and it pays.

    It pays on the host. With `any_length` it is also taken for a long input, where a wider product
    makes up for the copy on the device, and the caller does not mind keeping that copy.
    """
    affine = affine_of(layers[0])
    if affine is None or len(layers) < 2:
        return None
    first, first_bias = affine
    (width, depth), dtype, trains = first.shape, first.dtype, first.requires_grad
    most = _CHEAP_IN_TRAINING if x.requires_grad else _CHEAP_TO_COPY
    if len(layers) * width * depth > most and not (any_length and x.numel() >= depth**2):
        return None
    if x.requires_grad and not any_length and recompute.is_large(x):
        return None
    weights: list[Any] = [first]
    biases: list[Any] = [first_bias]
    widths = [width]
    for layer in layers[1:]:
        weight, bias = affine_of(layer) or (None, None)
        if weight is None or weight.dtype != dtype or weight.requires_grad != trains:
            return None
        if (bias is None) != (first_bias is None):
            return None
        weights.append(weight)
        biases.append(bias)
        widths.append(weight.shape[0])
    return torch.cat(weights), None if first_bias is None else torch.cat(biases), widths


def joined_linear(x: Tensor, layers: Sequence[Any], *, any_length: bool = False) -> Tensor | None:
    """The layers' outputs side by side, where `joined_affine` agrees."""
    joined = joined_affine(x, layers, any_length)
    return None if joined is None else F.linear(x, joined[0], joined[1])


class Linears:
    """Reads each layer when it is used, and calls those with hooks or adapters."""

    def split(self, x: Tensor, layers: Group) -> tuple[Tensor, ...]:
        """Each layer's output. They may be slices of one tensor."""
        alike = len({getattr(layer, "out_features", None) for layer in layers}) == 1
        joined = joined_linear(x, layers, any_length=True) if alike else None
        if joined is None:
            return tuple([call_linear(layer, x) for layer in layers])
        return split_evenly(joined, len(layers))

    def joined(self, x: Tensor, layers: Group) -> Tensor:
        """The layers' outputs side by side."""
        joined = joined_linear(x, layers, any_length=True)
        if joined is None:
            return torch.cat([call_linear(layer, x) for layer in layers], -1)
        return joined

    def without_bias(self, x: Tensor, layer: nn.Module) -> tuple[Tensor, Tensor | None]:
        """The layer's output, as a product and the bias that the next kernel is to add.

        That kernel's backward pass then sums the bias gradient while it has the values at hand.
        """
        affine = affine_of(layer)
        return (layer(x), None) if affine is None else (F.linear(x, affine[0]), affine[1])

    def rectified(self, x: Tensor, layer: nn.Module, dropout_p: float) -> Tensor:
        """`dropout(relu(layer(x)))`."""
        affine = None if torch.is_grad_enabled() or dropout_p else self._for_epilogue(x, layer)
        if affine is None or affine[1] is None or x.dtype != affine[0].dtype:
            return bias_relu_dropout(*self.without_bias(x, layer), dropout_p)
        # cuBLAS adds the bias and rectifies in the GEMM's epilogue, but has no gradient for it.
        rows = linear_relu(x.flatten(0, -2), affine[0], affine[1])
        return rows.view(*x.shape[:-1], rows.size(1))

    def _for_epilogue(self, x: Tensor, layer: nn.Module) -> Affine | None:
        is_plain = x.is_cuda and not (is_traced(x) or is_intercepted() or x.is_nested)
        return affine_of(layer) if is_plain and x.ndim > 1 and autocast_dtype(x) is None else None


class PreparedLinears(Linears):
    """Joins each group of plain layers into one matrix of `dtype`, all in one multi-tensor copy.

    Autocast would launch two casts for every parameter, and `torch.cat` one more for every group.
    Gradients flow back to the parameters, so build one for each training step.
    """

    def __init__(self, groups: Sequence[Group], dtype: torch.dtype | None = None) -> None:
        self._stacks: dict[tuple[Group, str], list[Tensor]] = {}
        self._ready: dict[tuple[Group, str], Tensor] = {}
        for group in groups:
            for name in ("weight", "bias"):
                found = (own_parameters(layer)[name] for layer in group)
                parts: list[Tensor] = [part for part in found if part is not None]
                if len(parts) == 1 and dtype in (None, parts[0].dtype):
                    self._ready[group, name] = parts[0]
                elif parts:
                    self._stacks[group, name] = parts
        if self._stacks:
            counts = [len(parts) for parts in self._stacks.values()]
            stacked = _Stack.apply(counts, dtype, *self._parts())
            self._ready.update(zip(self._stacks, stacked, strict=True))

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the parameters' present values in, at the addresses that a CUDA graph knows."""
        if self._stacks:
            counts = [len(parts) for parts in self._stacks.values()]
            stacked = [self._ready[key] for key in self._stacks]
            foreach_copy(_pieces(stacked, counts), self._parts())

    def split(self, x: Tensor, layers: Group) -> tuple[Tensor, ...]:
        return split_evenly(self.joined(x, layers), len(layers))

    def joined(self, x: Tensor, layers: Group) -> Tensor:
        return F.linear(x, *self._affine(layers))

    def without_bias(self, x: Tensor, layer: nn.Module) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._affine((layer,))
        return F.linear(x, weight), bias

    def _for_epilogue(self, x: Tensor, layer: nn.Module) -> Affine | None:
        return self._affine((layer,))

    def _affine(self, layers: Group) -> tuple[Tensor, Tensor | None]:
        return self._ready[layers, "weight"], self._ready.get((layers, "bias"))

    def _parts(self) -> list[Tensor]:
        return [part for parts in self._stacks.values() for part in parts]


def _pieces(stacked: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    return [piece for stack, n in zip(stacked, counts, strict=True) for piece in stack.chunk(n)]


class _Stack(torch.autograd.Function):
    """`torch.cat(run).to(dtype)` for consecutive runs of `counts` equally shaped `parts`."""

    @staticmethod
    def forward(
        ctx: Any, counts: list[int], dtype: torch.dtype | None, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.counts, ctx.dtypes = counts, [part.dtype for part in parts]
        stacked, start = [], 0
        for count in counts:
            first = parts[start]
            stacked.append(first.new_empty((count * first.size(0), *first.shape[1:]), dtype=dtype))
            start += count
        foreach_copy(_pieces(stacked, counts), list(parts))
        return tuple(stacked)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pieces = _pieces(gradients, ctx.counts)
        dtypes = cast(list[torch.dtype], ctx.dtypes)
        # Autograd would cast them one at a time, which only a second derivative needs.
        if torch.is_grad_enabled() or [piece.dtype for piece in pieces] == dtypes:
            return None, None, *pieces
        widened = [p.new_empty(p.shape, dtype=t) for p, t in zip(pieces, dtypes, strict=True)]
        foreach_copy(widened, pieces)
        return None, None, *widened
