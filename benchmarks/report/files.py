"""The Markdown and HTML reports that lie beside a results file."""

from pathlib import Path

from fusedformer.benchmarks.core.records import BenchRun
from fusedformer.benchmarks.core.storage import check_destination
from fusedformer.benchmarks.report import document, plots, tables
from fusedformer.kernels.runtime.files import write_atomically


def write_reports(run: BenchRun, results_file: Path) -> list[Path]:
    check_destination(run, results_file)
    parts = [
        *tables.summary(run),
        *plots.pictures(run),
        tables.setting(run),
        tables.CONVENTIONS,
        *(tables.details(run, result) for result in run.in_planned_order),
        *tables.every_standing(run),
    ]
    forms = {".md": document.markdown, ".html": document.web_page}
    for suffix, render in forms.items():
        write_atomically(results_file.with_suffix(suffix), render(tables.title(run), parts))
    return [results_file.with_suffix(suffix) for suffix in forms]
