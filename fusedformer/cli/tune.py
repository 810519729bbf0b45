"""`fusedformer tune`."""

import math
from typing import Annotated, Literal

import typer
from typer import Option

_TUNED_FAMILIES = ["A", "N", "R"]


def tune(
    families: Annotated[
        list[str] | None,
        typer.Argument(
            help="Tune on these families' shapes. See `bench --list`.", show_default=False
        ),
    ] = None,
    suite: Annotated[
        Literal["standard", "full"], Option(help="Which of their shapes.")
    ] = "standard",
    shape: Annotated[str, Option(help="Your own sizes, as in length=777,head_dim=96.")] = "",
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, Option(help="Your own dtype.")] = None,
    kernel: Annotated[str, Option(help="Only kernels with this in their name.")] = "",
    candidates: Annotated[
        int | None, Option(min=1, help="Try at most this many configurations per kernel.")
    ] = None,
    budget: Annotated[
        float | None, Option(min=0, help="Stop after this many seconds, keeping what was found.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Compiler processes; by default one per core.")
    ] = None,
    timeout: Annotated[
        float, Option(min=1, help="Seconds after which one candidate counts as hung.")
    ] = 30,
    shipped: Annotated[
        bool, Option("--shipped", help="Write the package's own table, not the one in your cache.")
    ] = False,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Without a GPU: search at tiny sizes, and write nothing.")
    ] = False,
) -> None:
    """Find the fastest tile sizes for this GPU, and store them where the kernels look."""
    from fusedformer.benchmarks import tune
    from fusedformer.benchmarks.cases import suite as cases
    from fusedformer.benchmarks.core import environment
    from fusedformer.benchmarks.core.device import current_device
    from fusedformer.benchmarks.report import tuning
    from fusedformer.benchmarks.report.document import show, terminal
    from fusedformer.benchmarks.report.progress import progress_bar
    from fusedformer.benchmarks.run import session, workers
    from fusedformer.kernels import tiles
    from fusedformer.kernels.runtime import backend

    device, console = current_device(), terminal()
    chosen, tunable = cases.select(families or _TUNED_FAMILIES), cases.select(_TUNED_FAMILIES)
    if others := [family.id for family in chosen if family not in tunable]:
        raise ValueError(f"tune works on single ops (A, N and R), not on {', '.join(others)}.")
    changes = cases.changes_from(shape, dtype, families)
    if session.kind_of_run(device, rehearse) == "checks":
        raise ValueError("Tuning needs a GPU, and there is none here. --rehearse tries the search.")
    architecture = backend.architecture(device.torch_device)
    path = (tiles.shipped_table if shipped else tiles.user_table)(architecture)
    tiles.read_table(path)  # A damaged table is refused now, not after the search.

    plan = cases.plan(chosen, suite, tiny=rehearse, changes=changes)
    plan = [case for case in plan if case.origin != "odd"]
    searches = tune.find_searches(plan, architecture, kernel, candidates)
    if rehearse:  # The interpreter runs only the portable kernels.
        searches = [search for search in searches if not search.between_families]
    if not searches:
        raise ValueError(f"Those cases run no tunable kernel with {kernel!r} in its name.")
    findings, stored, tuned_on = [], 0, environment.describe(device)
    try:
        with progress_bar(console, len(searches)) as update:
            for finding in tune.run_searches(
                searches,
                jobs=jobs or workers.cores(),
                limit=timeout,
                budget=math.inf if budget is None else budget,
                report=update,
            ):
                findings.append(finding)
                stored += not rehearse and tune.store(finding, path, tuned_on)
                update(finding.search.kernel, len(findings))
    finally:
        outcome = f"Entries written to {path}: {stored}."
        if rehearse:
            outcome = "REHEARSAL ON A CPU: the times mean nothing, and no table was written."
        progress = f"Searched {len(findings)} of {len(searches)} variants."
        show(console, [tuning.describe(findings), "", f"{progress} {outcome}"])
    if any(finding.best is None for finding in findings):
        raise typer.Exit(1)
