"""A run, whatever PyTorch's default device is."""

import dataclasses
from pathlib import Path

import pytest
import torch

from fusedformer.transformer.training.checkpoint import load_checkpoint, save_checkpoint
from fusedformer.transformer.training.recipe import Recipe
from fusedformer.transformer.training.run import Run

QUICK = {"batch_size": 2, "evaluation_batches": 1}
COPYING = Recipe(
    "encoder-decoder", {"N": 1, "d_model": 16, "d_ff": 16, "h": 1, "dropout": 0.0}, **QUICK
)
RECIPES = {
    "text": Recipe("gpt", {"n_layer": 1, "n_embd": 16, "n_head": 1, "block_size": 8}, **QUICK),
    "copying": COPYING,
    "translation": dataclasses.replace(COPYING, files=("pairs.txt", "pairs.txt")),
}


def losses_around_a_checkpoint(recipe, device):
    run = Run(recipe, device)
    losses = [*run.evaluate().values(), run.advance().item(), run.exact_copies()]
    save_checkpoint(Path("saved"), run.checkpoint())
    saved = load_checkpoint(Path("saved"))
    assert all(parameter.is_cpu for parameter in saved.model().parameters())
    return [*losses, Run(recipe, device, resume=saved).advance().item()]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("task", RECIPES)
def test_the_default_device_changes_nothing(task, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pairs.txt").write_text("a b\nc\nb a d\n")
    expected = losses_around_a_checkpoint(RECIPES[task], torch.device("cpu"))
    torch.set_default_device("cuda")
    try:
        found = losses_around_a_checkpoint(RECIPES[task], torch.device(device))
    finally:
        torch.set_default_device(None)
    assert found == pytest.approx(expected, abs=1e-4)
