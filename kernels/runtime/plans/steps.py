"""The steps of a plan, and their order.

A guard on a tensor that a step made stands among the steps. If it fails, the call starts again and
does the work before it twice. So each moves up as far as it can.
"""

import enum
import re
from typing import NamedTuple

_VARIABLE = re.compile(r"\b_[tn]\d+\b")


class Effect(enum.Enum):
    GUARD = enum.auto()
    NONE = enum.auto()  # A view, or a question about a layout.
    ALLOCATION = enum.auto()
    RELEASE = enum.auto()
    WORK = enum.auto()
    # A second run would draw other numbers, or save tensors for the backward pass again.
    UNREPEATABLE = enum.auto()


WORKING = (Effect.WORK, Effect.UNREPEATABLE)


class Step(NamedTuple):
    line: str
    effect: Effect


def with_early_guards(steps: list[Step]) -> list[Step]:
    """`steps`, with each guard and whatever it looks at just after the last work that they need."""
    makers: dict[str, int] = {}
    needs: list[set[int]] = []
    earliest: list[int] = []  # The step that each must follow.
    last_release = -1
    for index, (line, effect) in enumerate(steps):
        targets, _, expression = line.rpartition(" = ")
        needs.append({makers[name] for name in _VARIABLE.findall(expression) if name in makers})
        makers |= dict.fromkeys(_VARIABLE.findall(targets), index)
        after = max((earliest[needed] for needed in needs[index]), default=-1)
        if effect is Effect.ALLOCATION:  # Ahead of a release, it would raise the peak of memory.
            after = max(after, last_release)
        elif effect is Effect.RELEASE:
            after = last_release = index
        elif effect in WORKING:
            after = index
        earliest.append(after)

    moved = {index for index, step in enumerate(steps) if step.effect is Effect.GUARD}
    for index in reversed(range(len(steps))):
        if index in moved:
            moved |= needs[index]
    order = sorted(
        range(len(steps)), key=lambda index: earliest[index] if index in moved else index
    )
    return [steps[index] for index in order]
