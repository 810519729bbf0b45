"""Row-and-column keys give masks that look like independent draws."""

import math

import pytest
import torch

from fusedformer.kernels.common.dropout import draw_keys, dropout_factors

SIZE = 2048


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_statistics_match_independent_draws(p):
    kept = dropout_factors(draw_keys(SIZE, SIZE, torch.device("cpu")), SIZE, p) > 0
    unit = (kept.float() - (1 - p)) / math.sqrt(p * (1 - p))
    assert abs(unit.mean()) * SIZE < 5
    for lines in (unit, unit.T):
        assert 0.85 < lines.sum(1).var() / SIZE < 1.15
        correlations = (lines @ lines.T / math.sqrt(SIZE)).fill_diagonal_(0)
        assert 0.97 < correlations.var() < 1.03
        assert correlations.abs().max() < 8
    # Independent draws have a top singular value of 2 * sqrt(SIZE).
    assert torch.svd_lowrank(unit, q=4, niter=20)[1][0] < 2.1 * math.sqrt(SIZE)


def test_small_probabilities_are_not_rounded_away():
    factors = dropout_factors(draw_keys(SIZE, SIZE, torch.device("cpu")), SIZE, 1e-4)
    assert 320 < (factors == 0).sum() < 520
