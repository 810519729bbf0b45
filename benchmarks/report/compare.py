"""What changed between two runs, beyond their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusedformer.benchmarks.core.records import BenchRun, CaseResult, Measurement
from fusedformer.benchmarks.core.speedup import Speedup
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
    """Ours first, the worst first. A change must exceed `threshold` and both spreads together.

    Unless both runs are measurements, only what broke or was mended is a change.
    """
    least = threshold if _measured(before, after) else math.inf
    old = {result.case.key: result for result in before.results}
    pairs = [(old[new.case.key], new) for new in after.results if new.case.key in old]
    if not pairs:
        raise ValueError(
            f"The two runs, a {before.kind} and a {after.kind}, have no case in common. "
            "Run the same families with the same --seed."
        )
    found = [change for pair in pairs for change in _case_changes(*pair, least)]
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
    if not _measured(before, after):
        parts.append(
            "Times and memory are judged only between two measurements on a GPU, and these are not "
            f"({before.kind}, {after.kind}), so only the checks were compared."
        )
    return [*parts, *[table] * bool(table.rows or table.notes), closing]


def _measured(*runs: BenchRun) -> bool:
    return all(run.kind == "measurement" for run in runs)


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
        if was and now and (slowdown := Speedup.between(now, was, least)).significant:
            yield what, units.seconds(was.median), units.seconds(now.median), slowdown.ratio
    held, holds = old.peak_bytes, new.peak_bytes
    if held and holds and abs(holds - held) > max(_ALLOCATOR_SLACK, threshold * min(held, holds)):
        yield "peak memory", units.size(held), units.size(holds), holds / held
