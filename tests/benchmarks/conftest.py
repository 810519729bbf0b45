"""These tests play a machine without a GPU, unless they are marked `gpu`."""

import pytest
import torch
from typer.testing import CliRunner

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.cli import app
from tests.benchmarks.stand_ins import TOY


@pytest.fixture(autouse=True)
def _surroundings(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        torch.cuda.is_available()  # CUDA reads the variable below only once.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cli():
    """Run a command. Errors that `main` would print are raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(FAMILIES, TOY.id, TOY)
    return TOY
