"""Classes with the reference models' structure that compute something else must be left alone."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedformer.transformer.swap.api import swap
from tests.transformer.reference import pasted, tiny


def far(scores, reach):
    rows, columns = (torch.arange(size) for size in scores.shape[-2:])
    return (rows[:, None] - columns).abs() > reach


def through(self, x, mask, layer=lambda each, *arguments: each(*arguments)):
    for each in self.layers:
        x = layer(each, x, mask)
    return self.norm(x)


def layer_drop(draw):
    def sometimes(each, x, mask):
        return x if each.training and draw() < 1e-3 else each(x, mask)

    return lambda self, x, mask: through(self, x, mask, sometimes)


def recomputed(each, x, mask):
    return checkpoint(each, x, mask, use_reentrant=False) if each.training else each(x, mask)


def decoder_layer(self_mask=lambda mask: mask, memory_of=lambda memory: memory):
    def forward(self, x, memory, src_mask, tgt_mask):
        return pasted.DecoderLayer.forward(
            self, x, memory_of(memory), src_mask, self_mask(tgt_mask)
        )

    return forward


def attention(change):
    return lambda self, query, key, value, mask=None: change(
        lambda *arguments: pasted.Attention.forward(self, *arguments), query, key, value, mask
    )


score = pasted.Attention.score
head_score = pasted.NotebookHead.score
ATTENTION = "encoder.layers.0.self_attn"
NETWORK = "encoder.layers.0.feed_forward"

# By description: the module to change, its method, and the new one.
ENCODER_DECODER = {
    "scaled by d_model": (ATTENTION, "score", lambda s, q, k: score(s, q, k) / s.h**0.5),
    "scale off by 1%": (ATTENTION, "score", lambda s, q, k: score(s, q, k) * 1.01),
    "clamped scores": (ATTENTION, "score", lambda s, q, k: score(s, q, k).clamp(-50, 50)),
    "detached keys": (ATTENTION, "score", lambda s, q, k: score(s, q, k.detach())),
    "local window": (
        ATTENTION,
        "weigh",
        lambda s, x: s.dropout(x.masked_fill(far(x, 512), -1e9).softmax(-1)),
    ),
    "true hides": (ATTENTION, "hide", lambda s, x, mask: x.masked_fill(mask != 0, -1e9)),
    "only positive shows": (ATTENTION, "hide", lambda s, x, mask: x.masked_fill(mask <= 0, -1e9)),
    "-inf": (ATTENTION, "hide", lambda s, x, mask: x.masked_fill(mask == 0, -torch.inf)),
    "added mask": (ATTENTION, "hide", lambda s, x, mask: x - 1e9 * (mask == 0)),
    "no dropout": (ATTENTION, "weigh", lambda s, x: x.softmax(-1)),
    "dropout on scores": (ATTENTION, "weigh", lambda s, x: s.dropout(x).softmax(-1)),
    "dropout always on": (ATTENTION, "weigh", lambda s, x: F.dropout(x.softmax(-1), s.dropout.p)),
    "keys as values": (ATTENTION, "forward", attention(lambda f, q, k, v, m: f(q, k, k, m))),
    "own residual": (ATTENTION, "forward", attention(lambda f, q, k, v, m: q + f(q, k, v, m))),
    "gelu": (NETWORK, "forward", lambda s, x: s.w_2(s.dropout(F.gelu(s.w_1(x))))),
    "relu6": (NETWORK, "forward", lambda s, x: s.w_2(s.dropout(F.relu6(s.w_1(x))))),
    "late dropout": (NETWORK, "forward", lambda s, x: s.dropout(s.w_2(s.w_1(x).relu()))),
    "post-norm": (
        "encoder.layers.0.sublayer.1",
        "forward",
        lambda s, x, inner: s.norm(x + s.dropout(inner(x))),
    ),
    "dropout on the sum": (
        "decoder.layers.0.sublayer.0",
        "forward",
        lambda s, x, inner: s.dropout(x + inner(s.norm(x))),
    ),
    "mask ignored": ("decoder.layers.0", "forward", decoder_layer(self_mask=lambda mask: None)),
    "memory detached": ("decoder.layers.0", "forward", decoder_layer(memory_of=torch.detach)),
    "masks in the other order": (
        "decoder",
        "forward",
        lambda s, x, memory, tgt_mask, src_mask: pasted.Decoder.forward(
            s, x, memory, src_mask, tgt_mask
        ),
    ),
    "norm first": ("encoder", "forward", lambda s, x, mask: s.layers[0](s.norm(x), mask)),
    "LayerDrop by torch": ("encoder", "forward", layer_drop(lambda: torch.rand(()))),
    "LayerDrop by random": ("encoder", "forward", layer_drop(random.random)),
    "LayerDrop by numpy": ("encoder", "forward", layer_drop(np.random.random)),
    "checkpointed": ("encoder", "forward", lambda s, x, mask: through(s, x, mask, recomputed)),
}

HEAD = "blocks.0.sa.heads.1"
GPT = {
    "unscaled": (HEAD, "score", lambda s, x, q, k: q @ k.mT),
    "one head with the other scale": (HEAD, "score", pasted.ScriptHead.score),
    "q and k exchanged": (HEAD, "score", lambda s, x, q, k: head_score(s, x, k, q)),
    "softcap": (HEAD, "score", lambda s, x, q, k: 50 * (head_score(s, x, q, k) / 50).tanh()),
    "window in the code": (
        HEAD,
        "score",
        lambda s, x, q, k: head_score(s, x, q, k).masked_fill(far(q @ k.mT, 10), -torch.inf),
    ),
    "not causal": (
        HEAD,
        "forward",
        lambda s, x: s.dropout(s.score(x, s.query(x), s.key(x)).softmax(-1)) @ s.value(x),
    ),
    "heads reversed": (
        "blocks.0.sa",
        "forward",
        lambda s, x: s.dropout(s.proj(torch.cat([h(x) for h in reversed(s.heads)], -1))),
    ),
    "no output dropout": (
        "blocks.0.sa",
        "forward",
        lambda s, x: s.proj(torch.cat([h(x) for h in s.heads], -1)),
    ),
    "halved network": ("blocks.0.ffwd", "forward", lambda s, x: s.net(x) / 2),
    "parallel block": ("blocks.0", "forward", lambda s, x: x + s.sa(s.ln1(x)) + s.ffwd(s.ln2(x))),
    "one norm twice": (
        "blocks.0",
        "forward",
        lambda s, x: (y := x + s.sa(s.ln1(x))) + s.ffwd(s.ln1(y)),
    ),
}


def alter(model, path, method, function):
    module = model.get_submodule(path)
    module.__class__ = type("LookAlike", (type(module),), {method: function})
    # Connections and heads are judged along with the module that holds them.
    return path.split(".sublayer")[0].split(".heads")[0]


def require_left_alone(model, path, batch):
    naive = copy.deepcopy(model.eval())
    report = swap(model)
    assert path in report.skipped
    assert path not in report.swapped
    outputs = []
    for each in (model, naive):
        torch.manual_seed(0)
        outputs.append(each(*batch))
    torch.testing.assert_close(*outputs, equal_nan=True)


@pytest.mark.parametrize("name", ENCODER_DECODER)
def test_encoder_decoder(name):
    model = pasted.Seq2Seq()
    require_left_alone(model, alter(model, *ENCODER_DECODER[name]), tiny.masked_pairs())


@pytest.mark.parametrize("name", GPT)
def test_gpt(name):
    model = pasted.LanguageModel()
    require_left_alone(model, alter(model, *GPT[name]), tiny.text(length=12))


def test_a_harmless_subclass_is_swapped():
    model = pasted.Seq2Seq()
    alter(model, ATTENTION, "score", lambda s, q, k: (q * s.d_k**-0.5) @ k.mT)
    alter(model, "encoder", "forward", through)
    assert not swap(model).skipped


@pytest.mark.parametrize("width", [384, 768])
def test_another_order_of_rounding_is_swapped_at_full_width(width, monkeypatch):
    monkeypatch.setattr(pasted, "n_embd", width)
    monkeypatch.setattr(pasted, "n_head", 8)
    model = nn.ModuleList([pasted.Attention(8, width), pasted.Heads(pasted.ScriptHead)])
    monkeypatch.setattr(pasted.Attention, "score", lambda s, q, k: (q * s.d_k**-0.5) @ k.mT)
    monkeypatch.setattr(
        pasted.ScriptHead, "score", lambda s, x, q, k: q @ (k / k.size(-1) ** 0.5).mT
    )
    assert swap(model, strict=True).swapped.keys() == {"0", "1"}


def test_a_head_with_another_dropout():
    model = pasted.LanguageModel()
    model.get_submodule(HEAD).dropout = nn.AlphaDropout(0.1)
    require_left_alone(model, "blocks.0.sa", tiny.text(length=12))


def test_strict_mode_names_the_look_alike_and_changes_nothing():
    model = pasted.LanguageModel()
    alter(model, *GPT["unscaled"])
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"blocks\.0\.sa"):
        swap(model, strict=True)
    assert classes == [type(module) for module in model.modules()]


def test_an_argument_that_was_not_read_runs_the_original():
    def forward(self, query, key, value, mask=None, gain=1.0):
        return gain * pasted.Attention.forward(self, query, key, value, mask)

    module, x = pasted.Attention(2, 8).eval(), torch.randn(1, 3, 8)
    alter(module, "", "forward", forward)
    assert swap(module).swapped
    torch.testing.assert_close(module(x, x, x, gain=2.0), 2 * module(x, x, x))
