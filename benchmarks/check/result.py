"""What `check` found, as data and as a report."""

from dataclasses import dataclass

from fusedformer.benchmarks.core.spec import share_used
from fusedformer.benchmarks.model.routes import ModuleRoute, reasons_tables, routes_summary
from fusedformer.benchmarks.report.document import Cell, Part, Table, plain_text
from fusedformer.kernels.accuracy import Verdict
from fusedformer.transformer.swap.api import SwapReport

_ROWS = 5


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`. Printing it gives the report of `fusedformer check`."""

    outputs: list[Verdict]
    gradients: list[Verdict]
    first_difference: str | None
    """On a mismatch, the module where it begins, by its name in `named_modules()`."""
    routes: dict[str, ModuleRoute]
    """For each swapped module."""
    missed_attention: bool
    """Attention was to be swapped, and no call of it reached a drop-in."""
    swap: SwapReport
    notes: list[str]

    @property
    def mismatches(self) -> list[Verdict]:
        return [verdict for verdict in self.outputs + self.gradients if not verdict.passed]

    @property
    def ok(self) -> bool:
        return not self.mismatches and not self.missed_attention

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return plain_text(self.parts())

    __repr__ = __str__

    def parts(self) -> list[Part]:
        tables = [self._errors(), *reasons_tables(self.routes, self.swap)]
        return [*self.notes, *tables, "", *self._conclusions()]

    def _errors(self) -> Table:
        table = Table(
            "Largest errors after swap",
            ["result", ">error", ">allowed", "verdict"],
            caption=f"Outputs compared: {len(self.outputs)}. Gradients: {len(self.gradients)}.",
        )
        for verdicts in (self.outputs, self.gradients):
            for verdict in sorted(verdicts, key=share_used, reverse=True)[:_ROWS]:
                outcome = Cell("same", "good") if verdict.passed else Cell("DIFFERS", "bad")
                numbers = f"{verdict.error:.2e}", f"{verdict.allowed:.2e}"
                table.rows.append([verdict.name, *numbers, outcome])
        return table

    def _conclusions(self) -> list[str]:
        lines = [routes_summary(self.routes)]
        if self.mismatches:
            lines.append(
                f"FAILED: {len(self.mismatches)} of {len(self.outputs + self.gradients)} results "
                f"differ. The first module that differs is {self.first_difference or 'the model'}."
            )
        if self.missed_attention:
            lines.append(
                "FAILED: no attention reached the drop-in. "
                + (
                    "The step took another path than the one that was swapped."
                    if self.swap.attention
                    else "swap found none that it could replace."
                )
            )
        if self.ok:
            compared = "outputs and gradients" if self.gradients else "outputs"
            lines.append(f"OK: the {compared} are the same after swap, up to rounding.")
        return lines
