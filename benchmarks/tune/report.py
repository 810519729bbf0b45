"""What a report says about a search for tiles."""

from collections.abc import Sequence

from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Cell, Table
from fusedformer.benchmarks.tune.search import Finding, Search
from fusedformer.kernels.attention.hopper.selection import PORTABLE
from fusedformer.kernels.tiles import Tiles

_ROUTINE = ("spills", "does not fit", "serialises wgmma")


def describe(findings: Sequence[Finding]) -> Table:
    table = Table(
        "Tiles: rows x columns / warps / stages",
        ["case", "kernel", "variant", ">tried", "dropped", "present", "best", ">time", ">gain"],
    )
    for finding in findings:
        search, best = finding.search, finding.best
        present, winner = finding.times.get(search.present), best and finding.times[best]
        gain = present.median / winner.median if present and winner else None
        table.rows.append(
            [
                search.case.family,
                search.kernel,
                search.variant,
                str(len(search.candidates)),
                ", ".join(f"{count} {reason}" for reason, count in finding.reasons.items()),
                Cell(_name(search, search.present), "" if present else "bad"),
                Cell(_name(search, best), "good" if best != search.present else "")
                if best
                else Cell("none works", "bad"),
                units.seconds(winner.median if winner else None),
                units.ratio(gain),
            ]
        )
        table.notes += [
            f"{search.case.family} {search.kernel} {_name(search, tiles)}: {reason}"
            for tiles, reason in finding.dropped.items()
            if reason not in _ROUTINE
        ]
    return table


def _name(search: Search, tiles: Tiles) -> str:
    if tiles.family == "pytorch":
        return "PyTorch"
    if tiles == PORTABLE:
        return "our kernels" if search.against_pytorch else "portable kernels"
    family = "" if tiles.family == "portable" else f" {tiles.family}"
    return f"{tiles.rows}x{tiles.columns}/{tiles.warps}/{tiles.stages}{family}"
