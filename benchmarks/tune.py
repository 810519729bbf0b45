"""Search each kernel's tile configurations on the shapes of the benchmark suite.

A candidate is first compiled on a CPU core, and dropped if it spills or does not fit. It is then
checked and timed in a child process, which a hung kernel takes down alone. The best few meet the
present tiles in an interleaved final.
"""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Device, Meta, current_device
from fusedformer.benchmarks.core.records import Case, Stage, Timing
from fusedformer.benchmarks.core.spec import Workload
from fusedformer.benchmarks.run.workers import Lost, Pool, explain
from fusedformer.kernels import tiles as tables
from fusedformer.kernels.offline.compiler import compile_for, dry_run
from fusedformer.kernels.runtime.backend import interpret
from fusedformer.kernels.tiles import Tiles

_FINALISTS = 3
_HARMLESS_SPILLS = 8
_PATIENCE_WITH_COMPILERS = 6
# An untried family whose kernel hangs or crashes will do so with any tiles, at a high price each.
_MOST_LOSSES = 2
_LEAST_GAIN = 0.02
_HEAT = timing.Effort(sample_seconds=0.002, least=3, most=3)


@dataclass(frozen=True)
class Search:
    """One variant of one kernel, and the case that stands for it."""

    kernel: str
    variant: str
    architecture: int
    case: Case
    stage: Stage
    default: Tiles
    present: Tiles
    candidates: tuple[Tiles, ...]
    """Starts with the present tiles."""
    between_families: bool
    """Whether it chooses between the portable kernels and another family."""


class Entry(NamedTuple):
    search: Search
    tiles: Tiles


class Resources(NamedTuple):
    """Summed over every kernel of a call."""

    fits: bool
    spills: int
    serialised: int = 0


@dataclass
class Finding:
    search: Search
    dropped: dict[Tiles, str] = field(default_factory=dict)
    times: dict[Tiles, Timing] = field(default_factory=dict)
    """Of the finalists."""

    @property
    def best(self) -> Tiles | None:
        """The present tiles, unless others beat them beyond the noise or they failed."""
        fastest = min(self.times, key=lambda tiles: self.times[tiles].median, default=None)
        present = self.times.get(self.search.present)
        if fastest is None or present is None:
            return fastest
        noise = max(_LEAST_GAIN, present.spread + self.times[fastest].spread)
        beaten = present.median > self.times[fastest].median * (1 + noise)
        return fastest if beaten else self.search.present

    @property
    def reasons(self) -> Counter[str]:
        return Counter(reason.partition(":")[0] for reason in self.dropped.values())


def find_searches(
    cases: Sequence[Case], architecture: int, kernel: str = "", most: int | None = None
) -> list[Search]:
    """Each variant that `cases` ask tiles for, with the first case that does.

    The choices between families come last in each case, so that they meet tuned portable kernels.
    """
    searches: dict[tuple[str, str], Search] = {}
    for case in cases:
        found = sorted(_searches_of(case, architecture), key=lambda s: s.between_families)
        for search in (search for search in found if kernel in search.kernel):
            limited = dataclasses.replace(search, candidates=search.candidates[:most])
            searches.setdefault((search.kernel, search.variant), limited)
    return list(searches.values())


def _searches_of(case: Case, architecture: int) -> Iterator[Search]:
    workload = _build(case, Meta())
    for stage in workload.work:
        # An entry for another family would keep the portable kernels from asking for their tiles.
        with (
            dry_run(architecture),
            tables.forced(family="portable"),
            tables.watch_lookups() as seen,
        ):
            workload.candidates[0].start(stage)(0)
        for tunable, _, variant in seen:
            default, present = (f(architecture, variant) for f in (tunable.default, tunable.tiles))
            candidates = tuple(
                dict.fromkeys([present, default, *tunable.candidates(architecture, variant)])
            )
            mixed = any(tiles.family != "portable" for tiles in candidates)
            yield Search(
                tunable.kernel,
                str(variant),
                architecture,
                case,
                stage,
                default,
                present,
                candidates,
                mixed,
            )


def run_searches(
    searches: Sequence[Search],
    *,
    jobs: int,
    limit: float,
    budget: float,
    report: Callable[[str], None],
) -> Iterator[Finding]:
    """A finding for each search, until `budget` seconds are spent."""
    until = time.monotonic() + budget
    losses: Counter[tuple[str, str]] = Counter()
    with (
        contextlib.closing(Pool(jobs, limit * _PATIENCE_WITH_COMPILERS)) as compilers,
        contextlib.closing(Pool(1, limit)) as runner,
        contextlib.suppress(TimeoutError),
    ):
        for case in {search.case.key: search.case for search in searches}.values():
            findings = [Finding(search) for search in searches if search.case == case]
            report(f"{case.family}: compiling")
            _screen(findings, compilers, until)
            for finding in findings:
                report(f"{case.family}: timing {finding.search.kernel}")
                _race(finding, runner, until, losses)
                yield finding


def store(finding: Finding, path: Path, tuned_on: dict[str, str]) -> bool:
    """Put the best tiles into the table at `path`, unless the default needs no entry."""
    search, best = finding.search, finding.best
    if best is None or best == search.default == search.present:
        return False
    tables.update_table(path, {search.kernel: {search.variant: best}}, tuned_on)
    return True


def _screen(findings: list[Finding], compilers: Pool, until: float) -> None:
    entries = [Entry(f.search, tiles) for f in findings for tiles in f.search.candidates]
    answers = iter(compilers.map(compile_entry, entries, until))
    for finding in findings:
        outcomes = {tiles: next(answers) for tiles in finding.search.candidates}
        # Some inputs leave no way not to spill, so the default sets the standard.
        default = outcomes.get(finding.search.default)
        standard = default if isinstance(default, Resources) else Resources(True, 0)
        for tiles, outcome in outcomes.items():
            if not isinstance(outcome, Resources):
                reason = outcome.reason if isinstance(outcome, Lost) else outcome
                finding.dropped[tiles] = f"does not compile: {reason}"
            elif not outcome.fits:
                finding.dropped[tiles] = "does not fit"
            elif tiles == finding.search.present:
                continue  # Whatever replaces these has to beat them on the card.
            elif outcome.spills > standard.spills:
                finding.dropped[tiles] = "spills"
            elif outcome.serialised > standard.serialised:
                finding.dropped[tiles] = "serialises wgmma"


def _race(finding: Finding, runner: Pool, until: float, losses: Counter[tuple[str, str]]) -> None:
    """`losses` counts the children that each kernel and family has cost so far."""
    search = finding.search
    seconds: dict[Tiles, float] = {}
    for tiles in (tiles for tiles in search.candidates if tiles not in finding.dropped):
        untried = tiles.family != "portable"
        if untried and losses[search.kernel, tiles.family] >= _MOST_LOSSES:
            finding.dropped[tiles] = "skipped: its family has hung or crashed twice"
            continue
        (outcome,) = runner.map(try_entry, [Entry(search, tiles)], until)
        if isinstance(outcome, Lost):
            losses[search.kernel, tiles.family] += 1
            finding.dropped[tiles] = outcome.reason
        elif isinstance(outcome, str):
            finding.dropped[tiles] = outcome
        else:
            seconds[tiles] = outcome
    best = sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]
    finalists = [
        Entry(search, tiles)
        for tiles in seconds
        if tiles in (*best, search.present, search.default)
    ]
    if finalists:
        (times,) = runner.map(time_entries, [finalists], until)
        if isinstance(times, Lost):
            finding.dropped |= {entry.tiles: times.reason for entry in finalists}
        else:
            finding.times = times


def compile_entry(entry: Entry) -> Resources | str:
    """Runs in a child, and needs no GPU."""
    search = entry.search
    workload = _build(search.case, Meta())
    try:
        with _using(entry), compile_for(search.architecture) as binaries:
            for stage in workload.work:
                workload.candidates[0].start(stage)(0)
    except Exception as error:
        return explain(error)
    # Good attention tiles spill a few words outside their loops, which costs nothing.
    spills = (
        max(0, b.spills_in_loops - _HARMLESS_SPILLS) if b.matrix_loops else b.spilled_bytes
        for b in binaries
    )
    return Resources(
        all(b.fits for b in binaries), sum(spills), sum(b.serialised for b in binaries)
    )


def try_entry(entry: Entry) -> float | str:
    """Runs in a child: seconds per call, or why the tiles are wrong."""
    _, workload = _on_card(entry.search)
    check = workload.candidates[0].check
    assert check is not None
    with _using(entry):
        # Kernels that synchronise by hand can go wrong on some runs only.
        for stage in list(workload.work) * (1 if entry.tiles.family == "portable" else 3):
            if (outcome := check(stage)).error > 1:
                return f"wrong: {outcome.note}"
    return time_entries([entry], _HEAT)[entry.tiles].median


def time_entries(entries: list[Entry], effort: timing.Effort | None = None) -> dict[Tiles, Timing]:
    """Runs in a child."""
    device, workload = _on_card(entries[0].search)
    effort = (effort or timing.Effort()) if device.torch_device.type == "cuda" else timing.REHEARSAL

    def timer(entry: Entry) -> timing.Timer:
        step = workload.candidates[0].start(entry.search.stage)

        def with_tiles(call: int) -> object:
            with tables.forced({entry.search.kernel: entry.tiles}):
                return step(call)

        return timing.device_timer(device, with_tiles, workload.rotation, effort)

    with _using(entries[0]):
        return timing.interleave({entry.tiles: timer(entry) for entry in entries}, effort)


@contextlib.contextmanager
def _using(entry: Entry) -> Iterator[None]:
    tables.reload_tables()  # The winners so far are part of what is being checked.
    family = None if entry.search.between_families else "portable"
    with tables.forced({entry.search.kernel: entry.tiles}, family=family), interpret():
        yield


def _build(case: Case, device: Device) -> Workload:
    torch.manual_seed(0)
    return FAMILIES[case.family].build(case, device)


_built: dict[str, Workload] = {}


def _on_card(search: Search) -> tuple[Device, Workload]:
    """The workload of `search`. Only the latest is kept."""
    if search.case.key not in _built:
        _built.clear()
        _built[search.case.key] = _build(search.case, current_device())
    return current_device(), _built[search.case.key]
