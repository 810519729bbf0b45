"""Changes after the swap, and patches on either side of it. The twin has the right value."""

import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer.transformer import GPT, GPTConfig
from fusedformer.transformer.fused.plain import require_plain
from fusedformer.transformer.training.losses import FusedTextLoss
from tests.transformer.swap import small_modules
from tests.transformer.swap.helpers import pair_of, same
from tests.transformer.swap.small_modules import Attention, Caller, Gated

pytestmark = pytest.mark.filterwarnings("ignore::fusedformer.FallbackWarning")


def test_setting_of_a_gated_block():
    pair, x = pair_of(Gated()), torch.randn(3, 16)
    for m in pair:
        m.scale = 0.5
    same(pair, lambda m: m(x))


@pytest.mark.parametrize("name", ["optional", "tensor", "_private", "by_class", "config"])
def test_setting_of_pasted_attention(name):
    class Knobs(Attention):
        by_class = 1.0

        def __init__(self):
            super().__init__()
            self.optional, self.tensor, self._private = None, torch.ones(()), 1.0
            self.config = types.SimpleNamespace(t=1.0)

        def edit(self, s):
            s = s * self.tensor * self._private * self.by_class * self.config.t
            return s if self.optional is None else s * self.optional

    pair, x = pair_of(Knobs()), torch.randn(1, 6, 16)
    for m in pair:
        owner, key = (m.config, "t") if name == "config" else (m, name)
        setattr(owner, key, torch.tensor(10.0) if name == "tensor" else 10.0)
    same(pair, lambda m: m(x, x, x))


def test_edited_tril():
    pair, tokens = (
        pair_of(GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2))),
        torch.randint(20, (2, 8)),
    )
    for m in pair:
        m.blocks[0].sa.heads[1].tril.fill_(1)
    same(pair, lambda m: m(tokens)[0])


def test_fused_loss_of_an_edited_model():
    gpt, tokens = GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2)), torch.randint(20, (2, 8))
    gpt.blocks[0].sa.heads[1].scale = 30.0
    with pytest.raises(ValueError, match="differ from one another"):
        FusedTextLoss(gpt)(tokens, tokens)


def test_global_changes_under_compile(monkeypatch):
    pair, x = (
        [torch.compile(m, backend="aot_eager") for m in pair_of(Caller())],
        torch.randn(1, 1, 4, 16),
    )
    same(pair, lambda m: m(x))
    monkeypatch.setitem(vars(small_modules), "SCALE", 0.01)
    same(pair, lambda m: m(x))


def test_torch_patched_before():
    x, norm, sdpa = torch.randn(1, 1, 4, 16), nn.LayerNorm.forward, F.scaled_dot_product_attention
    with mock.patch.object(nn.LayerNorm, "forward", lambda self, x: 2 * norm(self, x)):
        same(pair_of(nn.LayerNorm(16)), lambda m: m(x))
    with mock.patch.object(F, "scaled_dot_product_attention", lambda *a, **k: 2 * sdpa(*a, **k)):
        same(pair_of(Caller()), lambda m: m(x))


def test_method_patched_after():
    pair, x = (
        pair_of(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)),
        torch.randn(1, 4, 16),
    )
    for m in pair:
        m.train()._ff_block = lambda x: 0 * x
    same(pair, lambda m: m(x))


def test_a_new_eps_still_runs_the_kernel(launches):
    pair, x = pair_of(nn.LayerNorm(16)), torch.randn(3, 16)
    for m in pair:
        m.eps = 0.5
    same(pair, lambda m: m(x))
    assert len(launches) == 1


def test_a_change_that_cannot_be_read_warns_until_it_is_undone(launches):
    pair, x = pair_of(Gated()), torch.randn(3, 16)
    for m in pair:
        m.act = nn.Softplus()
    with pytest.warns(ff.FallbackWarning, match="softplus"):
        same(pair, lambda m: m(x))
    assert not launches
    for m in pair:
        m.act = nn.GELU()
    same(pair, lambda m: m(x))
    assert launches


PATCHES = {
    "the activation's class": (nn.SiLU, "forward", lambda self, x: x.tanh()),
    "a function of torch": (F, "silu", lambda x, inplace=False: x.tanh()),
    "the linear layers' class": (nn.Linear, "forward", lambda self, x: x @ self.weight.T),
    "the module's class": (Gated, "forward", lambda self, x: self.down(self.up(x))),
    "the code of a function": (Gated.forward, "__code__", (lambda self, x: -x).__code__),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PATCHES)
def test_patch_after_the_swap(name, compiled, monkeypatch):
    torch.compiler.reset()
    (original, swapped), x = pair_of(Gated()), torch.randn(3, 16)
    pair = (
        original,
        torch.compile(swapped, backend="eager", fullgraph=True) if compiled else swapped,
    )
    same(pair, lambda m: m(x))
    monkeypatch.setattr(*PATCHES[name])
    same(pair, lambda m: m(x))


def test_edits_under_compile():
    torch.compiler.reset()
    pair = pair_of(GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2)))
    compiled = pair[0], torch.compile(pair[1], backend="eager", fullgraph=True)
    tokens = torch.randint(20, (2, 8))
    same(compiled, lambda m: m(tokens)[0])
    for m in pair:
        m.blocks[0].sa.heads[1].tril.fill_(1)
    same(compiled, lambda m: m(tokens)[0])
    for m in pair:
        m.blocks[0].ln1.eps = 0.5
    same(compiled, lambda m: m(tokens)[0])


EDITS = {
    "tril": lambda gpt: gpt.blocks[0].sa.heads[1].tril.fill_(1),
    "one head's dropout": lambda gpt: setattr(gpt.blocks[0].sa.heads[1].dropout, "p", 0.5),
    "a hook": lambda gpt: gpt.blocks[0].ffwd.register_forward_hook(lambda *_: None),
    "another layer": lambda gpt: gpt.blocks[0].ffwd.net.__setitem__(1, nn.GELU()),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_fused_wiring_refuses_a_model_edited_since_its_last_use(name):
    gpt = GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2))
    require_plain(gpt, GPT)
    EDITS[name](gpt)
    with pytest.raises(ValueError, match="as it was built"):
        require_plain(gpt, GPT)


def test_the_fused_wiring_refuses_a_patched_class(monkeypatch):
    gpt = GPT(GPTConfig(20, n_layer=1, n_embd=16, n_head=2))
    require_plain(gpt, GPT)
    monkeypatch.setattr(type(gpt.blocks[0]), "forward", lambda self, x: x)
    with pytest.raises(ValueError, match=r"Block\.forward is patched"):
        require_plain(gpt, GPT)
