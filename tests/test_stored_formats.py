"""Files in each format that was ever released still open, whole. Never regenerate these."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from fusedformer.benchmarks.core import storage
from fusedformer.cli import app
from fusedformer.transformer.training.checkpoint import load_checkpoint

STORED = Path(__file__).with_name("stored")


def test_results_of_format_1(tmp_path):
    """A dry run on a CPU: its times measure nothing. Three things have new names since."""
    pytest.importorskip("pydantic")
    path = STORED / "rehearsal-format-1.json"
    storage.save(storage.load(path), tmp_path / "again.json")
    renamed = path.read_text().replace('"R1"', '"rope"').replace('"card"', '"device"')
    before = json.loads(renamed.replace('"rehearsal"', '"dry run"')) | {"format_version": 2}
    assert_holds(json.loads((tmp_path / "again.json").read_text()), before)

    result = CliRunner().invoke(app, ["bench", "--report", str(shutil.copy(path, tmp_path))])
    assert result.exit_code == 0, result.output
    assert "pairing=half" in (tmp_path / "rehearsal-format-1.md").read_text()


def assert_holds(new, old):
    """`new` has all that `old` has. Its records may have more fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_checkpoint_of_format_1(tmp_path):
    path = Path(shutil.copy(STORED / "checkpoint-format-1.safetensors", tmp_path))
    tensors = safetensors.torch.load(path.read_bytes())
    weights = load_checkpoint(path).model().state_dict()
    assert weights and all(torch.equal(weight, tensors[name]) for name, weight in weights.items())

    command = ["train", "encoder-decoder", "--resume", str(path), "--steps", "3", "--device", "cpu"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    assert load_checkpoint(path).step == 3
