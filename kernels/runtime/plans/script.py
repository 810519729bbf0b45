"""The Python source of a plan, as it is being written."""

import inspect
import itertools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from fusedformer.kernels.runtime.plans.steps import WORKING, Effect, Step, with_early_guards

Plan = Callable[..., Any]

_NAME = re.compile(r"(?<![\w.])(?!(?:if|not|return|NotImplemented)\b)[^\W\d]\w*")
_FEWEST_TO_REMEMBER = 6

_TEMPLATE = """\
def plan{parameters}:
    try:
        {guards}
    except Exception:  # Such as an index into what is no longer a tuple.
        return NotImplemented
    {steps}
"""


class Script:
    """Guards, which look only at the arguments, and then steps.

    A plan that does not fit a call returns `NotImplemented`, and the call starts again. A guard on
    a tensor that a step made is *late*: it stands among the steps.
    """

    def __init__(self) -> None:
        self.guards: list[str] = []
        self.steps: list[Step] = []
        self.sizes: set[str] = set()  # The variables that hold lengths and strides.
        self.has_worked, self.repeatable = False, True
        self.obstacle: str | None = None  # Why this call cannot be replayed.
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # Of the constants, by their ids.
        self._required: set[str] = set()
        self._numbers = itertools.count()

    def variable(self, stem: str) -> str:
        """A fresh name, which no parameter has."""
        return f"_{stem}{next(self._numbers)}"

    def constant(self, value: object) -> str:
        """Source that gives `value`."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        return self.named(value)

    def named(self, value: object) -> str:
        """A name for this very object."""
        if id(value) not in self._names:
            stem = getattr(value, "__name__", type(value).__name__)
            name = self.variable(stem.strip("_") if stem.isidentifier() else "function")
            self._names[id(value)], self._constants[name] = name, value
        return self._names[id(value)]

    def write(self, line: str, effect: Effect, late: bool = True) -> None:
        if late:
            self.steps.append(Step(line, effect))
        else:
            self.guards.append(line)
        self.has_worked |= effect in WORKING
        self.repeatable &= effect is not Effect.UNREPEATABLE

    def require(self, condition: str, late: bool = False) -> None:
        """Let the plan serve only calls for which `condition` holds."""
        if condition in self._required:
            return
        self._required.add(condition)
        self.write(f"if not ({condition}): return NotImplemented", Effect.GUARD, late)

    def require_setting(self, read: Callable[[], object], value: object) -> None:
        self.require(f"{self.constant(read)}() == {self.constant(value)}")

    def abandon(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def finish(self, result: str, may_repeat_work: bool) -> None:
        """Put the steps in order, and end with the source of the `result`."""
        self.steps = [*with_early_guards(self.steps), Step(f"return {result}", Effect.NONE)]
        repeatable, once = True, (Effect.UNREPEATABLE,) if may_repeat_work else WORKING
        for line, effect in self.steps:
            repeatable = repeatable and effect not in once
            if effect is Effect.GUARD and not repeatable:
                self.abandon(f"`{line}` follows a step that cannot be repeated")

    def _with_sizes_remembered(self) -> list[str]:
        """The guards. Those on sizes alone run only for new sizes, and so in one layer of many."""
        names = {line: set(_NAME.findall(line)) for line in self.guards if line.startswith("if ")}
        on_sizes = {line: used for line, used in names.items() if used <= self.sizes}
        if len(on_sizes) < _FEWEST_TO_REMEMBER:
            return self.guards
        passed = self.named([None])
        return [
            *(line for line in self.guards if line not in on_sizes),
            f"_sizes = {', '.join(sorted(set().union(*on_sizes.values())))}",
            f"if _sizes != {passed}[0]:",
            *(f"    {line}" for line in [*on_sizes, f"{passed}[0] = _sizes"]),
        ]

    def compile(self, function: Callable[..., Any]) -> Plan:
        """The plan, with the parameters and the name of `function`. Its docstring is its source."""
        bare = [
            parameter.replace(annotation=parameter.empty, default=parameter.empty)
            for parameter in inspect.signature(function).parameters.values()
        ]
        source = _TEMPLATE.format(
            parameters=inspect.Signature(bare),
            guards="\n        ".join(self._with_sizes_remembered()),
            steps="\n    ".join(step.line for step in self.steps),
        )
        exec(compile(source, f"<launch plan of {function.__name__}>", "exec"), self._constants)
        plan: FunctionType = self._constants.pop("plan")
        inner = inspect.unwrap(function)
        plan.__defaults__, plan.__kwdefaults__ = inner.__defaults__, inner.__kwdefaults__
        plan.__qualname__, plan.__doc__ = function.__qualname__, source
        return plan
