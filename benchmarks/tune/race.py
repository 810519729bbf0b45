"""Running the searches.

A candidate is first compiled on a CPU core, and dropped if it spills or does not fit. It is then
checked and timed in a child process, which a hung kernel takes down alone. The best few are checked
again on ragged lengths, and meet the present tiles in an interleaved final.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusedformer.benchmarks.run.runner import PATIENCE_WITH_COMPILERS, Limits
from fusedformer.benchmarks.run.workers import Lost, Pool
from fusedformer.benchmarks.tune import entries
from fusedformer.benchmarks.tune.entries import Entry, Resources
from fusedformer.benchmarks.tune.search import Finding, Search
from fusedformer.kernels.tiles import Tiles

_FINALISTS = 3
# A Hopper kernel that hangs or crashes will do so with any tiles, at a high price each.
_MOST_LOSSES = 2


def run_searches(
    searches: Sequence[Search],
    device: torch.device,
    limits: Limits,
    *,
    small: bool,
    say: Callable[[str], None],
) -> Iterator[Finding]:
    """A finding for each search, until the budget is spent."""
    with (
        contextlib.closing(_Race(device, limits, small)) as race,
        contextlib.suppress(TimeoutError),
    ):
        for case in {search.case.key: search.case for search in searches}.values():
            findings = [Finding(search) for search in searches if search.case == case]
            say(f"{case.family}: compiling")
            race.screen([f for f in findings if not f.search.against_pytorch])
            for finding in findings:
                say(f"{case.family}: timing {finding.search.kernel}")
                race.final(finding, race.heats(finding))
                yield finding


class _Race:
    """Each method raises `TimeoutError` once the budget is spent."""

    def __init__(self, device: torch.device, limits: Limits, small: bool) -> None:
        self._device, self._small = device, small
        self._until = time.monotonic() + limits.budget
        self._compilers = Pool(limits.jobs, limits.silence * PATIENCE_WITH_COMPILERS)
        self._runner = Pool(1, limits.silence)
        self._losses: Counter[tuple[str, str]] = Counter()  # By kernel and family.

    def close(self) -> None:
        self._compilers.close()
        self._runner.close()

    def screen(self, findings: list[Finding]) -> None:
        tasks = [Entry(f.search, tiles) for f in findings for tiles in f.search.candidates]
        answers = iter(self._compilers.map(entries.compile_entry, tasks, self._until))
        for finding in findings:
            outcomes = {tiles: next(answers) for tiles in finding.search.candidates}
            # Some inputs leave no way not to spill, so the default sets the standard.
            default = outcomes.get(finding.search.default)
            standard = default if isinstance(default, Resources) else Resources(True, 0)
            for tiles, outcome in outcomes.items():
                if reason := _objection(outcome, standard, tiles == finding.search.present):
                    finding.dropped[tiles] = reason

    def heats(self, finding: Finding) -> list[Tiles]:
        """The tiles that are right on the search's own case, the fastest first."""
        search, seconds = finding.search, {}
        for tiles in (tiles for tiles in search.candidates if tiles not in finding.dropped):
            if tiles.family == "hopper" and self._losses[search.kernel, "hopper"] >= _MOST_LOSSES:
                finding.dropped[tiles] = "skipped: its family has hung or crashed twice"
            elif (outcome := self._try(entries.try_entry, finding, tiles)) is not None:
                seconds[tiles] = outcome
        return sorted(seconds, key=seconds.__getitem__)

    def final(self, finding: Finding, ranked: list[Tiles]) -> None:
        search = finding.search
        finalists: list[Entry] = []
        for tiles in ranked:
            if len(finalists) < _FINALISTS or tiles in (search.present, search.default):
                self._try(entries.try_ragged, finding, tiles)
                if tiles not in finding.dropped:
                    finalists.append(Entry(search, tiles, self._device, self._small))
        if finalists:
            (times,) = self._runner.map(entries.time_entries, [finalists], self._until)
            if isinstance(times, Lost):
                finding.dropped |= {entry.tiles: times.reason for entry in finalists}
            else:
                finding.times = times

    def _try(self, test: Callable[[Entry], Any], finding: Finding, tiles: Tiles) -> Any:
        """What `test` returns in the child. A text, or the child's loss, drops the tiles."""
        entry = Entry(finding.search, tiles, self._device, self._small)
        (outcome,) = self._runner.map(test, [entry], self._until)
        if isinstance(outcome, Lost):
            self._losses[finding.search.kernel, tiles.family] += 1
            outcome = outcome.reason
        if isinstance(outcome, str):
            finding.dropped[tiles] = outcome
            return None
        return outcome


def _objection(outcome: Resources | Lost | str, standard: Resources, is_present: bool) -> str:
    if not isinstance(outcome, Resources):
        return f"does not compile: {outcome.reason if isinstance(outcome, Lost) else outcome}"
    if not outcome.fits:
        return "does not fit"
    if is_present:
        return ""  # Whatever replaces these has to beat them on the GPU.
    if outcome.spills > standard.spills:
        return "spills"
    return "serialises wgmma" if outcome.serialised > standard.serialised else ""
