"""A run of `bench` as the terminal shows it."""

import shlex
from pathlib import Path

from rich.console import Console

from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import BenchRun
from fusedformer.benchmarks.report import tables
from fusedformer.benchmarks.report.document import show
from fusedformer.benchmarks.report.progress import progress_bar
from fusedformer.benchmarks.run import session
from fusedformer.benchmarks.run.runner import Limits


def follow(
    console: Console, run: BenchRun, device: Device, limits: Limits, path: Path | None
) -> int:
    """Carry out what is pending, and return the exit code. Ctrl-C still leaves the reports."""
    peers = {peer: peer for peer in run.peers}
    session.start(run, peers, path)
    show(console, [tables.opening(run)])
    try:
        with progress_bar(console, len(run.plan), len(run.results)) as update:
            for result in session.carry_out(run, device, limits, peers, path, update):
                update(result.case.family, len(run.results))
                if path:
                    show(console, [tables.details(run, result)])
    finally:
        conclude(console, run, path)
    return session.UNFINISHED if run.pending else int(run.has_problems)


def conclude(console: Console, run: BenchRun, path: Path | None) -> None:
    if path is None:
        show(console, tables.summary(run))
        return
    from fusedformer.benchmarks.report.files import write_reports  # Imports matplotlib.

    reports = write_reports(run, path)  # First, in case the terminal is gone.
    show(console, ["", *tables.summary(run), "", *(f"Wrote {file}" for file in (path, *reports))])
    if run.pending:
        show(console, [f"To go on: fusedformer bench --resume {shlex.quote(str(path))}"])
