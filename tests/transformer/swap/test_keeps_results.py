"""Code that sample inputs cannot tell from a formula. The untouched twin has the right value."""

import gc
import inspect
import random
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.transformer import GPT, GPTConfig, make_model
from tests.transformer.swap.helpers import pair_of, same
from tests.transformer.swap.small_modules import Attention, Caller, Gated

pytestmark = pytest.mark.filterwarnings("ignore::fusedformer.FallbackWarning")


# Branches and operations that sample inputs do not reach.


def test_eps_depends_on_dtype():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.g = nn.Parameter(torch.ones(16))

        def forward(self, x):
            eps = 1e-5 if x.dtype == torch.float32 else 1e-3
            return (
                (x - x.mean(-1, keepdim=True))
                * (x.var(-1, unbiased=False, keepdim=True) + eps).rsqrt()
                * self.g
            )

    x = (0.02 * torch.randn(6, 16)).half()
    same(pair_of(Norm().half()), lambda m: m(x), 0.05)


def test_block_turns_autocast_off():
    class Island(Gated):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x.float())

    x = 1000 * torch.randn(6, 16)
    with torch.autocast("cpu", torch.half):
        same(pair_of(Island()), lambda m: m(x), 0.05)


def test_window_in_pasted_attention():
    class Window(Attention):
        def edit(self, s):
            return s.masked_fill(
                torch.arange(s.size(-2))[:, None] - torch.arange(s.size(-1)) > 16, -1e9
            )

    x = torch.randn(1, 40, 16)
    same(pair_of(Window()), lambda m: m(x, x, x))


def test_norm_detects_channels_first():
    class Either(nn.LayerNorm):
        def forward(self, x):
            if x.dim() == 4 and x.shape[1] == self.normalized_shape[0]:
                return super().forward(x.movedim(1, -1)).movedim(-1, 1)
            return super().forward(x)

    x = torch.randn(1, 8, 8, 8)
    same(pair_of(Either(8)), lambda m: m(x))


def test_block_clamps():
    block = GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2)).blocks[0]

    class Clamped(type(block)):
        def forward(self, x):
            return super().forward(x).clamp(-20, 20)

    block.__class__ = Clamped
    x = 30 * torch.randn(1, 4, 16)
    same(pair_of(block), lambda m: m(x))


def test_stochastic_depth():
    class Skips(Gated):
        def forward(self, x):
            return x * 0 if self.training and random.random() < 0.02 else super().forward(x)

    x = torch.randn(1, 16)

    def run(m):
        random.seed(1)
        return torch.stack([m.train()(x) for _ in range(30)])

    random.seed(0)
    same(pair_of(Skips()), run)


# What `forward` does besides returning.


def test_auxiliary_loss_is_stored():
    class Sparse(nn.Module):
        def __init__(self):
            super().__init__()
            self.w_1, self.w_2, self.dropout = nn.Linear(16, 32), nn.Linear(32, 16), nn.Dropout(0.1)
            self.l1 = torch.zeros(())

        def forward(self, x):
            h = F.relu(self.w_1(x))
            self.l1 = h.abs().mean()
            return self.w_2(self.dropout(h))

    x = torch.randn(2, 3, 16)
    same(pair_of(Sparse()), lambda m: (m(x), m.l1)[1])


def test_checkpointing_inside_forward_stays():
    class Frugal(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16), nn.Dropout(0.1)
            )

        def forward(self, x):
            return checkpoint(self.net, x, use_reentrant=False)

    def saved(m):
        sizes = []
        with (
            torch.autograd.graph.saved_tensors_hooks(
                lambda t: (sizes.append(t.numel()), t)[1], lambda t: t
            ),
            ff.interpret(),
        ):
            m.train()(torch.randn(8, 12, 16, requires_grad=True))
        return sum(sizes)

    before, after = map(saved, pair_of(Frugal()))
    assert after <= before


# Code that worked before the swap.


def test_pasted_attention_takes_a_4d_mask():
    class AnyMask(Attention):
        def shape(self, mask):
            return mask.unsqueeze(1) if mask.dim() == 3 else mask

    x = torch.randn(2, 6, 16)
    same(pair_of(AnyMask()), lambda m: m(x, x, x, torch.ones(2, 1, 1, 6)))


def test_scalar_gain_inside_a_layer():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.g, self.eps = nn.Parameter(torch.ones(1)), 1e-5

        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.g

    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(2, 6, 16)
    layer.norm1, layer.norm2 = Norm(), Norm()
    same(pair_of(layer), lambda m: m.train()(x))


def test_fx_and_export_by_name():
    x = torch.randn(2, 2, 6, 16)
    same([torch.fx.symbolic_trace(m) for m in pair_of(nn.Sequential(Caller()))], lambda m: m(x))
    shapes = {"input": {0: torch.export.Dim("b")}}
    same(
        pair_of(nn.LayerNorm(16)),
        lambda m: torch.export.export(m, (x,), dynamic_shapes=shapes).module()(x),
    )


def test_parametrised_module_is_removable_and_freed():
    m = parametrizations.weight_norm(nn.MultiheadAttention(16, 2), "in_proj_weight")
    ff.swap(m)
    parametrize.remove_parametrizations(m, "in_proj_weight")
    weight = weakref.ref(m.out_proj.weight)
    del m
    gc.collect()
    assert weight() is None


def test_other_threads_keep_their_random_numbers():
    model, draws, done = make_model(11, 11, N=1, d_model=32, d_ff=64, h=4), [], threading.Event()

    def draw():
        while not done.is_set():
            draws.append(torch.randint(2**62, ()).item())

    thread = threading.Thread(target=draw)
    thread.start()
    ff.swap(model)
    done.set()
    thread.join()
    assert len(draws) == len(set(draws))


def test_drop_in_installed_globally(monkeypatch, launches):
    x = torch.randn(1, 2, 8, 16)
    pair = pair_of(Caller())
    expected = pair[0](x)
    monkeypatch.setattr(F, "scaled_dot_product_attention", ff.scaled_dot_product_attention)
    same([lambda x: expected, pair[1]], lambda m: m(x))
    assert launches and ff.swap(Caller(), strict=True).swapped


@pytest.mark.parametrize("build", [Caller, Gated, lambda: nn.LayerNorm(16)])
def test_forward_mode_tangent(build):
    x = torch.randn(1, 2, 5, 16)

    def tangent(module):
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(dual + module(dual)).tangent

    same(pair_of(build()), tangent)


def test_forward_keeps_its_signature():
    for module in (Attention(), Caller(), Gated(), nn.MultiheadAttention(8, 2), nn.RMSNorm(8)):
        original, swapped = pair_of(module)
        assert type(swapped) is not type(original)
        assert inspect.signature(swapped.forward) == inspect.signature(original.forward)


def test_input_that_only_broadcasts_against_the_weight():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.g = nn.Parameter(torch.randn(16))

        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.g

    x = torch.randn(5, 1)
    same(pair_of(Norm()), lambda m: m(x))
