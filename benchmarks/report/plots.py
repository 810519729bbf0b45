"""The figures of the HTML report."""

import io
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from fusedformer.benchmarks.core.records import CaseResult, Measurement, Run
from fusedformer.benchmarks.core.spec import NAIVE, OURS
from fusedformer.benchmarks.core.verdicts import fastest_peer
from fusedformer.benchmarks.report.document import Picture, printable

_OUR_COLOUR, _PEER_COLOUR, _NAIVE_COLOUR = "#0b5cad", "#e08214", "#9aa0a6"
_PALETTE = [
    *("#8c6d31", "#b2df8a", "#e08214", "#1b9e77", "#d7191c", "#7b3294", "#f781bf"),
    *("#17becf", "#111111", "#bcbd22", "#fdbf6f", "#cab2d6", "#67001f"),
]
_MARKERS = "os^vD<>PX"
_SINGLES = "single shapes"
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff1",
    "legend.frameon": False,
}
# These set how much work a case is; cases that agree in all other options share a curve.
_SIZES = ("batch", "heads", "length", "rows", "width")
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")


def pictures(run: Run) -> Iterator[Picture]:
    """Each plot that the run has figures for."""
    plots = {
        "Throughput against length": _throughput,
        "Peak memory": _memory,
        "Roofline": _roofline,
    }
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for title, plot in plots.items():
            if figure := plot(run):
                if run.kind != "measurement":
                    figure.suptitle("Rehearsal on a CPU: not a measurement", color="#b3261e")
                svg = io.BytesIO()
                figure.savefig(svg, format="svg", metadata={"Date": None})
                yield Picture(title, svg.getvalue())


def _timed(result: CaseResult) -> dict[str, Measurement]:
    rows = (row for row in result.measurements if row.stage == result.last_stage)
    return {row.candidate: row for row in rows if row.status == "ok" and row.time}


def _rate(row: Measurement, amount: float) -> float:
    return amount / row.time.median if row.time else math.nan


def _logarithmic(axes: Axes, sides: str, base: int = 10) -> None:
    for side in sides:
        getattr(axes, f"set_{side}scale")("log", base=base)
        getattr(axes, f"{side}axis").set_major_formatter(_PLAIN)
        getattr(axes, f"{side}axis").set_minor_formatter(NullFormatter())


def _panels(run: Run) -> dict[tuple[str, str], list[CaseResult]]:
    """By family and variant for each sweep over sizes; a family's other cases share one panel."""
    variants: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for result in run.results:
        if any(row.device for row in _timed(result).values()) and result.case.family != "H1":
            variant = " ".join(
                f"{name}={value}" if isinstance(value, int) else value
                for name, value in result.case.options.items()
                if name not in _SIZES and value != "op"
            )
            variants[result.case.family, variant].append(result)
    panels: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for (family, variant), results in sorted(variants.items()):
        panels[family, variant if len(_curve(results)) > 1 else _SINGLES] += results
    return dict(sorted(panels.items()))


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


def _draw_panel(
    axes: Axes, results: list[CaseResult], joined: bool, colours: dict[str, Any]
) -> None:
    # Decoding has FLOPs, but its target speaks of bandwidth.
    training = results[0].last_stage == "training"
    in_flops = training and results[0].work["training"].flops > 0

    def points(name: str, cases: list[CaseResult]) -> Iterator[tuple[int, float]]:
        for result in cases:
            if row := _timed(result).get(name):
                work = result.work[result.last_stage]
                amount = work.flops / 1e12 if in_flops else work.bytes / 1e9
                yield _across(result)[1], _rate(row, amount)

    curve = _curve(results) if joined else []
    rows = (row for result in results for row in _timed(result).values())
    for name in {row.candidate: row for row in rows if row.candidate == OURS or row.role == "peer"}:
        colour = colours.setdefault(name, _PALETTE[len(colours) % len(_PALETTE)])
        ours = name == OURS
        style: dict[str, Any] = {"c": colour, "ms": 4 + ours, "zorder": 2 + ours, "lw": 1.1 + ours}
        if joinable := list(points(name, curve)):
            axes.plot(*zip(*joinable, strict=True), "o-", **style)
        if others := list(points(name, [result for result in results if result not in curve])):
            axes.plot(*zip(*others, strict=True), "o", mfc="none" if joined else colour, **style)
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


def _throughput(run: Run) -> Figure | None:
    panels = _panels(run)
    if not panels:
        return None
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 9), 2.4 * rows + 0.8), layout="constrained")
    colours: dict[str, Any] = {OURS: _OUR_COLOUR, NAIVE: _NAIVE_COLOUR}
    for index, ((family, variant), results) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(printable(f"{family}  {variant}"), loc="left", fontsize=9)
        _draw_panel(axes, results, variant != _SINGLES, colours)
    keys = [Line2D([], [], c=c, marker="o", label=printable(name)) for name, c in colours.items()]
    keys.append(Line2D([], [], c="#555", marker="o", mfc="none", lw=0, label="odd or small size"))
    figure.legend(handles=keys, loc="outside lower center", ncols=5)
    return figure


def _memory(run: Run) -> Figure | None:
    series = {OURS: _OUR_COLOUR, "fastest peer": _PEER_COLOUR, NAIVE: _NAIVE_COLOUR}
    cases: dict[str, list[float]] = {}
    for result in run.results:
        timed = _timed(result)
        rows = timed.get(OURS), fastest_peer(result, result.last_stage), timed.get(NAIVE)
        if rows[0] and rows[0].peak_bytes:
            cases[printable(result.case.key)] = [
                row.peak_bytes / 2**20 if row and row.peak_bytes else math.nan for row in rows
            ]
    if not cases:
        return None
    figure = Figure(figsize=(12.8, 0.22 * len(cases) + 1.2), layout="constrained")
    axes = figure.add_subplot()
    for index, (name, colour) in enumerate(series.items()):
        peaks = [case[index] for case in cases.values()]
        # Ours is the smallest mark and on top, so that a tie shows all who are in it.
        axes.scatter(peaks, list(cases), s=25 + 35 * index, c=colour, label=name, zorder=5 - index)
    _logarithmic(axes, "x")
    axes.set(xlabel="MiB (ops: beyond their inputs)", ylim=(len(cases) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _roofline(run: Run) -> Figure | None:
    counted = [
        (result, work)
        for result in run.results
        if OURS in _timed(result) and (work := result.work[result.last_stage]).flops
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
            intensity, ours, marker, c=_OUR_COLOUR, zorder=3, label=printable(result.case.family)
        )
        if peer := fastest_peer(result, result.last_stage):
            theirs = _rate(peer, work.flops) / 1e12
            axes.plot(intensity, theirs, marker, c=_PEER_COLOUR, ms=4)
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
    axes.legend(
        legend.values(),
        legend,
        loc="lower right",
        ncols=2,
        title="Blue: fusedformer. Orange: the fastest peer.",
    )
    return figure
