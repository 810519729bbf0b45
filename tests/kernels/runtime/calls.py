"""Calls of every op, drawn at random: sizes, strides and alignments, and then options."""

import random
from functools import partial

import torch

import fusedformer as ff
from fusedformer.kernels.activation.gated import gated
from fusedformer.kernels.rope.normed import rms_norm_rope_qk


class Draw:
    """The inputs of one call. Draws of one `style` have the same options."""

    def __init__(self, seed, device, lengths, style=0, width=16, dtype=torch.float32):
        self.pick, self.choose = random.Random(seed).choice, random.Random(style).choice
        self.device, self.width, self.dtype = device, width, dtype
        self.batch, self.length = self.pick([1, 2]), self.pick(lengths)
        self.keys = self.length + self.pick([0, 0, 1, 15, 16])

    def some(self, **makers):
        """A few of these options, each made by its function."""
        return {name: make() for name, make in makers.items() if self.choose([0, 0, 0, 1])}

    def floats(self, *shape):
        """Dense, or cut out of wider rows, or shifted by an element."""
        room, start = self.pick([(0, 0), (0, 0), (0, 0), (16, 0), (3, 1)])
        wide = torch.randn(*shape[:-1], shape[-1] + room, device=self.device, dtype=self.dtype)
        return wide[..., start : start + shape[-1]]

    def rows(self):
        return self.floats(self.batch, self.length, self.width)

    def vector(self):
        return self.floats(self.width)

    def heads(self, count, length, width=None):
        return self.floats(self.batch, length, count, width or self.width).transpose(1, 2)

    def qkv(self, queries=None):
        return self.heads(2, queries or self.length), *(self.heads(1, self.keys) for _ in "kv")

    def tables(self):
        return tuple(self.floats(self.keys, self.width // 2).clamp(-1, 1) for _ in ("cos", "sin"))

    def integers(self, below, *shape):
        return torch.randint(max(below, 1), shape, device=self.device, dtype=torch.int32)

    def pairs(self, make):
        """A mask or bias, perhaps broadcast along some axes, perhaps expanded again."""
        full = (self.batch, 2, self.length, self.keys)
        values = make(*(self.pick([size, size, 1]) for size in full))
        return self.pick([values, values.expand(full)])

    def mask(self):
        return self.pairs(partial(self.integers, 2)).bool()


def with_options(function, draw, **options):
    return partial(function, **options), *draw.qkv()


def varlen(draw, **options):
    bounds = torch.tensor([0, draw.length // 2, draw.length], device=draw.device)
    sizes = (bounds, bounds, draw.length, draw.length)
    tokens = (draw.floats(draw.length, 2, draw.width) for _ in "qkv")
    return lambda *qkv: ff.varlen_attention(*qkv, *sizes, causal=True, **options), *tokens


def paged(draw):
    cache = [draw.floats(4, 1, 16, draw.width) for _ in "kv"]
    options = {"kv_lengths": draw.integers(draw.keys, draw.batch)}
    options["block_table"] = draw.integers(4, draw.batch, draw.keys // 16 + 1)
    return lambda q: ff.attention(q.detach(), *cache, **options), draw.heads(2, 1)


def joined_qkv(draw):
    def attend(qkv):
        return ff.attention(*(x.transpose(1, 2) for x in qkv.unbind(2)), causal=True)

    return attend, draw.floats(draw.batch, draw.length, 3, 2, draw.width)


def multihead(draw):
    torch.manual_seed(0)
    module = ff.MultiheadAttention(draw.width, 2, 0.2, batch_first=True, device=draw.device)
    options = {"key_padding_mask": draw.integers(2, draw.batch, draw.length).bool()}

    def attend(x):
        return module.requires_grad_(x.requires_grad)(x, x, x, need_weights=False, **options)[0]

    return attend, draw.rows()


def rotation(function, draw, *weights):
    cos, sin = draw.tables()
    return lambda *inputs: function(*inputs, cos, sin), *draw.qkv()[:2], *weights


def loss(draw, function=ff.linear_cross_entropy, **options):
    labels = draw.integers(5, draw.batch, draw.length).long()
    return lambda x, w: function(x, w, labels, **options), draw.rows(), draw.floats(5, draw.width)


CALLS = {
    "layer_norm": lambda d: (lambda x, w: ff.layer_norm(x, d.width, w, w), d.rows(), d.vector()),
    "rms_norm": lambda d: (
        lambda x, w: ff.rms_norm(x, d.width, w),
        d.heads(2, d.length),
        d.vector(),
    ),
    "add_norm": lambda d: (partial(ff.add_norm, dropout_p=0.2), d.rows(), d.rows(), d.vector()),
    "rope_qk": partial(rotation, ff.rope_qk),
    "normed rope": lambda d: rotation(rms_norm_rope_qk, d, d.vector(), d.vector()),
    "swiglu": lambda d: (ff.swiglu, d.rows(), d.rows()),
    "gated halves": lambda d: (partial(gated, activation="gelu"), d.rows()),
    "bias_relu": lambda d: (partial(ff.bias_relu_dropout, dropout_p=0.2), d.rows(), d.vector()),
    "loss": loss,
    "smoothed loss": partial(loss, function=ff.linear_smoothed_kl, padding_idx=0, smoothing=0.1),
    "causal": lambda d: with_options(ff.attention, d, causal=True, q_offset=d.keys - d.length),
    "GQA decode": lambda d: (ff.attention, *d.qkv(queries=1)),
    "joined qkv": joined_qkv,
    "mask": lambda d: with_options(ff.attention, d, mask=d.mask()),
    "dropout": lambda d: with_options(ff.attention, d, dropout_p=0.2),
    "rope": lambda d: with_options(ff.attention, d, rope=ff.RopeTables(*d.tables())),
    "lse": lambda d: with_options(ff.attention_with_lse, d, window=(3, 3), q_offset=0),
    "bias": lambda d: (
        partial(ff.scaled_dot_product_attention, dropout_p=0.2),
        *d.qkv(),
        d.pairs(d.floats),
    ),
    "multihead": multihead,
    "varlen": varlen,
    "paged": paged,
}


def _score_options(d):
    return d.some(
        dropout_p=lambda: 0.2,
        scale=lambda: 0.3,
        softcap=lambda: 5.0,
        window=lambda: (40, 0),
        rope=lambda: ff.RopeTables(*d.tables(), d.choose([False, True])),
        alibi_slopes=lambda: d.floats(2).float(),
        sinks=lambda: d.floats(2),
        deterministic=lambda: True,
    )


def any_attention(d):
    options = _score_options(d) | d.some(
        causal=lambda: True,
        mask=lambda: d.choose([ff.prepare_mask, torch.clone])(d.mask()),
        bias=lambda: d.pairs(d.floats),
        kv_lengths=lambda: d.integers(d.keys, d.batch),
    )
    offset = d.choose([0, d.keys - d.length, d.integers(1, d.batch)])
    q, k, _ = d.qkv()
    v = d.choose([k, d.heads(1, d.keys), d.heads(1, d.keys, d.pick([16, 24, 64]))])
    function = d.choose([ff.attention, ff.attention_with_lse])
    return partial(function, q_offset=offset, **options), q, k, v


def any_loss(d):
    options = d.some(
        bias=lambda: d.floats(5),
        class_weight=lambda: d.floats(5).abs(),
        label_smoothing=lambda: 0.1,
        softcap=lambda: 5.0,
        z_loss=lambda: 0.1,
        reduction=lambda: d.choose(["sum", "none"]),
        chunk_rows=lambda: d.pick([128, 200]),
    )
    return loss(d, **options)


def any_add_norm(d):
    options = d.some(
        dropout_p=lambda: 0.2,
        kind=lambda: d.choose(["rms", "unbiased_std"]),
        bias=d.vector,
        x_bias=d.vector,
        out_dtype=lambda: torch.float16,
    )
    return partial(ff.add_norm, **options), d.rows(), d.rows().float(), d.vector()


def any_rope(d):
    options = d.some(
        interleaved=lambda: True,
        per_feature=lambda: True,
        positions=lambda: d.integers(d.keys, d.pick([1, d.batch]), d.length),
    )
    x = d.choose([d.rows(), d.heads(2, d.length), d.floats(d.length, d.width)])
    if x.ndim == 2 and "positions" in options:
        options["positions"] = options["positions"][0]
    return partial(ff.rope, **options), x, *d.tables()


CALLS_WITH_OPTIONS = {
    "attention": any_attention,
    "varlen": lambda d: varlen(d, **_score_options(d)),
    "loss": any_loss,
    "add_norm": any_add_norm,
    "rope": any_rope,
}
