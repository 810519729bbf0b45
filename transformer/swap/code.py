"""Read what a class's methods mention. This proposes candidates; it proves nothing."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def methods_of(cls: type) -> dict[str, FunctionType]:
    """The plain methods that `cls` adds to torch.nn's, as attribute lookup finds them."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = base is not object and not base.__module__.startswith("torch.")
        if own or "_swap_base" in vars(base):
            found.update(vars(base))
        else:
            found.update(dict.fromkeys(vars(base)))
    members = {
        name: member.__func__ if isinstance(member, staticmethod) else member
        for name, member in found.items()
    }
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType) and not name.startswith("__")
    }


def undecorated(function: Any) -> Iterator[FunctionType]:
    """`function`, then whatever its decorators wrap."""
    while function is not None:
        if isinstance(function, FunctionType):
            yield function
        function = getattr(function, "__wrapped__", None)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _all_code(function: FunctionType) -> Iterator[CodeType]:
    for layer in undecorated(function):
        yield from _code_objects(layer.__code__)


def names_in(function: FunctionType) -> set[str]:
    """The globals and attributes that `function` names, under its decorators too."""
    return {name for code in _all_code(function) for name in code.co_names}


def constants_in(function: FunctionType) -> list[Any]:
    """Its literals, which include the keywords that it passes to other functions."""
    return [
        item
        for code in _all_code(function)
        for constant in code.co_consts
        for item in (constant if isinstance(constant, tuple | frozenset) else [constant])
    ]


def instructions_of(function: FunctionType) -> Iterator[dis.Instruction]:
    """The bytecode of `function` and the functions defined inside it, without its decorators."""
    for code in _code_objects(function.__code__):
        yield from dis.get_instructions(code)


def globals_read(function: FunctionType) -> dict[str, Any]:
    """The globals that `function` itself reads, with their present values."""
    named = {name for code in _code_objects(function.__code__) for name in code.co_names}
    if not (present := named & function.__globals__.keys()):
        return {}
    loads = {i.argval for i in instructions_of(function) if i.opname == "LOAD_GLOBAL"}
    return {name: function.__globals__[name] for name in sorted(present & loads)}
