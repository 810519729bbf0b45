"""What keeps a swapped model's host time below stock's: small norms, and plans that hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer.kernels.runtime import fallback
from fusedformer.kernels.runtime.plans.cache import caches
from tests.transformer.swap.families import batch, build
from tests.transformer.swap.helpers import assert_same, assert_same_step, twins

WIDTH, ROWS = 24, 100


@pytest.fixture
def routes(monkeypatch):
    monkeypatch.setattr(fallback, "SMALL_INPUT", ROWS * WIDTH * 10)
    seen = []
    with fallback.observe_routes(seen.append):
        yield seen


class CallsLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


class SpelledOutNorm(nn.RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm, CallsLayerNorm, SpelledOutNorm])
def test_a_norm_that_is_one_kernel_keeps_small_inputs(launches, routes, cls, backend):
    original, swapped, report = twins(cls(WIDTH).cuda(), backend=backend)
    keeps = backend == "auto" and cls is not SpelledOutNorm
    assert ("PyTorch's own norms keep" in str(report)) == keeps
    for rows, is_left in ((ROWS, keeps), (10 * ROWS, False)):
        launches.clear(), routes.clear()
        x = torch.randn(rows, WIDTH, device="cuda")
        assert_same(swapped(x), original(x))
        assert [route.kind for route in routes] == ["pytorch"] * is_left
        assert bool(launches) != is_left


@pytest.mark.gpu
def test_a_small_norm_follows_a_later_patch(routes, monkeypatch):
    _, swapped, _ = twins(nn.LayerNorm(WIDTH).cuda())
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x + 1)
    x = torch.randn(ROWS, WIDTH, device="cuda")
    assert torch.equal(swapped(x), x + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "vit"])
def test_small_norms_inside_layers_are_left_too(launches, routes, family):
    original, swapped, _ = twins(build(family).cuda())
    norms = [module for module in swapped.modules() if isinstance(module, nn.LayerNorm)]
    inputs, calls = batch(family, "cuda"), []
    norms[1].register_forward_hook(lambda *_: calls.append(None))
    assert_same_step(swapped, original, lambda model: model(**inputs)[0])
    assert launches and not any("norm" in launch.name for launch in launches)
    assert len(calls) == 1 and len(routes) == len(norms)


@pytest.mark.gpu
@pytest.mark.parametrize("first", [4, 130])  # Long sequences go to PyTorch's attention.
def test_changing_lengths_do_not_stop_attention_from_being_planned(first):
    model = build("bert", max_position_embeddings=140).to("cuda", torch.float16).train()
    ff.swap(model)
    for length in range(first, first + 3):
        model(torch.ones(1, length, dtype=torch.long, device="cuda"))
    (cache,) = (each for each in caches if each.function.__name__ == "_attend" and each.plans)
    assert any(".shape" in plan.__doc__ for plans in cache.plans.values() for plan in plans)
