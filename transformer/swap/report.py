"""What `swap` did, and what it left."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


class LeftAlone(Exception):  # noqa: N818 - an outcome, not an error
    """The reason for leaving a module as it is, worded for the report."""


@dataclass(frozen=True)
class SwapReport:
    """The outcome of `swap`, by module name as in `named_modules()`. Printing it gives a table.

    Attributes:
        swapped: What each changed module became.
        skipped: Why each module that looked like attention, a norm, RoPE or a block was left.
        attention: Those of `swapped` whose attention was swapped.
        notes: What holds for the model as a whole, such as the routing of attention.
    """

    swapped: dict[str, str]
    skipped: dict[str, str]
    attention: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        summary = f"{len(self.swapped)} swapped, {len(self.skipped)} left alone"
        rows = [*_rows(self.swapped, "swapped"), *_rows(self.skipped, "left")]
        if not rows:
            return f"{summary}: found no attention, norm or RoPE"
        rows.insert(0, ("module", "count", "result"))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:<{width}}  {count:>5}  {result}" for name, count, result in rows]
        return "\n".join([*lines, *self.notes, summary])

    __repr__ = __str__


def name_pattern(name: str) -> str:
    """A module's name with `*` for its layer numbers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def grouped(outcomes: Mapping[str, T]) -> list[tuple[str, int, T]]:
    """One `(label, count, outcome)` for all the modules that differ only in their layer number."""
    groups: dict[tuple[str, T], list[str]] = defaultdict(list)
    for name, outcome in outcomes.items():
        groups[name_pattern(name), outcome].append(name)
    return [
        (pattern if len(names) > 1 else names[0] or "(model)", len(names), outcome)
        for (pattern, outcome), names in groups.items()
    ]


def _rows(outcomes: dict[str, str], verb: str) -> list[tuple[str, str, str]]:
    return [(label, str(count), f"{verb}: {text}") for label, count, text in grouped(outcomes)]
