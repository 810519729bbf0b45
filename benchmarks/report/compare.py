"""What changed between two runs, beyond their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusedformer.benchmarks.core.records import BenchRun, CaseResult, Measurement
from fusedformer.benchmarks.core.standings import STAGE_NAMES
from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Cell, Part, Table, Tone

# The spread within a run understates the spread between runs, and most of all for host time.
_WALL_FACTOR = 3
_ALLOCATOR_SLACK = 2 * 2**20


@dataclass(frozen=True)
class Change:
    case: str
    candidate: str
    what: str
    before: str
    after: str
    factor: float
    """After over before, so above 1 is worse. Infinite if it broke, and 0 if it was mended."""
    ours: bool

    @property
    def regression(self) -> bool:
        return self.ours and self.factor > 1


def changes(before: BenchRun, after: BenchRun, threshold: float) -> list[Change]:
    """Ours first, the worst first. A change must exceed `threshold` and both spreads together."""
    for order, run in (("first", before), ("second", after)):
        if run.kind != "measurement":
            raise ValueError(
                f"The {order} run is a {run.kind}, whose times say nothing about the kernels. "
                "Give two runs that were measured on a GPU."
            )
    old = {result.case.key: result for result in before.results}
    pairs = [(old[new.case.key], new) for new in after.results if new.case.key in old]
    if not pairs:
        raise ValueError(
            "The two runs have no case in common. BenchRun the same families with the same --seed."
        )
    found = [change for pair in pairs for change in _case_changes(*pair, threshold)]
    return sorted(found, key=lambda change: (not change.ours, -change.factor))


def describe(before: BenchRun, after: BenchRun, found: list[Change]) -> list[Part]:
    parts: list[Part] = [
        f"{name}: {before.environment.get(name, 'unknown')}, then {value}"
        for name, value in after.environment.items()
        if before.environment.get(name) != value
    ]
    old, new = ({result.case.key for result in run.results} for run in (before, after))
    table = Table(
        f"Changes from {before.name or before.started} to {after.name or after.started}",
        ["case", "candidate", "what", ">before", ">after", ">change", "result"],
        notes=[f"Only in the first run: {key}" for key in sorted(old - new)]
        + [f"Only in the second run: {key}" for key in sorted(new - old)],
    )
    for change in found:
        tone: Tone = "bad" if change.regression else "good" if change.ours else "faint"
        word = "REGRESSION" if change.regression else "better" if change.ours else "not ours"
        amount = f"{change.factor - 1:+.0%}" if 0 < change.factor < math.inf else ""
        cells = [change.case, change.candidate, change.what, change.before, change.after]
        table.rows.append([*cells, Cell(amount, tone), Cell(word, tone)])
    regressions = sum(change.regression for change in found)
    closing = (
        f"Cases compared: {len(old & new)}. Changes beyond the noise: {len(found)}. "
        f"Regressions: {regressions}."
    )
    return [*parts, table, closing]


def _case_changes(old: CaseResult, new: CaseResult, threshold: float) -> Iterator[Change]:
    key = new.case.key
    if bool(old.failure) != bool(new.failure):
        factor = math.inf if new.failure else 0.0
        yield Change(key, "all", "status", old.failure or "ok", new.failure or "ok", factor, True)
    rows = {(row.candidate, row.stage): row for row in old.measurements}
    for row in new.measurements:
        if earlier := rows.get((row.candidate, row.stage)):
            for what, was, now, factor in _row_changes(earlier, row, threshold):
                what = f"{STAGE_NAMES[row.stage]} {what}"
                yield Change(key, row.candidate, what, was, now, factor, row.role == "ours")


def _row_changes(
    old: Measurement, new: Measurement, threshold: float
) -> Iterator[tuple[str, str, str, float]]:
    if (old.status == "ok") != (new.status == "ok"):
        yield "status", old.status, new.status, 0.0 if new.status == "ok" else math.inf
        return
    # A whole model has no device time, and its wall time is long enough to be steady.
    wall_threshold = threshold * _WALL_FACTOR if new.device else threshold
    for what, was, now, least in (
        ("device time", old.device, new.device, threshold),
        ("wall time", old.wall, new.wall, wall_threshold),
        ("host time", old.host, new.host, threshold * _WALL_FACTOR),
    ):
        if was and now and _beyond(now.median / was.median, max(least, was.spread + now.spread)):
            yield (
                what,
                units.seconds(was.median),
                units.seconds(now.median),
                now.median / was.median,
            )
    if (
        old.peak_bytes
        and new.peak_bytes
        and abs(new.peak_bytes - old.peak_bytes) > _ALLOCATOR_SLACK
    ):
        factor = new.peak_bytes / old.peak_bytes
        if _beyond(factor, threshold):
            yield "peak memory", units.size(old.peak_bytes), units.size(new.peak_bytes), factor


def _beyond(factor: float, noise: float) -> bool:
    return max(factor, 1 / factor) > 1 + noise
