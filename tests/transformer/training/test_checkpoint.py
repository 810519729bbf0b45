"""Checkpoints whose checksum is right, and whose settings do not fit their tensors."""

import dataclasses

import pytest
import torch

from fusedformer.transformer.training.checkpoint import load_checkpoint, save_checkpoint
from fusedformer.transformer.training.recipe import Recipe
from fusedformer.transformer.training.run import Run

SHAPES = {
    "gpt": {"n_layer": 1, "n_embd": 8, "n_head": 2, "block_size": 4},
    "encoder-decoder": {"N": 1, "d_model": 8, "d_ff": 8, "h": 2},
}


@pytest.fixture(scope="module")
def trained():
    runs = {name: Run(Recipe(name, shape), torch.device("cpu")) for name, shape in SHAPES.items()}
    for run in runs.values():
        run.advance()
    return {name: run.checkpoint() for name, run in runs.items()}


def require_refused(checkpoint, folder, message):
    save_checkpoint(folder / "edited", checkpoint)
    with pytest.raises(ValueError, match=f"edited is damaged.*{message}"):
        load_checkpoint(folder / "edited")


@pytest.mark.parametrize(
    ("architecture", "shape", "message"),
    [
        ("gpt", {"n_layer": 10**7}, "too few"),
        ("gpt", {"n_head": 10**7, "n_embd": 10**7}, "too few"),
        ("gpt", {"n_embd": 10**7}, r"is \[\d+, 8\], not \[\d+, 10000000\]"),
        ("gpt", {"block_size": 10**7}, r"is \[4, 8\], not \[10000000, 8\]"),
        ("gpt", {"n_layer": 2}, "blocks.1.* is missing"),
        ("gpt", {"positions": "rope"}, "position_embedding_table.weight is not expected"),
        ("gpt", {"n_layer": "1"}, "str"),
        ("gpt", {"depth": 1}, "depth"),
        ("encoder-decoder", {"N": 10**7}, "too few"),
        ("encoder-decoder", {"d_model": 10**7}, "10000000"),
        ("encoder-decoder", {"d_ff": 10**10}, "10000000000"),
    ],
)
def test_a_shape_that_the_weights_do_not_bear_out(architecture, shape, message, trained, tmp_path):
    saved = trained[architecture]
    recipe = dataclasses.replace(saved.recipe, shape=saved.recipe.shape | shape)
    require_refused(saved._replace(recipe=recipe), tmp_path, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vocabularies": [["a"]]}, r"not \[1, 8\]"),
        ({"vocabularies": [[1]]}, "other than text"),
        ({"step": -1}, "the step is -1"),
        ({"training": {}}, "batches is missing"),
    ],
)
def test_other_settings_that_do_not_fit(fields, message, trained, tmp_path):
    require_refused(trained["gpt"]._replace(**fields), tmp_path, message)


def test_an_optimiser_state_of_the_wrong_size(trained, tmp_path):
    saved = trained["gpt"]
    training = {**saved.training, "exp_avg.ln_f.bias": torch.zeros(1)}
    require_refused(saved._replace(training=training), tmp_path, r"is \[1\], not \[8\]")
