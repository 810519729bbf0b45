"""What a report says about a profile."""

from collections.abc import Callable

from fusedformer.benchmarks.profile.step import Profile, StepProfile
from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Cell, Part, Table

ON_CPU = (
    "The model is on the CPU, so this profiles the PyTorch path: no fused kernel ran, and the "
    "times say nothing about a GPU."
)


def describe(profile: Profile, rows: int = 12) -> list[Part]:
    sides = {"before": profile.before, "after": profile.after}
    facts: dict[str, Callable[[StepProfile], str]] = {
        "wall time": lambda side: units.seconds(side.seconds),
        "launches": lambda side: units.count(side.launches),
        "host syncs": lambda side: units.count(side.host_syncs),
        "GPU idle": lambda side: units.share(side.idle_share),
        "peak memory": lambda side: units.size(side.peak_bytes),
    }
    overview = Table(
        "One step, before and after swap",
        ["", ">before", ">after"],
        [[name, *map(fact, sides.values())] for name, fact in facts.items() if fact(profile.after)],
        caption=f"Modules swapped: {len(profile.swap.swapped)}. "
        f"Left alone: {len(profile.swap.skipped)}.",
    )
    noun = "kernel" if profile.on_gpu else "operator"
    return [
        *([] if profile.on_gpu else [ON_CPU]),
        overview,
        *(f"Bound {name} by {side.bound}." for name, side in sides.items()),
        _modules(profile, noun, rows),
        *(_kernels(f"Time by {noun}, {name}", side, rows) for name, side in sides.items()),
        "",
        f"Traces for ui.perfetto.dev: {profile.before.trace}, {profile.after.trace}",
    ]


def _modules(profile: Profile, noun: str, rows: int) -> Table:
    sides = profile.before.modules, profile.after.modules
    costs = {name: max(sum(side.get(name, ())) for side in sides) for name in sides[0] | sides[1]}
    names = sorted(costs, key=costs.__getitem__, reverse=True)
    table = Table(
        "Time by module",
        ["module", ">forward before", ">backward before", ">forward after", ">backward after"],
        notes=[f"Each module's own {noun}s. A fused module takes over those of its submodules."],
    )
    groups = {name: [name] for name in names[:rows]}
    if rest := names[rows:]:
        groups[f"({len(rest)} more)"] = rest
    for label, members in groups.items():
        totals = (
            sum(side[name][direction] for name in members if name in side)
            for side in sides
            for direction in (0, 1)
        )
        table.rows.append([label, *(units.seconds(total) if total else "-" for total in totals)])
    return table


def _kernels(title: str, side: StepProfile, rows: int) -> Table:
    table = Table(title, ["name", ">calls", ">time", ">share"])
    whole = sum(total.seconds for total in side.kernels.values()) or 1.0
    for name, total in list(side.kernels.items())[:rows]:
        label = Cell(name[:72], "strong" if name in side.fused_kernels else "")
        share = units.share(total.seconds / whole)
        table.rows.append([label, units.count(total.calls), units.seconds(total.seconds), share])
    return table
