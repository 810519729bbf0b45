"""Modules whose call of `scaled_dot_product_attention` no change of globals can reach.

In diffusers it is in a processor object, which may be replaced at any time. So the module runs
under a `TorchFunctionMode`. That costs host time on each op beneath it, so a plain processor is
rebound like a module, and needs the mode only around the functions that it hands attention to.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.backend import expects_kernels
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.kernels.runtime.torch_compat import builtin_sdpa, undone_later
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import (
    delegates_of,
    globals_of,
    names_in,
    outer_values,
    package_of,
)
from fusedformer.transformer.swap.reader.symbols import is_plain
from fusedformer.transformer.swap.rebind import can_have_twin, with_own_code
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.sdpa import (
    SDPA,
    is_sdpa,
    reached,
    rebindable_calls,
    redirected,
    require_call,
    require_stock_sdpa,
    view_of,
)

# The checkpoints of other libraries are autograd Functions.
_RECOMPUTING = (checkpoint.__file__, torch.autograd.function.__file__)
# They have rules of their own, and their shared code names the function for other ends.
_NOT_SEARCHED = ("torch", "transformers", "fusedformer", "builtins")


class IndirectRule(Rule):
    name, part = "indirect sdpa", "attention"
    reaches_delegates = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        if (module, "attention") in plan.reasons:
            return None
        cls = original_class(module)
        code = plan.once((_forward_code, cls), lambda: _forward_code(cls))
        helpers = _helpers(module, code)
        name = next((name for name, each in helpers.items() if _names_sdpa(each, set())), None)
        if name is None and (
            not plan.once((self, cls), lambda: _is_beyond_rebinding(cls, code))
            # An encoder may consult the code that its layers run.
            or any(plan.is_settled(each, "attention") for each in module.modules())
        ):
            return None
        require_stock_sdpa(Guard())
        require_call(module, [F.scaled_dot_product_attention])
        if name is None:
            return f"attention (its {SDPA} call)"
        backend = getattr(helpers[name], "_attention_backend", None)  # As diffusers has it.
        if backend is not None and ("native" not in backend or backend.endswith(("npu", "xla"))):
            raise LeftAlone(
                f"its `{name}` is set to the backend {getattr(backend, 'value', backend)!r}"
            )
        return f"attention (the {SDPA} call of its `{name}`)"

    def covers(self, module: nn.Module) -> list[nn.Module]:
        return list(filter(_is_processor, module.children()))

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        if not _is_direct(function):
            return value
        if _leads_to_call(value):
            return _watched(value, backend, f"`{name}`")
        return view_of(function, value, guard, backend)

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        watched = _watched(forward, backend, "a swapped attention module")
        quiet = _watched(forward, backend, None)
        names = tuple(delegates_of(forward))

        @functools.wraps(forward)
        def choose(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            run = watched
            if len(names) == 1 and not torch.compiler.is_compiling():
                delegate = getattr(module, names[0], None)
                cls: Any = type(delegate)
                is_direct, has_other_code = _routes_of(cls)
                if is_direct:
                    has_other_code = has_other_code or not all(
                        map(is_plain, vars(delegate).values())
                    )
                    run = quiet if has_other_code else forward
            return run(module, *args, **kwargs)

        return {"forward": choose}


def _leads_to_call(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_sdpa(value) and _names_sdpa(value, set())


def _is_direct(function: Any) -> bool:
    """Whether this is a processor's `__call__`, which gets to attention through its globals."""
    if not isinstance(function, FunctionType) or function.__code__.co_name != "__call__":
        return False
    found = globals_of(function).values()
    return any(_leads_to_call(x) or any(map(is_sdpa, reached(function, x))) for x in found)


@functools.lru_cache(maxsize=64)
def _routes_of(cls: type) -> tuple[bool, bool]:
    """Whether the class is direct, and whether it may also get to attention in other ways."""
    call: Any = inspect.getattr_static(cls, "__call__", None)
    if not (can_have_twin(cls) and _is_direct(call)):
        return False, True
    names = names_in(call)
    own = [getattr(cls, name, None) for name in names]
    rebound = [x for x in globals_of(call).values() if is_sdpa(x) or _leads_to_call(x)]
    others = [x for x in outer_values(call) if not any(x is each for each in rebound)]
    has_other_code = "super" in names or not all(map(is_plain, own))
    return True, has_other_code or any(_names_sdpa(x, set()) for x in others)


def _watched(function: Callable[..., Any], backend: Backend, title: str | None) -> Any:
    """`function` under the mode. With a `title`, it warns if it has seen no attention."""
    attend = redirected(backend)

    def watched(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if tensors and not any(map(expects_kernels, tensors)):
            return function(*args, **kwargs)
        mode = _Redirect(attend)
        undone_later(mode.__enter__)
        try:
            out = function(*args, **kwargs)
        finally:
            undone_later(mode.__exit__, None, None, None)
        is_missed = not mode.has_seen_call and F.scaled_dot_product_attention is mode.sdpa
        if title and tensors and is_missed:
            warn_fallback(f"{title} made no call of {SDPA}")
        return out

    return with_own_code(watched)


class _Redirect(TorchFunctionMode):
    """Within its maker's call and on this thread, `attend` stands in for PyTorch's attention."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend, self.sdpa = attend, builtin_sdpa()
        # Compiled code recomputes from its graph, so no checkpoint can lead outside the mode.
        self.is_compiled = self.has_seen_call = torch.compiler.is_compiling()
        self.maker = None if self.is_compiled else id(sys._getframe(1))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self.sdpa:
            func = self.attend if self.is_compiled else self._choose()
        return func(*args, **kwargs) if kwargs else func(*args)

    def _choose(self) -> Callable[..., Tensor]:
        self.has_seen_call = True
        frame = inspect.currentframe()
        while frame is not None and id(frame) != self.maker:
            if frame.f_code.co_filename in _RECOMPUTING:
                # Backward would run it again outside the mode, with another dropout mask.
                warn_fallback(f"a checkpoint starts between a swapped module and its {SDPA} call")
                return self.sdpa
            frame = frame.f_back
        return self.attend


def _forward_code(cls: type[nn.Module]) -> list[FunctionType]:
    """Each `forward` of the class and its parents, and the methods that those lead to."""
    found, names = [], ["forward"]
    for name in names:
        for method in (vars(base).get(name) for base in cls.__mro__):
            function = getattr(method, "__func__", method)
            if isinstance(function, FunctionType) and _is_searched(inspect.unwrap(function)):
                found.append(function)
                names += names_in(function).difference(names)
    return found


def _is_processor(child: nn.Module) -> bool:
    cls = type(child)
    return cls.__call__ is not nn.Module.__call__ and cls.forward is nn.Module.forward


def _helpers(module: nn.Module, code: list[FunctionType]) -> dict[str, Any]:
    """What the module holds under the names in `code`, other than layers and its own methods."""
    held = {name: child for name, child in module.named_children() if _is_processor(child)}
    held |= {n: x for n, x in vars(module).items() if getattr(x, "__self__", None) is not module}
    return {name: held[name] for name in held if any(name in names_in(f) for f in code)}


def _is_beyond_rebinding(cls: type[nn.Module], code: list[FunctionType]) -> bool:
    """Whether the class's own code has the call, but in a parent's method or the like."""
    with contextlib.suppress(LeftAlone):
        if rebindable_calls(cls):
            return False
    return any(_names_sdpa(function, set()) for function in code)


def _names_sdpa(value: Any, seen: set[int]) -> bool:
    """Whether code that `value` consists of or holds names the function."""
    if is_sdpa(value):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, FunctionType) and _is_searched(value) and SDPA in names_in(value):
        return True
    return any(_names_sdpa(each, seen) for each in _parts_of(value))


def _is_searched(value: object) -> bool:
    return package_of(value) not in _NOT_SEARCHED


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        found = outer_values(value) if _is_searched(value) else []
        return [*found, getattr(value, "__wrapped__", None)]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):  # A registry of implementations.
        return [each for each in value.values() if isinstance(each, FunctionType)]
    if not _is_searched(value) or (isinstance(value, nn.Module) and not _is_processor(value)):
        return []
    if isinstance(value, type):  # Code that names a class need not run its methods.
        return [x for x in vars(value).values() if not isinstance(x, FunctionType | type)]
    members = [vars(cls) for cls in type(value).__mro__ if _is_searched(cls)]
    return [x for each in (*members, getattr(value, "__dict__", {})) for x in each.values()]
