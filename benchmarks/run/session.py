"""One sitting of `fusedformer bench`: start or reopen a run, show its progress, keep its files."""

import datetime
import re
import shlex
import sys
from pathlib import Path

from rich.console import Console

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import environment, records, timing
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Kind, Run
from fusedformer.benchmarks.report import tables
from fusedformer.benchmarks.report.document import show
from fusedformer.benchmarks.report.progress import progress_bar
from fusedformer.benchmarks.run.runner import Limits, run_cases
from fusedformer.benchmarks.run.trial import Doing
from fusedformer.kernels.runtime.backend import architecture

_NO_GPU = "No CUDA GPU here, so the kernels run at small sizes in Triton's interpreter."
_NO_TIMING = "Timing needs a GPU: nothing was timed."


def kind_of_run(device: Device, rehearse: bool) -> Kind:
    if device.torch_device.type != "cuda":
        return "rehearsal" if rehearse else "checks"
    if rehearse:
        raise ValueError("--rehearse is for machines without a GPU. Set CUDA_VISIBLE_DEVICES=''.")
    return "measurement"


def begin(
    device: Device,
    kind: Kind,
    plan: list[Case],
    name: str,
    seed: int,
    kernels: str | None,
    *,
    brief: bool,
) -> Run:
    if not plan:
        raise ValueError("The quick suite has no case of those families. Use --suite standard.")
    if kernels == "hopper" and (kind != "measurement" or architecture(device.torch_device) != 90):
        raise ValueError(
            "--kernels hopper needs a GPU of compute capability 9.0, such as an H100; "
            "this machine has none. Leave the option out."
        )
    command = shlex.join(["fusedformer", *sys.argv[1:]])
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Run(
        kind, name, command, started, environment.describe(device), plan, seed, kernels, brief
    )


def reopen(path: Path, device: Device) -> Run:
    """The run in `path`, if it can go on here without mixing unlike figures."""
    run, here = records.load(path), environment.describe(device)
    for name in ("card", "torch", "triton", "fusedformer", "commit"):
        if run.environment.get(name) != here[name]:
            raise ValueError(
                f"{path} was started with {name} {run.environment.get(name)}, and this is "
                f"{here[name]}. Start a new run, and set the two side by side with `compare`."
            )
    for case in run.pending:
        if case.family not in FAMILIES:
            raise ValueError(f"{path} plans the unknown family {case.family!r}. Start a new run.")
    return run


def destination(run: Run, output: Path | None) -> Path | None:
    """Where a new run's results go. Checks alone are not stored."""
    if run.kind == "checks":
        if output:
            raise ValueError(
                "There are no results to write without a GPU. Leave out --output, or add "
                "--rehearse to try the reports."
            )
        return None
    path = output or Path("fusedformer-results")
    if path.suffix != ".json":
        card = run.environment["card"] if run.kind == "measurement" else "rehearsal"
        stamp = re.sub(r"[-:]", "", run.started[:19])
        path /= f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}-{stamp}.json"
    for taken in filter(Path.exists, (path.with_suffix(end) for end in (".json", ".md", ".html"))):
        raise ValueError(f"{taken} exists. Choose another --output, or go on with --resume.")
    return path


def carry_out(
    console: Console, device: Device, run: Run, limits: Limits, path: Path | None
) -> None:
    """Run what is pending, saving after each case. Ctrl-C still leaves the reports."""
    show(console, [{"checks": _NO_GPU, "rehearsal": tables.REHEARSAL}.get(run.kind) or _card(run)])
    if path:
        records.save(run, path)  # Fail now, not after the first case, if it cannot be written.
    try:
        with progress_bar(console, len(run.plan), len(run.results)) as update:
            if path and run.ceilings is None:
                update("measuring the GEMM and copy ceilings")
                effort = timing.Effort() if run.kind == "measurement" else timing.REHEARSAL
                run.ceilings = timing.measure_ceilings(device, effort)
                device.release()
                records.save(run, path)

            def report(case: Case, doing: Doing) -> None:
                update(f"{case.family}: {doing.activity} of {doing.candidate}")

            for result in run_cases(run, limits, report):
                run.results.append(result)
                update(result.case.family, len(run.results))
                if path:
                    records.save(run, path)
                    show(console, [tables.details(run, result)])
    finally:
        conclude(console, run, path)


def conclude(console: Console, run: Run, path: Path | None) -> None:
    if path is None:
        failed = sum(bool(result.problems) for result in run.results)
        tally = f"{len(run.results) - failed} of {len(run.plan)} checks passed."
        show(console, [tables.checks(run), *tables.problems(run), "", f"{tally} {_NO_TIMING}"])
        return
    from fusedformer.benchmarks.report.files import write_reports  # Imports matplotlib.

    show(console, ["", *tables.summary(run), ""])
    show(console, [f"Wrote {file}" for file in (path, *write_reports(run, path))])
    if run.pending:
        show(console, [f"To go on: fusedformer bench --resume {shlex.quote(str(path))}"])


def _card(run: Run) -> str:
    return "{card}, torch {torch}, Triton {triton}".format_map(run.environment)
