"""Change what one module instance computes by changing its `__class__`.

The new class derives from the old one, so parameters, state-dict keys, hooks and `isinstance` stay
as they were. Nothing else can see it.
"""

import functools
import weakref
from types import FunctionType, MethodType
from typing import Any, NamedTuple, SupportsIndex

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.transformer.fused.guard import Guard
from fusedformer.transformer.swap.plan import Rule
from fusedformer.transformer.swap.reader.bytecode import delegates_of, unknown_python
from fusedformer.transformer.swap.rebind import (
    delegate_views,
    rebound_methods,
    through_delegates,
    with_own_code,
)


class Swap(NamedTuple):
    """What has been done to one module."""

    rules: tuple[Rule, ...] = ()
    backend: Backend = "auto"


# Weak, because a class may hold on to a module, as a parametrised one does.
_classes: weakref.WeakValueDictionary[tuple[int, Swap], Any] = weakref.WeakValueDictionary()


def swap_of(module: nn.Module) -> Swap:
    """What has been done to `module` itself."""
    return getattr(type(module), "_swap", Swap())


def state_of(module: nn.Module) -> dict[str, Any]:
    """What the rules keep on the instance."""
    return {name: value for name, value in vars(module).items() if name.startswith("_swap_")}


def apply_swap(module: nn.Module, swap: Swap) -> None:
    """Make `swap` all that has been done to `module`."""
    if swap.rules or swap_of(module).rules:
        if swap != swap_of(module):
            set_class(module, _with_swap(type(module), swap), {})
        for rule in swap.rules:
            rule.prepare(module)


def set_class(module: nn.Module, cls: type[nn.Module], state: dict[str, Any]) -> None:
    """Give `module` this class, and this `state_of`."""
    stale = _bound_forwards(module)
    module.__class__ = cls
    # `torch.compile` in PyTorch 2.11 checks a module's class only if its `__dict__` was written to.
    vars(module)["_swap_touch"] = None
    for name in state_of(module):
        del vars(module)[name]
    vars(module).update(state, **dict.fromkeys(stale, MethodType(cls.forward, module)))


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


def _with_swap(cls: Any, swap: Swap) -> Any:
    if "_swap_base" in vars(cls):
        return _with_swap(cls._swap_base, swap)
    # `fully_shard` and parametrisations subclass whatever they find. Their part stays on top,
    # where `remove_parametrizations` expects it.
    is_parametrised = cls.__module__ == parametrize.__name__
    if is_parametrised or hasattr(cls, "_swap_base"):
        bases = tuple(
            _with_swap(base, swap) if is_parametrised or hasattr(base, "_swap_base") else base
            for base in cls.__bases__
        )
        return type(cls)(cls.__name__, bases, dict(vars(cls)))
    if not swap.rules:
        return cls
    return _classes.get((id(cls), swap)) or _classes.setdefault((id(cls), swap), _derive(cls, swap))


def _derive(base: Any, swap: Swap) -> Any:
    name = base.__name__
    has_use = any(rule.reaches_delegates for rule in swap.rules)
    delegates = delegates_of(base.forward) if has_use else set()

    def substitute(function: FunctionType, name: str, value: Any, guard: Guard) -> Any:
        for rule in swap.rules:
            value = rule.substitute(function, name, value, guard, swap.backend)
        return value

    def rewrite(function: FunctionType) -> Any:
        rewritten = next(filter(None, (rule.rewrite(base, function) for rule in swap.rules)), None)
        return rewritten or through_delegates(function, delegates)

    @functools.wraps(base.forward)
    def original(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # Dynamo takes a class that is `allow_in_graph` for a function.
            parent: Any = super(mixins[-1] if mixins else cls, module)
            return parent.forward(*args, **kwargs)
        return base.forward(module, *args, **kwargs)

    def reduce(module: nn.Module, protocol: SupportsIndex) -> Any:
        if "_swap_base" not in vars(type(module)):  # Another library has subclassed ours since.
            return object.__reduce_ex__(module, protocol)
        state: Any = module.__getstate__()
        if isinstance(state, dict):
            state = {name: state[name] for name in state if name not in state_of(module)}
        return restore, (base, [rule.name for rule in swap.rules], swap.backend), state

    def set_state(module: nn.Module, state: Any) -> None:
        base.__setstate__(module, state)
        for rule in swap.rules:
            rule.prepare(module)

    # The name stays, because other libraries act on it: `_no_split_modules`, FSDP's wrapping
    # policies, and weight initialisation and `Trainer` in Transformers. Only `repr` differs.
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__repr__": lambda module: base.__repr__(module).replace(name, f"Fused{name}", 1),
        "_swap": swap,
        "_swap_base": base,
        "_swap_backend": swap.backend,
        "_swap_form": staticmethod(lambda module: None),
        "forward": original,
        **rebound_methods(base, substitute, rewrite),
        **delegate_views(delegates, substitute),
    }
    for rule in swap.rules:
        members |= rule.members(members["forward"], swap.backend)
    with_own_code(members["forward"])
    mixins: list[Any] = [rule.mixin for rule in swap.rules if rule.mixin is not None]
    cls = type(base)(base.__name__, (*mixins, base), members)
    cls._swap_forward = cls.forward  # Transformers' layers wrap it as the class is made.
    return cls


def restore(cls: type[nn.Module], rules: list[str], backend: Backend) -> nn.Module:
    """An empty swapped module. Pickles name this function, so it cannot move."""
    if reason := unknown_python():
        warn_fallback(reason)
        rules = []
    swap = Swap(tuple(Rule.by_name[name] for name in rules), backend)
    module: nn.Module = object.__new__(_with_swap(cls, swap))
    return module
