"""What `profile` found, as data and as a report."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fusedformer.benchmarks.core.speedup import Speedup
from fusedformer.benchmarks.model.routes import ModuleRoute, reasons_tables, routes_summary
from fusedformer.benchmarks.profile import breakdown
from fusedformer.benchmarks.profile.step import StepProfile
from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Part, Table, plain_text
from fusedformer.transformer.swap.api import SwapReport

ON_CPU = (
    "The model is on the CPU, so this profiles the PyTorch path: no fused kernel ran, and the "
    "times say nothing about a GPU."
)
SIMULATED = (
    "The GPU is simulated, so there is no verdict on speed. Launches and memory are counted."
)


@dataclass(frozen=True)
class Profile:
    """The result of `profile`. Printing it gives the report of `fusedformer profile`."""

    before: StepProfile
    after: StepProfile
    compiled: tuple[StepProfile, StepProfile] | None
    """Before and after under `torch.compile`, if that was asked for."""
    swap: SwapReport
    routes: dict[str, ModuleRoute]
    """For each swapped module; empty on the CPU."""
    on_gpu: bool
    simulated: bool
    backward: bool
    """Whether a step included the backward pass."""
    page: Path

    @property
    def speedup(self) -> Speedup | None:
        """Of after over before; `None` on a simulated GPU."""
        return None if self.simulated else Speedup.between(self.before.wall, self.after.wall)

    @property
    def verdict(self) -> list[str]:
        """Speed, what ran, and memory, in words."""
        lines = [SIMULATED]
        if not self.simulated:
            lines = [f"After swap{'' if self.on_gpu else ', on the CPU'}: {self.speedup}."]
            if self.compiled:
                alone, both = (step.wall for step in self.compiled)
                lines += [
                    f"swap in place of torch.compile: {Speedup.between(alone, self.after.wall)}.",
                    f"swap added to torch.compile: {Speedup.between(alone, both)}.",
                ]
        if self.routes:
            lines.append(routes_summary(self.routes))
        before, after = self.before.peak_bytes, self.after.peak_bytes
        if before and after:
            lines.append(
                f"Peak memory: {units.size(before)} before, {units.size(after)} after "
                f"({after / before - 1:+z.0%})."
            )
        return lines

    def __str__(self) -> str:
        return plain_text(self.parts())

    __repr__ = __str__

    def parts(self, rows: int = 12) -> list[Part]:
        """For a terminal, where the verdict comes last so that it stays in sight."""
        files = f"Page: {self.page}. Traces for ui.perfetto.dev: "
        files += ", ".join(str(step.trace) for step in self._columns().values())
        details = [
            *self._overview(),
            *reasons_tables(self.routes, self.swap),
            *self._breakdown(rows),
        ]
        return [*details, "", files, *self.verdict]

    def page_parts(self) -> list[Part]:
        bars = breakdown.pictures(self.before, self.after, self._noun) if self.after.kernels else []
        return [
            *self.verdict,
            *self._overview(),
            *bars,
            *reasons_tables(self.routes, self.swap),
            *self._breakdown(40),
        ]

    @property
    def _noun(self) -> str:
        return "kernel" if self.on_gpu else "operator"

    def _columns(self) -> dict[str, StepProfile]:
        columns = {"before": self.before, "after": self.after}
        if self.compiled:
            columns["torch.compile"], columns["swap + torch.compile"] = self.compiled
        return columns

    def _overview(self) -> list[Part]:
        time = "simulated wall time" if self.simulated else "wall time"
        facts: dict[str, Callable[[StepProfile], str]] = {
            time: lambda step: units.seconds(step.seconds),
            "spread": lambda step: "" if self.simulated else units.share(step.wall.spread),
            "launches": lambda step: units.count(step.launches),
            "host syncs": lambda step: units.count(step.host_syncs),
            "GPU idle": lambda step: units.share(step.idle_share),
            "peak memory": lambda step: units.size(step.peak_bytes),
        }
        columns = self._columns()
        table = Table(
            f"One step, {'forward and backward' if self.backward else 'forward only'}",
            ["", *(f">{title}" for title in columns)],
            [
                [name, *map(fact, columns.values())]
                for name, fact in facts.items()
                if fact(self.after)
            ],
            caption=f"Modules swapped: {len(self.swap.swapped)}. "
            f"Left alone: {len(self.swap.skipped)}.",
            notes=[] if self.on_gpu else [ON_CPU],
        )
        sides = {"Before": self.before, "After": self.after}
        return [
            table,
            *(
                f"{name} swap, it is bound by {it.bound}."
                for name, it in sides.items()
                if it.kernels
            ),
        ]

    def _breakdown(self, rows: int) -> list[Table]:
        tables = breakdown.tables(self.before, self.after, self._noun, rows)
        return [table for table in tables if table.rows]
