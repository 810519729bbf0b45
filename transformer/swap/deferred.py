"""A tensor that is only computed if somebody uses it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fusedformer.kernels.runtime.torch_compat import (
    is_examined_by_compiler,
    map_tensors,
    version_of,
)

_ATTRIBUTES = "shape dtype device layout ndim is_cpu is_cuda is_meta is_nested requires_grad"
# What can be told without the values.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.get_device, Tensor.is_floating_point),
    torch.is_floating_point,
}


class Deferred(Tensor):
    """Stands for `compute()`. The first op on it calls that, and all ops then use the result."""

    compute: Callable[[], Tensor]
    _value: Tensor | None = None
    _first_version: int | None = None

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> Self:
        """`compute` has to return this `shape`, with the dtype and device of `like`."""
        deferred = like.new_empty(()).expand(shape).as_subclass(cls)
        deferred.compute = compute
        return deferred

    def value(self) -> Tensor:
        """The real tensor."""
        if self._value is None:
            self._value = self.compute()
            if not torch.compiler.is_compiling():
                self._first_version = version_of(self._value)
        return self._value

    def is_unchanged(self) -> bool:
        """Whether it is known that nothing has been written to it."""
        if self._value is None:
            return True
        if self._first_version is None or torch.compiler.is_compiling():
            return False
        return version_of(self._value) == self._first_version

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA or is_examined_by_compiler():
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = map_tensors(real, (args, kwargs or {}))
        return func(*args, **kwargs)


def real(tensor: Any) -> Any:
    """What `tensor` stands for, if it is deferred."""
    return tensor.value() if isinstance(tensor, Deferred) else tensor
