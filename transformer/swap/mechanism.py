"""Change what one module instance computes by changing its `__class__`, and nothing else.

The new class is `(mixin, old class)`, so parameters, state-dict keys, hooks and `isinstance` stay
as they were, and `super().forward` is the original code. What a rule found out about the module
becomes class attributes. The instance holds no new state, so restoring it is one assignment.
"""

import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeVar, cast

from torch import nn

Part = Literal["attention", "norm", "rope", "blocks"]
F = TypeVar("F", bound=Callable[..., Any])


def _cached(function: F) -> F:
    """`functools.cache`, with the signature kept for type checkers."""
    return cast(F, functools.cache(function))


class Layer(NamedTuple):
    """One mixin on top of a module's class. A module takes at most one for each part."""

    part: Part
    label: str
    mixin: type[nn.Module]
    settings: tuple[tuple[str, Hashable], ...]


def layers_of(module: nn.Module) -> tuple[Layer, ...]:
    """What has been swapped into `module` itself, oldest first."""
    return getattr(type(module), "_swap_layers", ())


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` would have without any swap."""
    return _without_layers(type(module))


def add_layer(module: nn.Module, layer: Layer) -> None:
    """Put `layer` on top of the module's class."""
    _set_class(module, _with_layer(type(module), layer))


def remove_layers(module: nn.Module) -> None:
    """Give the module its original class back."""
    if layers_of(module):
        _set_class(module, original_class(module))


def overrides_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own that a change of class would not reach."""
    return "forward" in vars(module) and not _bound_forwards(module)


def _bound_forwards(module: nn.Module) -> list[str]:
    # Accelerate's hooks keep the class's bound method in `_old_forward`, and put it in `forward`
    # when they are removed.
    return [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward
    ]


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    stale = _bound_forwards(module)
    module.__class__ = cls
    # `torch.compile` in PyTorch 2.11 checks a module's class only if its `__dict__` was written to.
    vars(module)["_swap_touch"] = None
    del vars(module)["_swap_touch"]
    for name in stale:
        vars(module)[name] = MethodType(cls.forward, module)


@_cached
def _with_layer(base: type[nn.Module], layer: Layer) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        below = vars(type(self)).get("_swap_base")
        if below is None:  # Another library has subclassed ours since.
            return object.__reduce_ex__(self, protocol)
        return _new_instance, (original_class(self), layers_of(self)), self.__getstate__()

    # The name stays, because other libraries act on it: `_no_split_modules`, FSDP's wrapping
    # policies and weight initialisation in Transformers. Only `repr` shows the difference.
    namespace = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "_get_name": lambda self: f"Fused{base.__name__}",
        "_swap_base": base,
        "_swap_layers": (*getattr(base, "_swap_layers", ()), layer),
        **dict(layer.settings),
    }
    metaclass: type = type(base)
    cls: type[nn.Module] = metaclass(base.__name__, (layer.mixin, base), namespace)
    return cls


@_cached
def _without_layers(cls: type[nn.Module]) -> type[nn.Module]:
    if not hasattr(cls, "_swap_layers"):
        return cls
    if "_swap_base" in vars(cls):
        return _without_layers(vars(cls)["_swap_base"])
    # `fully_shard` and parametrisations subclass whatever they find: keep their part.
    bases = tuple(_without_layers(base) for base in cls.__bases__)
    metaclass: type = type(cls)
    rebuilt: type[nn.Module] = metaclass(cls.__name__, bases, dict(vars(cls)))
    return rebuilt


def _new_instance(cls: type[nn.Module], layers: tuple[Layer, ...]) -> nn.Module:
    """Pickles name this function and `Layer`: moving either breaks saved models."""
    return object.__new__(functools.reduce(_with_layer, layers, cls))
