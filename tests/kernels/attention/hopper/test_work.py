"""How much the Hopper kernels compute, as counted by the simulated tensor cores."""

import pytest

import fusedformer as ff
from fusedformer.kernels import tiles
from tests.kernels.attention.harness import qkv
from tests.kernels.attention.hopper.cases import BF16, ON_HOPPER, documents
from tests.support import simulator

pytestmark = [*ON_HOPPER, pytest.mark.simulated]


def multiplies(**options):
    before = simulator.history.multiplies
    with tiles.forced(family="hopper"):
        ff.attention(*qkv("cuda", (1, 1, 384, 64), dtype=BF16), **options).sum().backward()
    return simulator.history.multiplies - before


def test_seven_products_for_each_tile_that_is_not_empty():
    per_tile = 7 * 128 * 128 * 64
    assert multiplies() == 9 * per_tile
    assert multiplies(causal=True) == 6 * per_tile
    assert multiplies(mask=documents("cuda", 128, 256)) == 4 * per_tile
