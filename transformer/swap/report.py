"""What `swap` did, and what it left."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class SwapReport:
    """The outcome of `swap`, by module name as in `named_modules()`. Printing it gives a table.

    Attributes:
        swapped: What each changed module became.
        skipped: Why each module that looked like attention, a norm, RoPE or a block was left.
    """

    swapped: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        summary = f"{len(self.swapped)} swapped, {len(self.skipped)} left alone"
        rows = [*_rows(self.swapped, "swapped"), *_rows(self.skipped, "left")]
        if not rows:
            return f"{summary}: found no attention, norm or RoPE"
        rows.insert(0, ("module", "count", "result"))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:<{width}}  {count:>5}  {result}" for name, count, result in rows]
        return "\n".join([*lines, summary])

    __repr__ = __str__


def _rows(outcomes: dict[str, str], verb: str) -> list[tuple[str, str, str]]:
    """One row for all the modules that differ only in their layer number."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, outcome in outcomes.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), outcome].append(name)
    return [
        (pattern if len(names) > 1 else names[0] or "(model)", str(len(names)), f"{verb}: {text}")
        for (pattern, text), names in groups.items()
    ]
