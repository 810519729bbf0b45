"""Sizes that change from call to call, such as the length of a KV cache.

Host code computes with a `Size` as with an int. Arithmetic builds the expression that the plan will
evaluate, a comparison becomes a guard, and any other use pins the size to its present value.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fusedformer.kernels.runtime.plans.script import Script

_NEUTRAL = {("+", 0), ("-", 0), ("*", 1), ("//", 1)}


def _arithmetic(symbol: str, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Size", other: object) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if not isinstance(other, int | Size):
            return _pinned(apply, reflected)(self, other)
        if type(other) is int and (symbol, other) in _NEUTRAL and (symbol in "+*" or not reflected):
            return self
        source = f"({_source(left)} {symbol} {_source(right)})"
        value = apply(_value(left), _value(right))
        # A sum, product or quotient of what is not negative has a lower bound too.
        least, bounds = -math.inf, (_least(left), _least(right))
        if min(bounds) >= 0 and (symbol in "+*" or (symbol == "//" and isinstance(right, int))):
            least = apply(*bounds)
        return Size(self.script, source, value, _is_late(left) or _is_late(right), least)

    return method


def _comparison(symbol: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Size", other: object) -> Any:
        if not isinstance(other, int | Size):
            return _pinned(apply)(self, other) if isinstance(other, float) else NotImplemented
        holds = apply(self.value, _value(other))
        if self.least > other if isinstance(other, int) else self.source == other.source:
            return holds  # In every call.
        condition = f"{self.source} {symbol} {_source(other)}"
        self.script.require(
            condition if holds else f"not {condition}", self.late or _is_late(other)
        )
        return holds

    return method


def _pinned(apply: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: "Size", *others: object) -> Any:
        return apply(*others, self.pin()) if reflected else apply(self.pin(), *others)

    return method


class Size(torch.SymInt):
    """An int, and the source that computes it. PyTorch's functions accept any `SymInt`."""

    def __init__(
        self, script: Script, source: str, value: int, late: bool, least: float = -math.inf
    ) -> None:
        self.script, self.source, self.value, self.late = script, source, value, late
        self.least = least  # In any call that the plan serves.

    def pin(self) -> int:
        """The value, to which the plan is limited from here on."""
        self.script.require(f"{self.source} == {self.value}", self.late)
        return self.value

    def bit_length(self) -> int:
        """A plain int, so that length classes and powers of two are."""
        source = f"{self.source}.bit_length()"
        return Size(self.script, source, self.value.bit_length(), self.late).pin()

    def __neg__(self) -> "Size":
        return Size(self.script, f"(-{self.source})", -self.value, self.late)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return repr(self.pin())

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __and__ = __rand__ = _arithmetic("&", operator.and_)
    __or__ = __ror__ = _arithmetic("|", operator.or_)
    __sub__ = _arithmetic("-", operator.sub)
    __rsub__ = _arithmetic("-", operator.sub, reflected=True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, reflected=True)
    __mod__ = _arithmetic("%", operator.mod)
    __rmod__ = _arithmetic("%", operator.mod, reflected=True)

    __eq__ = _comparison("==", operator.eq)
    __ne__ = _comparison("!=", operator.ne)
    __lt__ = _comparison("<", operator.lt)
    __le__ = _comparison("<=", operator.le)
    __gt__ = _comparison(">", operator.gt)
    __ge__ = _comparison(">=", operator.ge)

    __int__ = __index__ = pin
    __hash__ = _pinned(hash)
    __float__ = _pinned(float)
    __pow__ = _pinned(operator.pow)
    __truediv__ = _pinned(operator.truediv)
    __rtruediv__ = _pinned(operator.truediv, reflected=True)


def _source(number: object) -> str:
    return number.source if isinstance(number, Size) else repr(number)


def _value(number: object) -> Any:
    return number.value if isinstance(number, Size) else number


def _least(number: Any) -> Any:
    return number.least if isinstance(number, Size) else number


def _is_late(number: object) -> bool:
    return isinstance(number, Size) and number.late
