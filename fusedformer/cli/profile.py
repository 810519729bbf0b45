"""`fusedformer profile`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def profile(
    target: Annotated[
        str,
        typer.Argument(
            help="gpt, encoder-decoder, or package.module:factory for a function that returns "
            "your model and its inputs."
        ),
    ] = "gpt",
    output: Annotated[Path, Option(help="The folder for the traces.")] = Path(),
    rows: Annotated[int, Option(min=1, help="How many modules and kernels to list.")] = 12,
    ncu: Annotated[
        str | None, Option(metavar="KERNEL", help="Run Nsight Compute on this kernel instead.")
    ] = None,
    under_ncu: Annotated[bool, Option("--under-ncu", hidden=True)] = False,
) -> None:
    """Show where the time of one step goes, before and after `swap`."""
    from fusedformer.benchmarks.core.device import current_device
    from fusedformer.benchmarks.profile import nsight, passes, step, targets
    from fusedformer.benchmarks.report.document import show, terminal
    from fusedformer.benchmarks.report.profile import describe

    console, device = terminal(), current_device()
    if ncu is not None:
        show(console, [f"Wrote {nsight.run_ncu(target, ncu, output)}"])
        return
    model, forward = targets.load(target, device)
    run = passes.with_backward(model, forward)
    if under_ncu:
        names = nsight.step_under_ncu(model, run, device)
        show(console, [f"fusedformer's kernels in this step: {', '.join(names) or 'none'}"])
    else:
        name = re.sub(r"[^\w.-]+", "-", target)
        result = step.profile(model, run, folder=output, name=name)
        show(console, describe(result, rows))
