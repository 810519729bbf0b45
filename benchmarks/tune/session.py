"""One sitting of `fusedformer tune`: plan the searches, run those that are left, store winners."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core import environment
from fusedformer.benchmarks.core.device import Device, current_device
from fusedformer.benchmarks.core.records import Kind, Options
from fusedformer.benchmarks.core.spec import Family
from fusedformer.benchmarks.report.document import show
from fusedformer.benchmarks.report.progress import progress_bar
from fusedformer.benchmarks.run.runner import Limits
from fusedformer.benchmarks.run.session import UNFINISHED, kind_of_run
from fusedformer.benchmarks.tune import report
from fusedformer.benchmarks.tune.journal import Journal
from fusedformer.benchmarks.tune.race import run_searches
from fusedformer.benchmarks.tune.search import Search, find_searches, store
from fusedformer.kernels import tiles
from fusedformer.kernels.runtime import backend


@dataclass(frozen=True)
class Tuning:
    device: Device
    kind: Kind
    searches: list[Search]
    table: Path


def plan(
    families: Sequence[str],
    sizes: suite.Suite,
    changes: Options,
    *,
    kernel: str,
    most_candidates: int | None,
    shipped: bool,
    dry_run: bool,
) -> Tuning:
    if changes and not families:
        raise ValueError("Your own sizes or dtype need a family, as in `long --shape length=777`.")
    device, chosen = current_device(), _tunable(families)
    kind = kind_of_run(device, dry_run)
    if kind == "checks" or not device.computes:
        raise ValueError("Tuning needs a GPU, and there is none here. --dry-run tries the search.")
    architecture = backend.architecture(device.torch_device)
    table = (tiles.shipped_table if shipped else tiles.user_table)(architecture)
    tiles.read_table(table)  # A damaged table is refused now, not after the search.

    cases = suite.plan(chosen, sizes, tiny=kind != "measurement", changes=changes)
    cases = [case for case in cases if case.origin != "odd"]
    searches = find_searches(cases, architecture, kernel, most_candidates)
    if not device.is_gpu:  # The interpreter runs only the portable kernels.
        searches = [search for search in searches if not search.between_families]
    if not searches:
        raise ValueError(f"Those cases run no tunable kernel with {kernel!r} in its name.")
    return Tuning(device, kind, searches, table)


def carry_out(tuning: Tuning, limits: Limits, console: Console) -> int:
    """Returns the exit code. Ctrl-C still shows what was found."""
    measured, total = tuning.kind == "measurement", len(tuning.searches)
    tuned_on = environment.describe(tuning.device)
    cache = tiles.user_table(tuning.searches[0].architecture).parent
    circumstances = environment.identity(tuned_on), tuning.kind, tuning.table
    journal = Journal(cache, tuning.searches, circumstances)
    findings, stored = [], 0
    try:
        with progress_bar(console, total, total - len(journal.pending)) as update:
            for finding in run_searches(
                journal.pending, tuning.device.torch_device, limits, small=not measured, say=update
            ):
                findings.append(finding)
                stored += measured and store(finding, tuning.table, tuned_on)
                journal.add(finding)
                update(finding.search.kernel, total - len(journal.pending))
    finally:
        outcome = f"Entries written to {tuning.table}: {stored}."
        if not measured:
            outcome = f"{tuning.kind.upper()}: the times mean nothing, and no table was written."
        lines = [f"Searched {total - len(journal.pending)} of {total} variants. {outcome}"]
        lines += [f"No tiles work for {key}." for key in journal.unsolved]
        lines += ["The same command goes on from here."] * bool(journal.pending)
        show(console, [report.describe(findings), "", *lines])
    return UNFINISHED if journal.pending else int(bool(journal.unsolved))


def _tunable(words: Sequence[str]) -> list[Family]:
    chosen = suite.select(words)
    if words and (others := [family.name for family in chosen if family.metric != "device"]):
        raise ValueError(f"tune works on single ops, not on {', '.join(others)}.")
    return [family for family in chosen if family.metric == "device"]
