"""Serving and the Hopper kernels under launch plans. `test_every_plan.py` has the other calls."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.plans.cache import PlanCache
from tests.kernels.attention.harness import boundaries, qkv
from tests.kernels.attention.hopper.cases import ON_HOPPER


@pytest.fixture
def assert_replayed(monkeypatch):
    """The last two of `steps` find plans, and give the bits that the host code gives."""
    misses, miss = [], PlanCache.miss
    monkeypatch.setattr(PlanCache, "miss", lambda *args: misses.append(args[0]) or miss(*args))

    def check(steps):
        *warm_up, one, other = steps
        for step in warm_up:
            step()
        assert misses
        for step in (one, other):
            misses.clear()
            torch.manual_seed(1)
            found = step()
            assert not misses
            torch.manual_seed(1)
            with without_plans():
                assert all(map(torch.equal, found, step()))

    return check


def test_decoding_with_a_prepared_mask_that_grows(device, assert_replayed):
    def step(keys):
        inputs = [x.detach() for x in qkv(device, (1, 2, 1, 16), keys, kv_heads=1)]
        mask = torch.rand(1, 1, 1, keys, device=device) > 0.3
        return lambda: ff.attention_with_lse(*inputs, mask=ff.prepare_mask(mask))

    assert_replayed(map(step, range(17, 25)))


def test_paged_batches_of_changing_sizes(device, assert_replayed):
    k, v = torch.randn(2, 4, 16, 1, 16, device=device)

    def step(tokens):
        q, ends = torch.randn(tokens + 1, 2, 16, device=device), boundaries(device, [tokens, 1])
        options = {"block_table": torch.randperm(4, device=device).view(2, 2), "causal": True}
        options |= {"kv_lengths": torch.tensor([tokens + 3, 9], device=device)}
        sizes = (ends, None, tokens, tokens + 3)
        return lambda: ff.varlen_attention_with_lse(
            q, k, v, *sizes, align="bottom_right", **options
        )

    assert_replayed(map(step, range(17, 25)))


@pytest.mark.parametrize("dim", [pytest.param(64, marks=ON_HOPPER)])
def test_hopper_training_with_a_mask_and_dropout(dim, assert_replayed):
    def step(length):
        q, k, v = qkv("cuda", (1, 2, length, dim), dtype=torch.bfloat16, kv_heads=1)
        mask = torch.rand(length, length, device="cuda") > 0.3

        def train():
            out = ff.attention(q, k, v, mask=mask, dropout_p=0.1)
            return out, *torch.autograd.grad(out, (k, v), out.detach())  # dQ does not repeat.

        return train

    with tiles.forced(family="hopper"):
        assert_replayed(map(step, range(130, 138)))
