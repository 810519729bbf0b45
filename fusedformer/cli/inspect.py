"""`fusedformer inspect`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fusedformer.kernels.runtime.backend import SHARED_MEMORY

if TYPE_CHECKING:
    from fusedformer.kernels.offline.binary import Binary

_HEADINGS = (
    "warps",
    "regs",
    "spill\nbytes",
    "shared\nKiB",
    "programs\nper SM",
    "matrix",
    "load\nbits",
    "instructions\nper score",
)
_WIDTH = 110  # A narrower table would cut figures off.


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
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    faults = []
    errors = Console(stderr=True)
    for label in track(chosen, "Compiling", console=errors, transient=True):
        with compile_for(arch) as binaries:
            configurations[label]()
        table.add_row(label, style="bold")
        for binary in binaries:
            fault = _fault(binary)
            if fault:
                faults.append(f"{binary.name} in '{label}' {fault}")
            table.add_row(*_row(binary), style="red" if fault else None)
    Console(width=max(Console().width, _WIDTH)).print(table)
    if faults:
        raise ValueError("; ".join(faults))


def _row(binary: "Binary") -> list[str]:
    counts = [loop.instructions_per_score for loop in binary.matrix_loops]
    return [
        f"  {binary.name}",
        str(binary.warps),
        str(binary.registers),
        str(binary.spilled_bytes),
        f"{binary.shared_memory / 1024:.0f}",
        str(binary.programs_per_sm),
        (binary.matrix_instruction or "-") + " (serialised)" * binary.serialised,
        str(binary.widest_load),
        " ".join(f"{count:.1f}" for count in counts if count) or "-",
    ]


def _fault(binary: "Binary") -> str | None:
    from fusedformer.kernels.offline.hazards import find_hazards

    if not binary.fits:
        return f"does not fit sm_{binary.architecture}: check your tuned tile table"
    hazards = find_hazards(binary.sass, binary.warps)
    return f"is miscompiled: {hazards[0]}" if hazards else None
