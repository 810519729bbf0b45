"""The ready-made settings."""

import pytest
import torch

from fusedformer.transformer.training.recipe import PRESETS


def test_the_base_preset_has_the_papers_schedule():
    for step in (1, 100, 4000, 50_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert PRESETS["encoder-decoder"]["base"].rate_at(step - 1) == pytest.approx(expected)


def test_the_large_preset_has_the_published_size():
    with torch.device("meta"):
        model = PRESETS["gpt"]["10.8m"].build([list(range(65))])
    assert sum(parameter.numel() for parameter in model.parameters()) == 10_788_929
