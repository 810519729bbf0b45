"""Logits that have not been computed, and of which a cross-entropy needs only a chunk at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.loss.api import linear_cross_entropy
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.transformer.execution import precision
from fusedformer.transformer.fused.linears import is_plain_tensor
from fusedformer.transformer.swap.rules.loss.projection import Projection, added

QUERIES = ("shape", "size", "ndim", "dim", "dtype", "device")
METHODS = ("contiguous", "flatten", "float", "reshape", "tanh", "to", "view")


@dataclasses.dataclass(eq=False)
class HeadCall:
    """A call of a model's head that is being put off."""

    head: nn.Module
    projection: Projection
    autocast: torch.dtype | None = None
    has_loss: bool = False

    def logits(self, hidden: Tensor) -> "DeferredLogits":
        """What to return in place of `head(hidden)`."""
        self.autocast = autocast_dtype(hidden)
        if self.autocast is None or hidden.dtype == torch.float64:
            return DeferredLogits(self, hidden, hidden.dtype)
        return DeferredLogits(self, hidden, self.autocast)

    def run(
        self, hidden: Tensor, finish: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    ) -> Tensor:
        """`finish` of the head's operands, inside its call: only there has FSDP gathered them."""
        with precision(hidden.device, self.autocast):
            result: Tensor = self.head(
                hidden, in_place_of_forward=lambda x: finish(*self.projection.operands(x))
            )
        return result


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredLogits:
    """`z = scale * (head(hidden) + bias)` or, given a `cap`, `cap * tanh(z)`.

    An operation that these fields cannot express computes the logits, with a warning.
    """

    call: HeadCall
    hidden: Tensor
    dtype: torch.dtype
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.call.projection.linear.out_features))

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "DeferredLogits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if like.device != self.device or like.dtype not in (self.dtype, torch.float32):
            return self._computed("to").to(*args, **kwargs)
        return dataclasses.replace(self, dtype=like.dtype)

    def reshape(self, *shape: Any) -> Any:
        *leading, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
        keeps_rows = classes == -1 and math.prod(leading) == math.prod(self.shape[:-1])
        if classes != self.shape[-1] and not keeps_rows:
            return self._computed("reshape").reshape(*shape)
        return self._of(self.hidden.reshape(*leading, self.hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if end_dim in (-1, self.ndim - 1):
            return self._computed("flatten").flatten(start_dim, end_dim)
        return self._of(self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> Any:
        if not _keeps_last_axis(index if isinstance(index, tuple) else (index,), self.ndim):
            return self._computed("[]")[index]
        return self._of(self.hidden[index])

    def __mul__(self, factor: Any) -> Any:
        if not _is_positive(factor):
            return self._computed("*") * factor
        if self.cap is None:
            return dataclasses.replace(self, scale=self.scale * factor)
        return dataclasses.replace(self, cap=self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if _is_positive(divisor) else self._computed("/") / divisor

    def __rtruediv__(self, dividend: Any) -> Any:
        return dividend / self._computed("/")

    def __add__(self, other: Any) -> Any:
        if self.cap is not None or not self._is_one_row(other):
            return self._computed("+") + other
        bias = added(self.bias, other.reshape(-1) / self.scale)
        dtype = torch.promote_types(self.dtype, other.dtype)
        return dataclasses.replace(self, bias=bias, dtype=dtype)

    __radd__ = __add__

    def tanh(self) -> Any:
        if self.cap is not None:
            return self._computed("tanh").tanh()
        return dataclasses.replace(self, cap=1.0)

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost, as the computed logits are not kept.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._computed(name), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function in (torch.add, Tensor.add) and not kwargs:  # How `+` with a tensor may arrive.
            logits, other = args if isinstance(args[0], cls) else reversed(args)
            return logits.__add__(other)
        if function is F.cross_entropy and args and isinstance(args[0], cls):
            args[0].call.has_loss = True
            if (loss := cls._cross_entropy(*args, **kwargs)) is not None:
                return loss
        args, kwargs = replace_logits(
            (args, kwargs), lambda each: each._computed(function.__name__)
        )
        return function(*args, **kwargs)

    def compute(self) -> Tensor:
        """The logits themselves."""
        return self._transformed(self.call.run(self.hidden, F.linear))

    def _cross_entropy(
        self, target: Any, weight: Tensor | None = None, *legacy: Any, **options: Any
    ) -> Tensor | None:
        """`F.cross_entropy`, if it is given one row and one class index for each token."""
        legacy += (options.pop("size_average", None), options.pop("reduce", None))
        is_index = isinstance(target, Tensor) and target.dtype == torch.int64 and target.ndim == 1
        if self.ndim != 2 or not is_index or any(each is not None for each in legacy):
            return None
        scale = self.scale * (self.cap or 1.0)

        def finish(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
            if not _can_fuse(hidden, matrix):
                logits = self._transformed(F.linear(hidden, matrix, bias))
                return F.cross_entropy(logits, target, weight, **options)
            if self.bias is not None:
                bias = added(bias, self.bias.to(matrix.dtype))
            return linear_cross_entropy(
                hidden,
                matrix,
                target,
                bias,
                class_weight=weight,
                logit_scale=None if math.isclose(scale, 1.0) else scale,
                softcap=self.cap,
                **options,
            )

        # Autocast runs a cross-entropy in fp32 at least.
        is_cast = autocast_dtype(self.hidden) is not None
        dtype = torch.promote_types(self.dtype, torch.float32) if is_cast else self.dtype
        return self.call.run(self.hidden, finish).to(dtype)

    def _transformed(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.dtype)
        if self.bias is not None:
            logits = logits + self.bias
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.cap is None else logits.tanh() * self.cap

    def _computed(self, operation: str) -> Tensor:
        warn_fallback(f"the fused loss computes all the logits, for `{operation}`")
        return self.compute()

    def _of(self, hidden: Tensor) -> "DeferredLogits":
        return dataclasses.replace(self, hidden=hidden)

    def _is_one_row(self, other: object) -> bool:
        if not isinstance(other, Tensor) or not 1 <= other.ndim <= self.ndim:
            return False
        return other.numel() == other.shape[-1] == self.shape[-1]

    def float(self) -> Any:  # Last, as it hides the builtin from the annotations after it.
        return self.to(torch.float32)


def replace_logits(value: Any, replacement: Callable[[DeferredLogits], Any]) -> Any:
    """`value` with all its deferred logits replaced. A container without any stays the same."""
    if isinstance(value, DeferredLogits):
        return replacement(value)
    items = _items_of(value)
    new = {key: replace_logits(item, replacement) for key, item in items.items()}
    if all(new[key] is item for key, item in items.items()):
        return value
    if isinstance(value, tuple | list):
        return type(value)(new.values())
    return type(value)(**new) if _is_dataclass(value) else type(value)(new)


def _items_of(value: Any) -> dict[Any, Any]:
    if _is_dataclass(value):  # First, as Transformers' outputs are dicts too.
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.init}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _is_dataclass(value: object) -> bool:
    return hasattr(value, "__dataclass_fields__")  # PyTorch 2.11 cannot compile `is_dataclass`.


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _keeps_last_axis(index: tuple[Any, ...], ndim: int) -> bool:
    """Whether indexing a tensor of `ndim` axes leaves its last one whole."""
    axes = 0
    for each in index:
        if isinstance(each, Tensor):
            axes += each.ndim if each.dtype == torch.bool else 1
        elif isinstance(each, int | slice):
            axes += 1
        elif each is not Ellipsis:
            return False
    if axes < ndim and not any(each is Ellipsis for each in index[:-1]):
        return True
    return isinstance(index[-1], slice) and index[-1] == slice(None)


def _can_fuse(hidden: Tensor, weight: Tensor) -> bool:
    if not is_plain_tensor(weight):
        warn_fallback("the fused loss takes an ordinary weight, and got a sharded or quantised one")
        return False
    return not uses_kernels(hidden) or kernels_serve(hidden)
