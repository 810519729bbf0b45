"""The guard: everything that a fused path relies on, checked on each call.

Whoever decides that a fused path is right states what it looked at. Those statements compile into
one function of plain Python, which is fast, and which `torch.compile` turns into guards of its own.
They speak of what can be reached from the function's argument, never of one instance, so a guard
also serves copies of a module and its twins in other layers.
"""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from fusedformer.kernels.runtime.torch_compat import has_hooks

ROOT = "root"


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class of `module` beneath what `swap` has added."""
    cls = type(module)
    is_ours = cls.forward is getattr(cls, "_swap_forward", None)
    return cls._swap_base if is_ours else cls  # type: ignore[attr-defined]


def form_of(module: nn.Module) -> Any:
    """The fused form that a parent may run in place of calling `module`, or None."""
    cls: Any = type(module)
    if cls.forward is not getattr(cls, "_swap_forward", None) or has_hooks(module):
        return None
    return cls._swap_form(module)


def is_stock(function: object, name: str, package: ModuleType = torch) -> bool:
    """Whether `function` is the `name` that `package` shipped. A wrapper has other code."""
    if isinstance(function, FunctionType):
        code = function.__code__
        return code.co_qualname == name and code.co_filename.startswith(package.__path__[0])
    is_builtin = isinstance(function, BuiltinFunctionType) and package is torch
    return is_builtin and function.__name__ == name  # type: ignore[attr-defined]


class Guard:
    """Statements about `ROOT`, in Python source. Values are referred to by variables."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        self._skipped: dict[str, None] = {}

    def constant(self, value: object) -> str:
        """A variable that always holds `value`."""
        name = f"constant_{id(value):x}"
        self._constants[name] = value
        return name

    def fetch(self, expression: str) -> str:
        """A variable for what `expression` gives on each call."""
        name = self._variables.setdefault(expression, f"value_{len(self._variables)}")
        self._lines[f"{name} = {expression}"] = None
        return name

    def attribute(self, owner: str, name: str) -> str:
        """A variable for an attribute of the variable `owner`."""
        return self.fetch(
            f"{owner}.{name}" if name.isidentifier() else f"getattr({owner}, {name!r})"
        )

    def apply(self, function: Callable[[Any], Any], variable: str) -> str:
        """A variable for `function(variable)`."""
        return self.fetch(f"{self.constant(function)}({variable})")

    def member(self, module: str, table: Callable[[nn.Module], Any], name: str) -> str:
        """A variable for a parameter, buffer or child. `getattr` would take ten times as long."""
        return self.fetch(f"{self.apply(table, module)}[{name!r}]")

    def global_of(self, function: FunctionType, name: str) -> str:
        """A variable for one of the globals of `function`."""
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home is not None and vars(home) is function.__globals__:
            return self.attribute(
                self.constant(home), name
            )  # Dynamo would guard a dict's keys too.
        return self.fetch(f"{self.constant(function.__globals__)}[{name!r}]")

    def require(self, condition: str) -> None:
        """Fail unless `condition` is true."""
        self._lines[f"if not ({condition}): return None"] = None

    def require_same(self, variable: str, value: object) -> None:
        """Fail unless `variable` still is `value`, or for numbers, strings and sizes equals it."""
        if type(value) in (int, float, str, tuple, torch.Size, torch.device):
            self.require(f"type({variable}) is {self.constant(type(value))}")
            self.require(f"{variable} == {self.constant(value)}")
        else:
            self.require(f"{variable} is {self.constant(value)}")
        if isinstance(value, FunctionType):  # Notebooks reload a function by replacing its code.
            self.require(f"{self.constant(value)}.__code__ is {self.constant(value.__code__)}")

    def keep(self, owner: object, name: str) -> Any:
        """Return an attribute of a class or Python module, and fail once it is replaced."""
        value = getattr(owner, name)
        self.require_same(self.attribute(self.constant(owner), name), value)
        return value

    def skip_call(self, variable: str, module: nn.Module) -> type[nn.Module]:
        """Note that the fused path does the work of `module`, and return its class."""
        cls = original_class(module)
        self.require_same(self.apply(original_class, variable), cls)
        self._skipped[variable] = None
        return cls

    def compile(self, result: str, hooked: str) -> Callable[[Any], Any]:
        """A function of `ROOT` that returns None if a statement no longer holds.

        Otherwise it returns `result`, or `hooked` while a skipped module has a hook.
        """
        hooks = [
            f"if {self.constant(has_hooks)}({each}): return {hooked}" for each in self._skipped
        ]
        body = "\n        ".join([*self._lines, *hooks, f"return {result}"])
        source = (
            f"def guard({ROOT}):\n    try:\n        {body}\n"
            "    except (AttributeError, LookupError, TypeError):\n        return None"
        )
        namespace = dict(self._constants)
        exec(compile(source, "<fusedformer guard>", "exec"), namespace)
        guard: Callable[[Any], Any] = namespace["guard"]
        return guard
