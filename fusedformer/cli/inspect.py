"""`fusedformer inspect`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fusedformer.kernels.runtime.backend import SHARED_MEMORY


def inspect(
    arch: Annotated[int, typer.Option(help="Compute capability: 80, 86, 89, 90, 100 or 120.")] = 90,
    only: Annotated[str, typer.Option(help="Only configurations whose name has this text.")] = "",
) -> None:
    """Compile the main configurations of every kernel, and show what they use. Needs no GPU."""
    from fusedformer.benchmarks.cases.configurations import main_configurations
    from fusedformer.kernels.offline.compiler import check_architecture, compile_for

    check_architecture(arch)
    configurations = main_configurations(arch)
    chosen = [label for label in configurations if only in label]
    if not chosen:
        raise ValueError(f"no configuration has {only!r} in its name: {', '.join(configurations)}")

    limit = SHARED_MEMORY[arch] // 1024
    table = Table(title=f"Kernels for sm_{arch} ({limit} KiB of shared memory)", box=None)
    table.add_column("configuration / kernel", no_wrap=True)
    for heading in ("warps", "regs", "spill bytes", "shared KiB", "matrix", "load bits"):
        table.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    misfits = 0
    errors = Console(stderr=True)
    for label in track(chosen, "Compiling", console=errors, transient=True):
        with compile_for(arch) as binaries:
            configurations[label]()
        table.add_row(label, style="bold")
        for binary in binaries:
            misfits += not binary.fits
            table.add_row(
                f"  {binary.name}",
                str(binary.warps),
                str(binary.registers),
                str(binary.spilled_bytes),
                f"{binary.shared_memory / 1024:.0f}",
                (binary.matrix_instruction or "-") + " (serialised)" * binary.serialised,
                str(binary.widest_load),
                style=None if binary.fits else "red",
            )
    Console().print(table)
    if misfits:
        raise ValueError(f"{misfits} kernels do not fit sm_{arch}; check your tuned tile table")
