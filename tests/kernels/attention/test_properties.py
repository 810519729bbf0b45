"""Random combinations of everything, against float64."""

import random

import pytest
import torch

from tests.kernels.attention.combinations import random_call
from tests.kernels.attention.harness import DTYPES, check, check_packed, tables

pytestmark = pytest.mark.usefixtures("poison")


def seeds(quick, total):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(total)]


@pytest.mark.parametrize("seed", seeds(16, 300))
def test_any_combination(device, seed):
    rng = random.Random(seed)
    inputs, options = random_call(rng, device)
    check(*inputs, lse=rng.random() < 0.3, **options)


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_any_packed_combination(device, seed):
    rng = random.Random(seed)
    count = rng.randint(1, 4)
    q_lengths, k_lengths = (
        [rng.randint(index == 0, longest) for index in range(count)]
        for longest in rng.choices([10, 50, 150], k=2)
    )
    choices = {
        "causal": True,
        "window": (rng.randint(0, 40), rng.randint(0, 9)),
        "dropout_p": 0.3,
        "softcap": 2.0,
        "alibi_slopes": torch.rand(2).to(device),
        "sinks": torch.randn(2).to(device).requires_grad_(),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.35}
    options["align"] = rng.choice(["top_left", "bottom_right"])
    if options["align"] == "top_left" and rng.random() < 0.5:
        options["rope"] = tables(device, 150, 16, rng.random() < 0.5)
    dtype = rng.choice(DTYPES)
    check_packed(device, q_lengths, k_lengths, dtype=dtype, spare=rng.choice([0, 5]), **options)
