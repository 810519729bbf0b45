"""Modules that call `F.scaled_dot_product_attention` themselves."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusedformer as ff
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, randomise, twins
from tests.transformer.swap.user_models import Block, CausalSelfAttention

CAUSAL = False
CALLS = 0


def doubled(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return 2 * method(self, x)

    return wrapper


def helper(x):
    return F.scaled_dot_product_attention(x, x, x, scale=0.2)


class ThroughF(nn.Module):
    def forward(self, x):
        return F.silu(F.scaled_dot_product_attention(x, x, x, is_causal=CAUSAL))


class ThroughNn(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(query=x, key=x, value=x)


class ThroughAlias(nn.Module):
    def forward(self, x):
        return torch.cat([sdpa(each, each, each) for each in x.split(1)])


class ThroughHelper(nn.Module):
    def forward(self, x):
        return helper(x)


class ThroughMethod(nn.Module):
    @staticmethod
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def forward(self, x):
        return self.attend(x)


class Decorated(nn.Module):
    @doubled
    @torch.no_grad()
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Inherited(ThroughF):
    pass


@pytest.mark.parametrize(
    "cls", [ThroughF, ThroughNn, ThroughAlias, ThroughHelper, ThroughMethod, Decorated, Inherited]
)
def test_every_spelling_is_redirected_on_that_instance_only(cls, device, launches):
    original, swapped, _ = twins(cls(), strict=True)
    x = torch.randn(1, 2, 5, 8, device=device, requires_grad=True)
    expected = original(x)
    assert not launches and F.scaled_dot_product_attention is sdpa
    out = swapped(x)
    assert_same(out, expected)
    assert out.requires_grad == expected.requires_grad and ran(launches) == {"attention"}


def test_globals_that_change_after_the_swap_are_seen(device, monkeypatch):
    original, swapped, _ = twins(ThroughF())
    x = torch.randn(1, 2, 5, 8, device=device)
    before = swapped(x)
    monkeypatch.setitem(globals(), "CAUSAL", True)
    assert_same(swapped(x), original(x))
    assert not torch.allclose(swapped(x), before)


class Breaking(nn.Module):
    def forward(self, x):
        x = F.scaled_dot_product_attention(x, x, x)
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(x, x, x, is_causal=CAUSAL)


@pytest.mark.parametrize(("cls", "calls"), [(ThroughF, 1), (ThroughAlias, 1), (Breaking, 2)])
def test_compiled_twins_share_code_but_not_graphs(cls, calls, device, launches):
    torch.compiler.reset()
    original, swapped, _ = twins(nn.Sequential(cls()))
    x = torch.randn(1, 2, 5, 8, device=device)
    original, swapped = (torch.compile(each, backend="aot_eager") for each in (original, swapped))
    expected = original(x)
    assert_same(swapped(x), expected)
    assert torch.equal(original(x), expected)
    assert len(launches) == calls


class Counting(nn.Module):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return F.scaled_dot_product_attention(x, x, x)


class InParent(ThroughF):
    def forward(self, x):
        return 1 + super().forward(x)


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = sdpa

    def forward(self, x):
        return self.attend(x, x, x)


class Importing(nn.Module):
    def forward(self, x):
        import torch.nn.functional as functional

        return functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("cls", [Counting, InParent, Stored, Importing])
def test_calls_beyond_the_globals_are_reached(cls, device, launches):
    original, swapped, _ = twins(cls(), strict=True)
    x, calls = torch.randn(1, 2, 5, 8, device=device), CALLS
    assert_same(swapped(x), original(x))
    assert len(launches) == 1 and calls + 2 * (cls is Counting) == CALLS


class ByHand(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


def without_flash():
    module = CausalSelfAttention()
    module.flash = False
    return module


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (ByHand, "its own code"),
        (without_flash, "`flash` is False"),
    ],
)
def test_what_cannot_be_redirected_is_reported(build, reason):
    report = ff.swap(nn.Sequential(build()))
    assert not report.swapped and reason in report.skipped["0"]


def other_library(q, k, v):
    return q + k + v


class Switches(nn.Module):
    def __init__(self, use_flash_attn=False, kernel="sdpa"):
        super().__init__()
        self.use_flash_attn, self.config = use_flash_attn, types.SimpleNamespace(kernel=kernel)

    def attend(self, x):
        if self.config.kernel in ("xformers", "sage") or CAUSAL:
            return other_library(x, x, x)
        return helper(x)

    def forward(self, x):
        return other_library(x, x, x) if self.use_flash_attn and x.is_cuda else self.attend(x)


def test_a_switch_counts_by_where_it_leads(device, launches):
    for module, setting in ((Switches(True), "is True"), (Switches(kernel="sage"), "is 'sage'")):
        with pytest.raises(ValueError, match=f"does not call .* {setting}"):
            ff.swap(module, strict=True)
    original, swapped, _ = twins(Switches(), strict=True)
    x = torch.randn(1, 2, 5, 8, device=device)
    assert_same(swapped(x), original(x))
    assert ran(launches) == {"attention"}


def test_nanogpt_style_block(device, launches):
    original, swapped, report = twins(randomise(Block()).to(device), strict=True)
    assert list(report.swapped) == ["norm", "attn"]
    x = torch.randn(2, 9, 16, device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    assert ran(launches) == {"attention", "norm"}


def test_timm_vision_transformer(device, launches):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(
        img_size=8, patch_size=4, embed_dim=16, depth=1, num_heads=2, num_classes=3, qk_norm=True
    )
    original, swapped, report = twins(randomise(model).to(device), strict=True)
    assert not report.skipped
    images = torch.randn(2, 3, 8, 8, device=device)
    assert_same_step(swapped, original, lambda model: model(images))
    assert ran(launches) == {"attention", "norm"}
