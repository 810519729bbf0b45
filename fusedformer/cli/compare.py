"""`fusedformer compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    before: Annotated[Path, typer.Argument(help="The earlier results file, from `bench`.")],
    after: Annotated[Path, typer.Argument(help="The later one.")],
    threshold: Annotated[
        float, typer.Option(min=0, help="The least change that counts, in percent.")
    ] = 3.0,
) -> None:
    """Show what changed between two benchmark runs. Exits with 1 if fusedformer got worse."""
    from fusedformer.benchmarks.core import storage
    from fusedformer.benchmarks.report import compare
    from fusedformer.benchmarks.report.document import show, terminal

    runs = storage.load(before), storage.load(after)
    found = compare.changes(*runs, threshold / 100)
    show(terminal(), compare.describe(*runs, found))
    if any(change.regression for change in found):
        raise typer.Exit(1)
