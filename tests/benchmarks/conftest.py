"""These tests play a machine without a GPU, unless they are marked `gpu`."""

import pytest
from typer.testing import CliRunner

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import Gpu
from fusedformer.cli import app
from tests.benchmarks.support import TOY


@pytest.fixture(autouse=True)
def _surroundings(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        # Only the benchmarks are misled: CUDA itself would stay hidden from all later tests.
        monkeypatch.setattr(Gpu, "is_present", lambda: False)


@pytest.fixture
def cli():
    """Run a command. Errors that `main` would print are raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(FAMILIES, TOY.name, TOY)
    return TOY
