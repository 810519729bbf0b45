"""A tensor that is only computed if somebody uses it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedformer.kernels.runtime.torch_compat import map_tensors

# What can be told without the values.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(Tensor.requires_grad.__get__, Tensor.size, Tensor.dim),  # type: ignore[attr-defined]
}


class Deferred(Tensor):
    """Stands for `compute()`. The first op on it calls that, and all ops then use the result."""

    compute: Callable[[], Tensor]
    _value: Tensor | None = None

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> Any:
        """`compute` has to return this `shape`, with the dtype and device of `like`."""
        deferred = like.new_empty(()).expand(shape).as_subclass(cls)
        deferred.compute = compute
        return deferred

    def value(self) -> Tensor:
        """The real tensor."""
        if self._value is None:
            self._value = self.compute()
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = map_tensors(_real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _real(tensor: Tensor) -> Tensor:
    return tensor.value() if isinstance(tensor, Deferred) else tensor
