"""`pytest benchmarks`: the cases of `fusedformer bench`, through pytest-benchmark.

The folder's name starts with `test`, as only then does pytest read this file in time for `--suite`.
"""

import pytest

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core.device import current_device
from fusedformer.benchmarks.core.records import Kind
from fusedformer.benchmarks.report.tables import DISCLAIMERS
from fusedformer.benchmarks.run.session import kind_of_run


def _kind() -> Kind:
    device = current_device()
    return kind_of_run(device, dry_run=not device.is_gpu)


@pytest.fixture
def kind() -> Kind:
    return _kind()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--suite", choices=["quick", "standard", "full"], default="quick")


def pytest_configure(config: pytest.Config) -> None:
    stores = ("benchmark_save", "benchmark_autosave", "benchmark_json")
    if _kind() != "measurement" and any(config.getoption(name, None) for name in stores):
        raise pytest.UsageError(f"Without a real GPU this is a {_kind()}, which is not stored.")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if _kind() in DISCLAIMERS:
        terminalreporter.write_line(DISCLAIMERS[_kind()], yellow=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """One test per case, candidate and stage."""
    if "subject" not in metafunc.fixturenames:
        return
    name = metafunc.config.getoption("suite", "quick")
    families, _ = suite.runnable(suite.select([]))
    subjects = []
    for case in suite.plan(families, name, tiny=_kind() != "measurement"):
        workload, alias = suite.build(case, suite.META), suite.FAMILIES[case.family].id
        subjects += [
            pytest.param((case, stage, each.name), id=f"{alias} {case.key}, {stage}, {each.name}")
            for stage in workload.work
            for each in workload.candidates
            if not (name == "quick" and each.compiles)
        ]
    metafunc.parametrize("subject", subjects)
