"""`fusedformer tune`."""

import math
from typing import Annotated, Literal

import typer
from typer import Option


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
        int | None, Option(min=1, help="Try at most this many tile sizes per kernel.")
    ] = None,
    budget: Annotated[
        float | None, Option(min=0, help="Stop after this many seconds; the same command goes on.")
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
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run", "--rehearse", help="Search at tiny sizes and write no table; needs no GPU."
        ),
    ] = False,
) -> None:
    """Find the fastest tile sizes for this GPU, and store them where the kernels look."""
    from fusedformer.benchmarks.cases import suite as catalogue
    from fusedformer.benchmarks.report.document import terminal
    from fusedformer.benchmarks.run import runner, workers
    from fusedformer.benchmarks.tune import session

    tuning = session.plan(
        families or [],
        suite,
        catalogue.changes_from(shape, dtype=dtype),
        kernel=kernel,
        most_candidates=candidates,
        shipped=shipped,
        dry_run=dry_run,
    )
    limits = runner.Limits(jobs or workers.cores(), math.inf if budget is None else budget, timeout)
    raise typer.Exit(session.carry_out(tuning, limits, terminal()))
