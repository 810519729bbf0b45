"""Run a class's own methods, with some of their globals replaced, in one subclass only.

The methods keep their code and their decorators. Unlike a `TorchFunctionMode`, this also holds
while checkpointing recomputes, and it patches nothing that another instance could see.
"""

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from fusedformer.transformer.swap.code import globals_read, instructions_of, methods_of, names_in
from fusedformer.transformer.swap.plan import LeftAlone

# From a function and the name and value of a global that it reads, to the value it is to see.
Substitute = Callable[[FunctionType, str, Any], Any]


class Rebinding(nn.Module):
    """A base for mixins that override `_substitute`."""

    @classmethod
    def _substitute(cls, function: FunctionType, name: str, value: Any) -> Any:
        return value

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_swap_base" in vars(cls) and issubclass(cls.__bases__[0], Rebinding):
            for name, method in rebound_methods(cls.__bases__[1], cls._substitute).items():
                setattr(cls, name, method)


def rebound_methods(cls: type, substitute: Substitute) -> dict[str, Any]:
    """The methods of `cls` that `substitute` affects, in their new form.

    Raises:
        LeftAlone: If one of them could behave differently with its own copy of the globals.
    """
    methods: dict[str, Any] = {}
    done: dict[FunctionType, FunctionType] = {}
    for name, method in methods_of(cls).items():
        if (rebound := _rebind(method, substitute, done)) is not method:
            declared = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
            methods[name] = staticmethod(rebound) if isinstance(declared, staticmethod) else rebound
    return methods


def _rebind(
    function: FunctionType, substitute: Substitute, done: dict[FunctionType, FunctionType]
) -> FunctionType:
    """Follows decorators, and helper functions of the same module."""
    if function in done:
        return done[function]
    done[function] = function  # Ends recursion.
    read = globals_read(function)
    replaced = {}
    for name, value in read.items():
        new = substitute(function, name, value)
        if new is value and isinstance(value, FunctionType) and _same_package(value, function):
            new = _rebind(value, substitute, done)
        if new is not value:
            replaced[name] = new

    closure = function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    new_inner = _rebind(inner, substitute, done) if isinstance(inner, FunctionType) else inner
    if new_inner is not inner:
        if not any(_holds(cell, inner) for cell in closure):
            raise LeftAlone(f"`{function.__name__}` is behind a decorator that cannot be copied")
        closure = tuple(CellType(new_inner) if _holds(cell, inner) else cell for cell in closure)
    elif not replaced:
        return function

    namespace = function.__globals__
    if replaced:
        _require_no_global_state(function)
        namespace = {**namespace, **replaced}
        # Given a name, `torch.compile` would look these globals up in the real module.
        namespace.pop("__name__", None)
    copy = FunctionType(
        _own_copy(function.__code__), namespace, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    vars(copy).pop("__wrapped__")
    if inner is not None:
        vars(copy)["__wrapped__"] = new_inner
    if replaced:
        loaded = {i.argval for i in instructions_of(function) if i.opname == "LOAD_GLOBAL"}
        copy = _keep_current(copy, function.__globals__, sorted(loaded - replaced.keys()))
    done[function] = copy
    return copy


def _own_copy(code: CodeType) -> CodeType:
    """`torch.compile` keeps its graphs on the code object, and they refer to one set of globals."""
    constants = (_own_copy(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def _same_package(helper: FunctionType, caller: FunctionType) -> bool:
    first, second = (str(f.__module__).partition(".")[0] for f in (helper, caller))
    # A library's shared utilities are many, and hold no model code.
    return helper.__globals__ is caller.__globals__ or (
        first == second and first not in ("torch", "transformers", "fusedformer")
    )


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False


def _require_no_global_state(function: FunctionType) -> None:
    writes = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in instructions_of(function))
    if writes or "globals" in names_in(function):
        raise LeftAlone(f"`{function.__name__}` writes global variables, which a copy would hide")


def _keep_current(copy: FunctionType, live: dict[str, Any], names: list[str]) -> Any:
    """Scripts and notebooks reassign their globals, so bring the copied ones up to date."""
    copied = copy.__globals__

    def refresh() -> None:
        for name in names:
            if name in live:
                copied[name] = live[name]

    torch.compiler.assume_constant_result(refresh)  # Run while tracing, not traced.

    @functools.wraps(copy)
    def current(*args: Any, **kwargs: Any) -> Any:
        refresh()
        return copy(*args, **kwargs)

    current.__code__ = _own_copy(current.__code__)  # type: ignore[attr-defined]
    return current
