"""Run a class's own methods, with some of their globals replaced, in one subclass only.

The methods keep their code and their decorators. This holds while checkpointing recomputes, and it
patches nothing that another instance could see. Each copy is guarded, and is made again when the
method, or a global that it reads, has changed.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.kernels.runtime.torch_compat import constant_when_compiled
from fusedformer.transformer.fused.guard import Guard
from fusedformer.transformer.swap.reader.bytecode import (
    delegates_of,
    globals_of,
    is_helper,
    methods_of,
    operands_in,
)
from fusedformer.transformer.swap.report import LeftAlone

_VIEW = "_view_of_"
# From a function, the name and value of one of its globals and the guard, to what it is to see.
Substitute = Callable[[FunctionType, str, Any, Guard], Any]
# From a function to other code for it, and the globals that this needs. None leaves it as it is.
Rewrite = Callable[[FunctionType], tuple[CodeType, dict[str, Any]] | None]


def find_globals(
    cls: type, wanted: Callable[[FunctionType, str, Any], bool]
) -> list[tuple[FunctionType, str, Any]]:
    """The wanted globals that could be replaced for `cls`, each with the function that reads it.

    Raises:
        LeftAlone: If such a function could behave differently with its own copy of the globals.
    """
    found = []

    def collect(function: FunctionType, name: str, value: Any, guard: Guard) -> Any:
        if not wanted(function, name, value):
            return value
        found.append((function, name, value))
        return object()

    copier = _Copier(collect)
    for method in methods_of(cls).values():
        copier.rebound(method)
    return found


def rebound_methods(
    cls: type, substitute: Substitute, rewrite: Rewrite | None = None
) -> dict[str, Any]:
    """The methods of `cls` that `substitute` or `rewrite` affects, in their new form."""
    methods = {}
    for name in methods_of(cls):
        method = _Method(cls, name, substitute, rewrite)
        if method.is_rebound:
            is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
            methods[name] = staticmethod(method.caller()) if is_static else method.caller()
    return methods


def rebound_function(home: ModuleType, name: str, substitute: Substitute) -> Callable[..., Any]:
    """The function `name` of the Python module `home` in its new form, under a guard of its own."""
    return _Method(home, name, substitute).caller()


def through_delegates(function: FunctionType, delegates: set[str]) -> Any:
    """The code of a `forward`, in which each delegate is what `delegate_views` makes of it."""
    code = function.__code__
    names = delegates & delegates_of(function) if code.co_name == "forward" else ()
    renamed = tuple(_VIEW + name if name in names else name for name in code.co_names)
    return None if renamed == code.co_names else (code.replace(co_names=renamed), {})


def can_have_twin(cls: type) -> bool:
    """Whether `delegate_views` rebinds this class. A module is swapped by itself."""
    return bool(cls.__dictoffset__) and not hasattr(cls, "forward")


def delegate_views(delegates: set[str], substitute: Substitute) -> dict[str, property]:
    """For each delegate, a twin that shares its state and has the rebound methods.

    The delegate itself stays as it is: other models may share it, and it may be replaced.
    """

    @functools.lru_cache(maxsize=32)
    def rebound_class(cls: type) -> type | None:
        methods = rebound_methods(cls, substitute) if can_have_twin(cls) else None
        return type(cls)(cls.__name__, (cls,), methods) if methods else None

    def view(name: str) -> property:
        def get(module: object) -> Any:
            delegate = getattr(module, name)
            own: Any = type(delegate)
            if is_compiling() or (cls := rebound_class(own)) is None:
                return delegate
            twin: object = object.__new__(cls)
            twin.__dict__ = vars(delegate)
            return twin

        return property(get)

    return {_VIEW + name: view(name) for name in delegates}


def with_own_code(function: Any) -> Any:
    """`torch.compile` keeps its graphs on the code object, and only so many."""
    function.__code__ = _own_copy(function.__code__)
    return function


def _own_copy(code: CodeType) -> CodeType:
    constants = (_own_copy(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))


class _Method:
    """One method's copy. `guard` returns that, or None if it is stale."""

    def __init__(
        self,
        cls: type | ModuleType,
        name: str,
        substitute: Substitute,
        rewrite: Rewrite | None = None,
    ) -> None:
        self._cls, self._name, self._substitute, self._rewrite = cls, name, substitute, rewrite
        self._copy()

    def _copy(self) -> None:
        copier = _Copier(self._substitute, self._rewrite)
        method = copier.guard.keep(self._cls, self._name)
        try:
            copy = copier.rebound(method)
        except LeftAlone:
            copy = method
        self.is_rebound = copy is not method
        if not self.is_rebound:
            title = f"`{self._cls.__name__}.{self._name}`"
            copy = with_warning(
                method, f"{title} has changed since the swap, and reaches no kernel"
            )
        self.guard = copier.guard.compile(copier.guard.constant(copy), "None")

    def caller(self) -> Callable[..., Any]:
        """What goes on the class."""

        @constant_when_compiled  # So it runs while `torch.compile` traces, and is not traced.
        def refresh() -> None:
            if self.guard(None) is None:
                self._copy()

        @functools.wraps(getattr(self._cls, self._name))
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (copy := self.guard(None)) is None:
                refresh()
                copy = self.guard(None) or getattr(self._cls, self._name)
            return copy(*args, **kwargs)

        if self._name == "__call__":  # Diffusers asks for a processor's signature on every call.
            vars(call)["__signature__"] = inspect.signature(call)
        caller: Callable[..., Any] = with_own_code(call)
        return caller


def with_warning(method: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """`method`, which says why it runs PyTorch if its tensors are on a device of the kernels."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Tensor) and uses_kernels(x) for x in (*args, *kwargs.values())):
            warn_fallback(reason)
        return method(*args, **kwargs)

    return call


class _Copier:
    """Follows decorators and helper functions, and copies those that lead to a replacement."""

    def __init__(self, substitute: Substitute, rewrite: Rewrite | None = None) -> None:
        self.guard = Guard()
        self._substitute, self._rewrite = substitute, rewrite
        self._done: dict[FunctionType, FunctionType] = {}

    def rebound(self, function: Any) -> Any:
        if not isinstance(function, FunctionType):
            return function
        if function not in self._done:
            self._done[function] = function  # Ends recursion.
            self._done[function] = self._copy(function)
        return self._done[function]

    def _copy(self, function: FunctionType) -> FunctionType:
        read = globals_of(function)
        seen = {name: self._global(function, name, value) for name, value in read.items()}
        replaced = {name: value for name, value in seen.items() if value is not read[name]}
        code, added = (self._rewrite and self._rewrite(function)) or (function.__code__, {})
        replaced |= added
        cells = function.__closure__ or ()
        closure = tuple(map(self._cell, cells))
        is_as_before = not replaced and code is function.__code__
        if is_as_before and all(new is old for new, old in zip(closure, cells, strict=True)):
            return function
        self.guard.require_same(self.guard.constant(function), function)
        namespace = self._namespace(function, replaced) if replaced else function.__globals__
        copy = FunctionType(code, namespace, None, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return with_own_code(copy)  # type: ignore[no-any-return]

    def _global(self, function: FunctionType, name: str, value: Any) -> Any:
        new = self._substitute(function, name, value, self.guard)
        return self.rebound(value) if new is value and is_helper(value, function) else new

    def _cell(self, cell: CellType) -> CellType:
        try:
            held = cell.cell_contents
        except ValueError:  # The cell is empty.
            return cell
        return cell if self.rebound(held) is held else CellType(self.rebound(held))

    def _namespace(self, function: FunctionType, replaced: dict[str, Any]) -> dict[str, Any]:
        loaded = operands_in(function, "LOAD_GLOBAL")
        if "globals" in loaded or operands_in(function, "(STORE|DELETE)_GLOBAL"):
            raise LeftAlone(f"`{function.__name__}` writes global variables")
        live = function.__globals__
        for name in sorted(loaded):
            if name in live:
                self.guard.require_same(self.guard.global_of(function, name), live[name])
            elif name not in getattr(function, "__builtins__"):  # noqa: B009
                self.guard.require(f"{name!r} not in {self.guard.constant(live)}")
        # Without `__name__`, by which `torch.compile` would look the globals up in the real module.
        kept = (loaded | {"__builtins__", "__package__", "__spec__"}) & live.keys()
        return {name: live[name] for name in kept} | replaced
