"""A step's time by module and by kernel, before and after, as tables and as bars."""

from collections import defaultdict
from collections.abc import Mapping

from matplotlib.figure import Figure

from fusedformer.benchmarks.profile.step import StepProfile
from fusedformer.benchmarks.profile.trace import ROOT
from fusedformer.benchmarks.report import figures, units
from fusedformer.benchmarks.report.document import Cell, Picture, Table, printable

_BARS = 16
_LONGEST_NAME = 72

Seconds = Mapping[str, float]


def tables(before: StepProfile, after: StepProfile, noun: str, rows: int) -> list[Table]:
    return [
        _modules_table(before, after, noun, rows),
        _kernels_table(f"Time by {noun}, before", before, rows),
        _kernels_table(f"Time by {noun}, after", after, rows),
    ]


def pictures(before: StepProfile, after: StepProfile, noun: str) -> list[Picture]:
    with figures.styled():
        modules = _module_seconds(after)
        by_module = _bars(_as_fused(_module_seconds(before), modules), modules)
        by_kernel = _bars(_kernel_seconds(before), _kernel_seconds(after))
        return [
            figures.picture("Before and after, by module", by_module),
            figures.picture(f"Before and after, by {noun}", by_kernel),
        ]


def _module_seconds(step: StepProfile) -> Seconds:
    return {name: sum(passes) for name, passes in step.modules.items()}


def _as_fused(before: Seconds, after: Seconds) -> Seconds:
    """Count a module that was fused away with the one that took it over, so that bars pair up."""
    totals: dict[str, float] = defaultdict(float)
    for name, seconds in before.items():
        parts = name.split(".")
        outwards = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        totals[next((it for it in [*outwards, ROOT] if it in after), name)] += seconds
    return totals


def _kernel_seconds(step: StepProfile) -> Seconds:
    return {name: total.seconds for name, total in step.kernels.items()}


def _costliest(before: Seconds, after: Seconds, count: int) -> dict[str, list[str]]:
    """Labels, with the names that each stands for: the costliest alone, and the rest together."""
    costs = {name: max(before.get(name, 0.0), after.get(name, 0.0)) for name in [*before, *after]}
    names = sorted(costs, key=costs.__getitem__, reverse=True)
    groups = {name: [name] for name in names[:count]}
    if rest := names[count:]:
        groups[f"({len(rest)} more)"] = rest
    return groups


def _modules_table(before: StepProfile, after: StepProfile, noun: str, rows: int) -> Table:
    table = Table(
        "Time by module",
        ["module", ">forward before", ">backward before", ">forward after", ">backward after"],
        notes=[f"Each module's own {noun}s. A fused module takes over those of its submodules."],
    )
    for label, names in _costliest(_module_seconds(before), _module_seconds(after), rows).items():
        totals = (
            sum(step.modules[name][direction] for name in names if name in step.modules)
            for step in (before, after)
            for direction in (0, 1)
        )
        table.rows.append([label, *(units.seconds(total or None) for total in totals)])
    return table


def _kernels_table(title: str, step: StepProfile, rows: int) -> Table:
    table = Table(title, ["name", ">calls", ">time", ">share"])
    whole = sum(total.seconds for total in step.kernels.values()) or 1.0
    for name, total in list(step.kernels.items())[:rows]:
        label = Cell(name[:_LONGEST_NAME], "strong" if name in step.fused_kernels else "")
        share = units.share(total.seconds / whole)
        table.rows.append([label, units.count(total.calls), units.seconds(total.seconds), share])
    return table


def _bars(before: Seconds, after: Seconds) -> Figure:
    groups = _costliest(before, after, _BARS)
    figure = Figure(figsize=(10, 0.9 + 0.32 * len(groups)), layout="constrained")
    axes = figure.subplots()
    sides = [
        ("before", before, figures.NAIVE_COLOUR, -0.2),
        ("after", after, figures.OUR_COLOUR, 0.2),
    ]
    for title, seconds, colour, offset in sides:
        totals = [sum(seconds.get(name, 0.0) for name in names) for names in groups.values()]
        places = [row + offset for row in range(len(groups))]
        bars = axes.barh(places, [1e3 * it for it in totals], 0.4, color=colour, label=title)
        axes.bar_label(bars, [units.seconds(it or None) for it in totals], padding=3, fontsize=7)
    axes.set_yticks(range(len(groups)), [printable(name)[:_LONGEST_NAME] for name in groups])
    axes.set(xlabel="ms in one step", ylim=(len(groups) - 0.4, -0.6), xmargin=0.08)
    axes.yaxis.grid(False)
    figure.legend(loc="outside upper center", ncols=2)
    return figure
