"""`fusedformer bench`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from fusedformer.cli.model_options import swap_options

_CASES, _RUNNING, _FILES = "Cases", "Running", "Files"


def bench(
    families: Annotated[
        list[str] | None,
        typer.Argument(
            help="Names (norm), ids (A1) or letters (M). See --list.", show_default=False
        ),
    ] = None,
    list_families: Annotated[
        bool, Option("--list", help="List the families and their targets.", rich_help_panel=_CASES)
    ] = False,
    suite: Annotated[
        Literal["quick", "standard", "full"] | None,
        Option(
            help="quick, the default, skips torch.compile. standard, the default when families are "
            "named, has every peer. full sweeps the sizes.",
            rich_help_panel=_CASES,
        ),
    ] = None,
    shape: Annotated[
        str, Option(help="Your own sizes, as in length=777,head_dim=96.", rich_help_panel=_CASES)
    ] = "",
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        Option(help="Your own dtype.", rich_help_panel=_CASES),
    ] = None,
    peer: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:FUNCTION",
            help="Your own function, checked and timed with the rest. May be repeated.",
            rich_help_panel=_CASES,
        ),
    ] = None,
    from_model: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Take the cases from this model's calls. It is named as for `check`.",
            rich_help_panel=_CASES,
        ),
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, help="Sequences in the batch.", rich_help_panel=_CASES)
    ] = None,
    length: Annotated[
        int | None, Option(min=1, help="Tokens in a sequence.", rich_help_panel=_CASES)
    ] = None,
    loss: Annotated[
        bool, Option("--loss", help="Swap that model with loss=True.", rich_help_panel=_CASES)
    ] = False,
    seed: Annotated[
        int,
        Option(min=0, max=2**32, help="Draws the data and the odd sizes.", rich_help_panel=_CASES),
    ] = 0,
    kernels: Annotated[
        Literal["portable", "hopper"] | None,
        Option(help="Force one family of attention kernels.", rich_help_panel=_CASES),
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            min=0, help="Stop after this many seconds; --resume goes on.", rich_help_panel=_RUNNING
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        Option(
            min=0,
            help="Cases that compile at once; by default one per core. 0 runs all in this process.",
            rich_help_panel=_RUNNING,
        ),
    ] = None,
    timeout: Annotated[
        float,
        Option(
            min=1,
            help="Seconds until a step counts as hung; torch.compile gets 5 times that.",
            rich_help_panel=_RUNNING,
        ),
    ] = 120,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            "--rehearse",
            help="Go through peers, timing and reports at tiny sizes; needs no GPU.",
            rich_help_panel=_RUNNING,
        ),
    ] = False,
    name: Annotated[str, Option(help="A title for the run.", rich_help_panel=_FILES)] = "",
    output: Annotated[
        Path | None,
        Option(
            help="A new .json file, or a folder; by default fusedformer-results/.",
            rich_help_panel=_FILES,
        ),
    ] = None,
    resume: Annotated[
        Path | None, Option(help="Finish the run in this file.", rich_help_panel=_FILES)
    ] = None,
    report: Annotated[
        Path | None,
        Option(help="Run nothing; write this file's reports again.", rich_help_panel=_FILES),
    ] = None,
) -> None:
    """Check the kernels and the swapped models, and on a GPU time them beside their peers."""
    from fusedformer.benchmarks.cases import suite as catalogue
    from fusedformer.benchmarks.core import storage
    from fusedformer.benchmarks.core.device import current_device
    from fusedformer.benchmarks.report import tables
    from fusedformer.benchmarks.report.document import show, terminal
    from fusedformer.benchmarks.run import console, runner, session

    screen, chosen = terminal(), catalogue.select(families or [])
    changes = catalogue.changes_from(shape, batch=batch, length=length, dtype=dtype)
    if loss and not from_model:
        raise ValueError("--loss says how to swap a model, so it needs --from-model.")
    if list_families:
        show(screen, [tables.families(chosen)])
        return
    of_a_new_run = [families, suite, changes, peer, from_model, seed, kernels, name, output]
    if (resume or report) and any(of_a_new_run):
        raise ValueError(
            "--resume and --report take the cases and the name from their file. Leave out the "
            "options that choose cases, and --name and --output."
        )
    if report:
        console.conclude(screen, storage.load(report), report)
        return

    device = current_device()
    path: Path | None
    if resume:
        run, path = session.reopen(resume, device), resume
    else:
        suite = suite or ("standard" if families or from_model else "quick")
        if suite != "quick" and not from_model:
            show(screen, catalogue.runnable(chosen)[1])
        run = session.begin(
            device,
            families or [],
            suite,
            changes,
            from_model=from_model,
            swap_options=swap_options(loss=loss),
            dry_run=dry_run,
            name=name,
            seed=seed,
            kernels=kernels,
            peers=list(dict.fromkeys(peer or [])),
        )
        path = session.destination(run, output)
    jobs = runner.default_jobs(device) if jobs is None else jobs
    limits = runner.Limits(jobs, math.inf if budget is None else budget, timeout)
    raise typer.Exit(console.follow(screen, run, device, limits, path))
