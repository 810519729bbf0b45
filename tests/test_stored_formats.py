"""Files in each format that was ever released still open, whole. Never regenerate these."""

import json
import shutil
from pathlib import Path

import safetensors.torch
import torch
from typer.testing import CliRunner

from fusedformer.benchmarks.core import records
from fusedformer.cli import app
from fusedformer.transformer.training.checkpoint import load_checkpoint

STORED = Path(__file__).with_name("stored")


def test_results_of_format_1(tmp_path):
    """A rehearsal on a CPU: its times measure nothing."""
    path = STORED / "rehearsal-format-1.json"
    records.save(records.load(path), tmp_path / "again.json")
    before, after = (json.loads(x.read_bytes()) for x in (path, tmp_path / "again.json"))
    assert after["results"] == before["results"] and after["environment"] == before["environment"]


def test_checkpoint_of_format_1(tmp_path):
    path = Path(shutil.copy(STORED / "checkpoint-format-1.safetensors", tmp_path))
    tensors = safetensors.torch.load(path.read_bytes())
    weights = load_checkpoint(path).model().state_dict()
    assert weights and all(torch.equal(weight, tensors[name]) for name, weight in weights.items())

    command = ["train", "encoder-decoder", "--resume", str(path), "--steps", "3", "--device", "cpu"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    assert load_checkpoint(path).step == 3
