"""`pytest benchmarks`: the cases of `fusedformer bench`, through pytest-benchmark."""

import pytest

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core.device import Meta, current_device
from fusedformer.benchmarks.report.tables import REHEARSAL


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--suite", choices=["quick", "standard", "full"], default="quick")


def pytest_configure(config: pytest.Config) -> None:
    stores = ("benchmark_save", "benchmark_autosave", "benchmark_json")
    if current_device().torch_device.type != "cuda" and any(
        config.getoption(n, None) for n in stores
    ):
        raise pytest.UsageError("Without a GPU this is a rehearsal, which is not stored.")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if current_device().torch_device.type != "cuda":
        terminalreporter.write_line(REHEARSAL, yellow=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """One test per case, candidate and stage. Meta tensors tell the names at no cost."""
    if "subject" not in metafunc.fixturenames:
        return
    name = metafunc.config.getoption("suite", "quick")
    tiny = current_device().torch_device.type != "cuda"
    subjects = []
    for case in suite.plan(suite.runnable(suite.select([]))[0], name, tiny=tiny):
        workload = suite.FAMILIES[case.family].build(case, Meta())
        subjects += [
            pytest.param((case, stage, candidate.name), id=f"{case.key}, {stage}, {candidate.name}")
            for stage in workload.work
            for candidate in workload.candidates
            if not (name == "quick" and candidate.compiles)
        ]
    metafunc.parametrize("subject", subjects)
