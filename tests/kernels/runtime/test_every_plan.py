"""Every op, through changing sizes, strides and alignments: a plan does what the host code does."""

import random
from functools import partial

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.activation.gated import gated_linear
from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.plans.cache import PlanCache
from fusedformer.kernels.runtime.plans.values import map_leaves
from fusedformer.kernels.runtime.torch_compat import tree_leaves

D = 16


class Draw:
    """The inputs of one call. Its lengths lie around 1, 16 and the edges of tiles."""

    def __init__(self, seed, device, lengths):
        self.pick, self.device = random.Random(seed).choice, device
        self.batch, self.length = self.pick([1, 2]), self.pick(lengths)
        self.keys = self.length + self.pick([0, 0, 1, 15, 16])

    def floats(self, *shape):
        """Dense, or cut out of wider rows, or shifted by an element."""
        room, start = self.pick([(0, 0), (0, 0), (0, 0), (16, 0), (3, 1)])
        wide = torch.randn(*shape[:-1], shape[-1] + room, device=self.device)
        return wide[..., start : start + shape[-1]]

    def rows(self):
        return self.floats(self.batch, self.length, D)

    def vector(self):
        return self.floats(D)

    def heads(self, count, length):
        return self.floats(self.batch, length, count, D).transpose(1, 2)

    def qkv(self, queries=None):
        return self.heads(2, queries or self.length), *(self.heads(1, self.keys) for _ in "kv")

    def tables(self):
        return tuple(self.floats(self.keys, D // 2).clamp(-1, 1) for _ in ("cos", "sin"))

    def integers(self, below, *shape):
        return torch.randint(below, shape, device=self.device, dtype=torch.int32)


def with_options(function, draw, **options):
    return partial(function, **options), *draw.qkv()


def varlen(draw):
    bounds = torch.tensor([0, draw.length // 2, draw.length], device=draw.device)
    sizes = (bounds, bounds, draw.length, draw.length)
    tokens = (draw.floats(draw.length, 2, D) for _ in "qkv")
    return lambda *qkv: ff.varlen_attention(*qkv, *sizes, causal=True), *tokens


def paged(draw):
    pages = -(-draw.keys // 16)
    cache = [draw.floats(4, 1, 16, D) for _ in "kv"]
    options = {"kv_lengths": draw.integers(draw.keys, draw.batch)}
    options["block_table"] = draw.integers(4, draw.batch, pages)
    return lambda q: ff.attention(q.detach(), *cache, **options), draw.heads(2, 1)


def rotation(function, draw, *weights):
    cos, sin = draw.tables()
    return lambda *inputs: function(*inputs, cos, sin), *draw.qkv()[:2], *weights


def loss(draw):
    labels = draw.integers(5, draw.batch, draw.length).long()
    return lambda x, w: ff.linear_cross_entropy(x, w, labels), draw.rows(), draw.floats(5, D)


def mask(draw):
    return draw.integers(2, draw.batch, 1, draw.length, draw.keys).bool()


CALLS = {
    "layer_norm": lambda d: (lambda x, w: ff.layer_norm(x, D, w, w), d.rows(), d.vector()),
    "rms_norm": lambda d: (lambda x, w: ff.rms_norm(x, D, w), d.heads(2, d.length), d.vector()),
    "add_norm": lambda d: (partial(ff.add_norm, dropout_p=0.2), d.rows(), d.rows(), d.vector()),
    "rope_qk": partial(rotation, ff.rope_qk),
    "normed rope": lambda d: rotation(rms_norm_rope_qk, d, d.vector(), d.vector()),
    "swiglu": lambda d: (ff.swiglu, d.rows(), d.rows()),
    "gated_linear": lambda d: (gated_linear, d.rows(), d.rows(), d.floats(4, D)),
    "bias_relu": lambda d: (partial(ff.bias_relu_dropout, dropout_p=0.2), d.rows(), d.vector()),
    "loss": loss,
    "causal": lambda d: with_options(ff.attention, d, causal=True, q_offset=d.keys - d.length),
    "GQA decode": lambda d: (ff.attention, *d.qkv(queries=1)),
    "mask": lambda d: with_options(ff.attention, d, mask=mask(d)),
    "dropout": lambda d: with_options(ff.attention, d, dropout_p=0.2),
    "rope": lambda d: with_options(ff.attention, d, rope=ff.RopeTables(*d.tables())),
    "lse": lambda d: with_options(ff.attention_with_lse, d, window=(3, 3), q_offset=0),
    "bias": lambda d: (ff.scaled_dot_product_attention, *d.qkv(), d.floats(d.length, d.keys)),
    "varlen": varlen,
    "paged": paged,
}


def results(call, inputs, training):
    """The outputs and gradients, and the next random number."""
    torch.manual_seed(1)
    inputs = [x.detach().requires_grad_(training) for x in inputs]
    outputs = list(tree_leaves(call(*inputs)))
    if outputs[0].requires_grad:
        outputs += torch.autograd.grad(outputs, inputs, [y.detach() for y in outputs])
    return [*outputs, torch.rand(1, device=inputs[0].device)]


@pytest.fixture
def misses(monkeypatch):
    """Grows by the name of each planned function that finds no plan for a call."""
    names, miss = [], PlanCache.miss

    def counted(cache, args, kwargs):
        names.append(cache.function.__name__)
        return miss(cache, args, kwargs)

    monkeypatch.setattr(PlanCache, "miss", counted)
    return names


def assert_planned_alike(name, observe, misses, draws):
    """Repeat each drawn call until it is replayed whole. What is observed must never change."""
    for step, draw in enumerate(draws):
        call, *inputs = CALLS[name](draw)
        training = step % 3 > 0
        with without_plans():
            expected = observe(call, inputs, training)
        for _ in range(5):
            misses.clear()
            assert observe(call, inputs, training) == expected
            if not misses:
                break
        assert not misses


def layout(leaf):
    """All that a kernel or a caller gets, but for addresses and values."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.data_ptr() % 16
    return type(leaf), getattr(leaf, "value", leaf)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_launches_with_the_same_arguments(place, name, misses, monkeypatch):
    log = []

    def describe(launch, device):
        log.append((launch.name, launch.grid, map_leaves(layout, launch.args), launch.options))

    def observe(*call):
        log.clear()
        return map_leaves(layout, results(*call)), log.copy()

    lengths = [1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 255, 600]
    with ff.interpret():
        for module in ("launch", "plans.launches"):
            monkeypatch.setattr(f"fusedformer.kernels.runtime.{module}.run_launch", describe)
        draws = (Draw(seed, place, lengths) for seed in range(18))
        assert_planned_alike(name, observe, misses, draws)


def bits(*call):
    return [x.detach().cpu().numpy().tobytes() for x in results(*call)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits(name, device, misses):
    draws = (Draw(seed, device, [1, 15, 16, 17, 33]) for seed in range(8))
    assert_planned_alike(name, bits, misses, draws)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["add_norm", "normed rope", "swiglu", "GQA decode"])
def test_the_same_bits_from_triton_s_launcher(name, misses):
    draws = (Draw(seed, "cuda", [1, 16, 17]) for seed in range(6))
    assert_planned_alike(name, bits, misses, draws)
