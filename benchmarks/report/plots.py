"""The figures of the HTML report."""

import itertools
import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from fusedformer.benchmarks.core.records import BenchRun, CaseResult, Measurement
from fusedformer.benchmarks.core.spec import NAIVE, OURS
from fusedformer.benchmarks.core.standings import STAGE_NAMES, fastest_peer
from fusedformer.benchmarks.report import figures, units
from fusedformer.benchmarks.report.document import Picture, printable
from fusedformer.benchmarks.report.figures import NAIVE_COLOUR, OUR_COLOUR, PEER_COLOUR

_PALETTE = [
    *("#8c6d31", "#b2df8a", "#e08214", "#1b9e77", "#d7191c", "#7b3294", "#f781bf"),
    *("#17becf", "#111111", "#bcbd22", "#fdbf6f", "#cab2d6", "#67001f"),
]
_MARKERS = "os^vD<>PX*hpd"
_USER_COLOUR = "#7b3294"
# These set how much work a case is; cases that agree in all other options share a curve.
_SIZES = ("batch", "heads", "length", "rows", "width")
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")


def pictures(run: BenchRun) -> list[Picture]:
    """Each plot that the run has figures for."""
    plots = {
        "Throughput against length": _sweeps,
        "Single shapes": _single_shapes,
        "Peak memory": _memory,
        "Roofline": _roofline,
    }
    warning = "" if run.kind == "measurement" else f"A {run.kind}: not a measurement"
    with figures.styled():
        drawn = {title: plot(run) for title, plot in plots.items()}
        return [
            figures.picture(title, figure, warning) for title, figure in drawn.items() if figure
        ]


def _timed(result: CaseResult) -> dict[str, Measurement]:
    rows = (row for row in result.measurements if row.stage == result.last_stage)
    return {row.candidate: row for row in rows if row.status == "ok" and row.seconds}


def _rate(row: Measurement, amount: float) -> float:
    return amount / row.seconds if row.seconds else math.nan


def _logarithmic(axes: Axes, sides: str, base: int = 10) -> None:
    for side in sides:
        getattr(axes, f"set_{side}scale")("log", base=base)
        getattr(axes, f"{side}axis").set_major_formatter(_PLAIN)
        getattr(axes, f"{side}axis").set_minor_formatter(NullFormatter())


def _by_variant(run: BenchRun) -> dict[str, list[CaseResult]]:
    """The cases of each sweep: those of one family that differ only in their sizes."""
    variants: dict[str, list[CaseResult]] = defaultdict(list)
    for result in run.in_planned_order:
        if result.metric == "device" and _timed(result):
            words = [
                f"{name}={value}" if isinstance(value, int) else value
                for name, value in result.case.options.items()
                if name not in _SIZES and value != "op"
            ]
            variants[" ".join([f"{result.case.family}:", *words])].append(result)
    return {name: results for name, results in variants.items() if len(_curve(results)) > 1}


def _across(result: CaseResult) -> tuple[str, int]:
    name = "length" if "length" in result.case.options else "width"
    return name, result.case.sizes(name)[0]


def _curve(results: list[CaseResult]) -> list[CaseResult]:
    """One regular case per size. Odd sizes and much smaller inputs would only make it zigzag."""
    usual = statistics.median(result.work["forward"].bytes for result in results)
    regular = {
        _across(result): result
        for result in reversed(results)
        if result.case.origin == "suite" and result.work["forward"].bytes > usual / 6
    }
    return [regular[size] for size in sorted(regular)]


def _draw_sweep(axes: Axes, results: list[CaseResult], colours: dict[str, Any]) -> None:
    # Decoding has FLOPs, but its target speaks of bandwidth.
    training = results[0].last_stage == "training"
    in_flops = training and results[0].work["training"].flops > 0

    def points(name: str, cases: list[CaseResult]) -> Iterator[tuple[int, float]]:
        for result in cases:
            if row := _timed(result).get(name):
                work = result.work[result.last_stage]
                amount = work.flops / 1e12 if in_flops else work.bytes / 1e9
                yield _across(result)[1], _rate(row, amount)

    curve = _curve(results)
    rows = (row for result in results for row in _timed(result).values())
    for name in {row.candidate: row for row in rows if row.candidate == OURS or row.is_peer}:
        colour = colours.setdefault(name, _PALETTE[len(colours) % len(_PALETTE)])
        ours = name == OURS
        style: dict[str, Any] = {"c": colour, "ms": 4 + ours, "zorder": 2 + ours, "lw": 1.1 + ours}
        if joinable := list(points(name, curve)):
            axes.plot(*zip(*joinable, strict=True), "o-", **style)
        if others := list(points(name, [result for result in results if result not in curve])):
            axes.plot(*zip(*others, strict=True), "o", mfc="none", **style)
    _logarithmic(axes, "x", base=2)
    sizes = [_across(result)[1] for result in results]
    axes.set(
        xlim=(min(sizes) / 1.6, max(sizes) * 1.6),
        ylim=(0, axes.get_ylim()[1] * 1.08),
        xlabel=_across(results[0])[0],
        ylabel=f"{'TFLOP/s' if in_flops else 'GB/s'}, {'fwd+bwd' if training else 'forward'}",
    )
    axes.xaxis.set_major_formatter(
        lambda size, _: f"{size / 1024:g}k" if size >= 1024 else f"{size:g}"
    )


def _sweeps(run: BenchRun) -> Figure | None:
    sweeps = _by_variant(run)
    if not sweeps:
        return None
    columns = min(4, len(sweeps))
    rows = math.ceil(len(sweeps) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 9), 2.4 * rows + 0.8), layout="constrained")
    colours: dict[str, Any] = {OURS: OUR_COLOUR, NAIVE: NAIVE_COLOUR}
    for index, (variant, results) in enumerate(sweeps.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(_wrapped(variant, 44), loc="left", fontsize=9)
        _draw_sweep(axes, results, colours)
    keys = [Line2D([], [], c=c, marker="o", label=printable(name)) for name, c in colours.items()]
    keys.append(Line2D([], [], c="#555", marker="o", mfc="none", lw=0, label="odd or small size"))
    figure.legend(handles=keys, loc="outside lower center", ncols=5)
    return figure


def _single_shapes(run: BenchRun) -> Figure | None:
    """A bar for each candidate, in each case that is part of no sweep."""
    swept = {result.case.key for results in _by_variant(run).values() for result in results}
    singles = [r for r in run.in_planned_order if _timed(r) and r.case.key not in swept]
    if not singles:
        return None
    columns = min(3, len(singles))
    lines = [singles[first : first + columns] for first in range(0, len(singles), columns)]
    most_bars = [max(len(_timed(result)) for result in line) for line in lines]
    heights = [0.2 * count + 0.2 for count in most_bars]
    size = max(4.3 * columns, 7), sum(heights) + 1.1 * len(lines) + 0.3
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)
    for index, result in enumerate(singles):
        _draw_bars(figure.add_subplot(grid[index]), result, most_bars[index // columns])
    return figure


def _draw_bars(axes: Axes, result: CaseResult, places: int) -> None:
    rows = _timed(result)
    seconds = {name: row.seconds for name, row in rows.items() if row.seconds}
    names = sorted(seconds, key=seconds.__getitem__)
    by_role = {"ours": OUR_COLOUR, "peer": PEER_COLOUR, "user": _USER_COLOUR}
    bars = axes.barh(
        [printable(name)[-28:] for name in names],
        [seconds[names[0]] / seconds[name] for name in names],
        color=[by_role.get(rows[name].role, NAIVE_COLOUR) for name in names],
    )
    axes.bar_label(bars, [units.seconds(seconds[name]) for name in names], padding=3, fontsize=8)
    axes.set_title(printable(result.case.family), loc="left", weight="bold")
    axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1], ylim=(places - 0.4, -0.6))
    what = f"{STAGE_NAMES[result.last_stage]} speed, relative to the fastest"
    axes.set_xlabel(f"{what}\n{_wrapped(result.case.shape, 40)}", fontsize=8)
    axes.grid(False, axis="y")


def _wrapped(title: str, width: int) -> str:
    return textwrap.fill(printable(title), width)


def _memory(run: BenchRun) -> Figure | None:
    series = {OURS: OUR_COLOUR, "leanest peer": PEER_COLOUR, "naive or stock": NAIVE_COLOUR}
    cases = {
        result.case.key: peaks
        for result in run.in_planned_order
        if result.metric != "host" and (peaks := _peaks(result))
    }
    if not cases:
        return None
    figure = Figure(figsize=(12.8, 0.45 * len(cases) + 1.3), layout="constrained")
    axes = figure.add_subplot()
    for index, (name, colour) in enumerate(series.items()):
        places = [place + (index - 1) * 0.27 for place in range(len(cases))]
        shares = [peaks[index] / max(peaks) for peaks in cases.values()]
        labels = [units.size(peaks[index] or None) for peaks in cases.values()]
        bars = axes.barh(places, shares, 0.27, color=colour, label=name)
        axes.bar_label(bars, labels, padding=3, fontsize=7)
    axes.set_yticks(range(len(cases)), [_wrapped(key, 72) for key in cases], fontsize=8)
    axes.set(xlabel="share of the largest (ops: beyond their inputs)", xlim=(0, 1.1))
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.grid(False, axis="y")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _peaks(result: CaseResult) -> list[int]:
    """Of ours, of the leanest peer and of the baseline; 0 for one that is absent."""
    rows = {row.candidate: row for row in result.measurements if row.stage == result.last_stage}
    peaks = {name: cost for name, row in rows.items() if (cost := row.peak_bytes)}
    if OURS not in peaks:
        return []
    leanest = min((peak for name, peak in peaks.items() if rows[name].is_peer), default=0)
    return [peaks[OURS], leanest, peaks.get(NAIVE, peaks.get(rows[OURS].replaces, 0))]


def _roofline(run: BenchRun) -> Figure | None:
    counted = [
        (result, work)
        for result in run.results
        if OURS in _timed(result)
        and result.metric == "device"
        and (work := result.work[result.last_stage]).flops
    ]
    if not counted or run.ceilings is None:
        return None
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axes = figure.add_subplot()
    intensities = [work.flops / work.bytes for _, work in counted]
    markers = dict(zip(sorted({r.case.family for r, _ in counted}), itertools.cycle(_MARKERS)))
    for (result, work), intensity in zip(counted, intensities, strict=True):
        ours, marker = _rate(_timed(result)[OURS], work.flops) / 1e12, markers[result.case.family]
        axes.plot(
            intensity, ours, marker, c=OUR_COLOUR, zorder=3, label=printable(result.case.family)
        )
        if peer := fastest_peer(result, result.last_stage):
            theirs = _rate(peer, work.flops) / 1e12
            axes.plot(intensity, theirs, marker, c=PEER_COLOUR, ms=4)
            axes.plot([intensity] * 2, [ours, theirs], c="#cfd8dc", lw=0.8, zorder=1)
    copy = run.ceilings.copy_bytes
    dtypes = sorted({result.case.word("dtype") for result, _ in counted})
    for dtype, dashes in zip(dtypes, ["-", "--", ":"], strict=False):
        ridge = run.ceilings.gemm_flops[dtype] / copy
        corners = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
        roof = [min(corner, ridge) * copy / 1e12 for corner in corners]
        axes.plot(corners, roof, dashes, c="#37474f", lw=1, label=f"copy and {dtype} GEMM ceilings")
    _logarithmic(axes, "xy")
    axes.set(xlabel="FLOPs per byte that must move", ylabel="TFLOP/s")
    legend = {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(
        legend.values(),
        legend,
        loc="outside right center",
        title="Blue: fusedformer\nOrange: the fastest peer",
    )
    return figure
