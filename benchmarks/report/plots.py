"""The figures of the HTML report."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from fusedformer.benchmarks.cases.model import NAIVE, OURS
from fusedformer.benchmarks.report.document import Picture, printable
from fusedformer.benchmarks.results import CaseResult, Measurement, Run
from fusedformer.benchmarks.verdicts import fastest_peer

_OUR_COLOUR, _PEER_COLOUR, _NAIVE_COLOUR = "#0b5cad", "#e08214", "#9aa0a6"
_OTHER_COLOURS = ["#e08214", "#1b9e77", "#b2182b", "#7b3294", "#8c6d31", "#e377c2", "#17becf"]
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


def _throughput(run: Run) -> Figure | None:
    panels: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for result in run.results:
        options = result.case.options
        if any(row.device for row in _timed(result).values()) and result.case.family != "H1":
            variant = " ".join(
                f"{name}={value}" if isinstance(value, int) else value
                for name, value in options.items()
                if name not in _SIZES
            )
            panels[result.case.family, variant].append(result)
    if not panels:
        return None
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 7), 2.4 * rows + 0.7), layout="constrained")
    colours = {OURS: _OUR_COLOUR, NAIVE: _NAIVE_COLOUR}
    legend = {}
    for index, ((family, variant), results) in enumerate(sorted(panels.items())):
        axes = figure.add_subplot(rows, columns, index + 1)
        across = "length" if "length" in results[0].case.options else "width"
        # Decoding has FLOPs, but its target speaks of bandwidth.
        in_flops = "training" in results[0].work and results[0].work["training"].flops > 0
        curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for result in results:
            work = result.work[result.last_stage]
            for name, row in _timed(result).items():
                if name == OURS or row.role == "peer":
                    rate = _rate(row, work.flops / 1e12 if in_flops else work.bytes / 1e9)
                    curves[name].append((result.case.sizes(across)[0], rate))
        for name, points in curves.items():
            colour = colours.setdefault(name, _OTHER_COLOURS[(len(colours) - 2) % 7])
            weight = {"linewidth": 2.2, "zorder": 3} if name == OURS else {"linewidth": 1.1}
            line = axes.plot(*zip(*sorted(points), strict=True), "o-", c=colour, ms=4, **weight)
            legend[printable(name)] = line[0]
        _logarithmic(axes, "x", base=2)
        sizes = [result.case.sizes(across)[0] for result in results]
        axes.set_xlim(2 ** math.floor(math.log2(min(sizes)) - 0.01), 2 * max(sizes))
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        axes.set_title(printable(f"{family}  {variant}"), loc="left", fontsize=9)
        stage = "fwd+bwd" if "training" in results[0].work else "forward"
        axes.set(xlabel=across, ylabel=f"{'TFLOP/s' if in_flops else 'GB/s'}, {stage}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(5, len(legend)))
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
    for (result, work), intensity in zip(counted, intensities, strict=True):
        ours = _rate(_timed(result)[OURS], work.flops) / 1e12
        axes.plot(intensity, ours, "o", c=_OUR_COLOUR, label=OURS, zorder=3)
        label = printable(result.case.family)
        axes.annotate(label, (intensity, ours), (5, -2), textcoords="offset points", fontsize=7)
        if peer := fastest_peer(result, result.last_stage):
            theirs = _rate(peer, work.flops) / 1e12
            axes.plot(intensity, theirs, "o", c=_PEER_COLOUR, ms=4, label="fastest peer")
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
    axes.legend(legend.values(), legend, loc="lower right")
    return figure
