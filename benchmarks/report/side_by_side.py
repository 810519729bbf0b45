"""Host time and peak memory, beside the stock code that a user would give up and beside Liger."""

from collections.abc import Iterator

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import ASSUMED_LAUNCH_SECONDS
from fusedformer.benchmarks.core.records import BenchRun, Case, CaseResult, Measurement, Metric
from fusedformer.benchmarks.core.spec import LIGER, OURS
from fusedformer.benchmarks.core.standings import STAGE_NAMES, cost_of
from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Table

_TITLES: dict[Metric, str] = {"host": "Host time", "memory": "Peak memory"}
_COLUMNS = ["case", "interface", "pass", ">stock", ">fusedformer", ">of stock"]
_COLUMNS += [">Liger", ">Liger of stock", ">launches"]


def tables(run: BenchRun) -> Iterator[Table]:
    for metric, title in _TITLES.items():
        table = Table(title, _COLUMNS, notes=["Launches: stock's, then fusedformer's."])
        if run.kind == "simulation":
            table.title += " on a simulated GPU"
        if run.kind == "simulation" and metric == "host":
            assumed = units.seconds(ASSUMED_LAUNCH_SECONDS)
            table.notes.append(f"Times include an assumed {assumed} for each launch.")
        for result in run.in_planned_order:
            if result.metric == metric:
                table.rows += [_row(result, row) for row in result.measurements if row.replaces]
        if table.rows:
            yield table


def _row(result: CaseResult, ours: Measurement) -> list[str]:
    rows = {row.candidate: row for row in result.measurements if row.stage == ours.stage}
    stock, liger = rows[ours.replaces], rows.get(LIGER)
    unit = units.size if result.metric == "memory" else units.seconds

    def figure(row: Measurement) -> str:
        return unit(cost_of(row, result.metric)) if row.status == "ok" else row.status

    def of_stock(row: Measurement) -> str:
        cost, standard = cost_of(row, result.metric), cost_of(stock, result.metric)
        return units.ratio(cost / standard if cost and standard else None)

    counted = stock.launches is not None and ours.launches is not None
    return [
        _label(result.case),
        ours.candidate.removeprefix(OURS).strip(),
        STAGE_NAMES[ours.stage],
        figure(stock),
        figure(ours),
        of_stock(ours),
        *([figure(liger), of_stock(liger)] if liger and liger.status == "ok" else ["", ""]),
        f"{stock.launches:,}, {ours.launches:,}" if counted else "",
    ]


def _label(case: Case) -> str:
    """The case's words, and those of its main sizes that are not the family's default."""
    defaults = FAMILIES[case.family].defaults if case.family in FAMILIES else {}
    words = [value for value in case.options.values() if isinstance(value, str)]
    sizes = [
        f"{name}={case.options[name]}"
        for name in ("layers", "batch", "length", "rows")
        if name in case.options and case.options[name] != defaults.get(name)
    ]
    return " ".join([*words, *sizes])
