"""Modules that call flash-attn, xFormers or FlexAttention."""

import itertools
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from fusedformer import FallbackWarning
from fusedformer.transformer.swap.rules import libraries
from tests.support import naive_flash_attn
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, twins

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

flash_attn = flash_attn_func = xformers = None  # The fixtures import them.


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 48)

    def forward(self, x, *args, **kwargs):
        return self.attend(*self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2), *args, **kwargs)


def assert_runs_kernel(cls, device, launches, *args, shape=(2, 9, 8), **kwargs):
    original, swapped, report = twins(cls().to(device), strict=True)
    x = torch.randn(shape, device=device)
    assert_same_step(swapped, original, lambda model: model(x, *args, **kwargs))
    assert ran(launches) == {"attention"}
    return report


@pytest.fixture
def flash(monkeypatch):
    module = naive_flash_attn.install(monkeypatch)
    monkeypatch.setitem(globals(), "flash_attn", module)
    monkeypatch.setitem(globals(), "flash_attn_func", module.flash_attn_func)
    return module


class Flash(Projects):
    def attend(self, q, k, v, **options):
        return flash_attn_func(q[:, 3:], k[:, :, :1], v[:, :, :1], 0.0, 0.3, **options)


class FlashPacked(Projects):
    def attend(self, q, k, v, **options):
        return flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **options)


class FlashVarlen(Projects):
    def attend(self, q, k, v, **options):
        ends = torch.tensor([0, 4, 11, 18], dtype=torch.int32, device=q.device)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        return flash_attn.flash_attn_varlen_func(q, k, v, ends, ends, 7, 7, **options)


@pytest.mark.parametrize("cls", [Flash, FlashPacked, FlashVarlen])
def test_flash_attn(cls, flash, device, launches):
    options = {"causal": True, "window_size": (4, 0), "softcap": 2.0}
    report = assert_runs_kernel(cls, device, launches, **options)
    assert "flash_attn" in report.swapped[""]


def test_flash_attn_gets_what_the_kernels_refuse(flash, device, launches):
    class Probabilities(Projects):
        def attend(self, q, k, v):
            return flash_attn_func(q, k, v, 0.5, return_attn_probs=True)

    swapped = twins(Probabilities().to(device))[1]
    with pytest.warns(FallbackWarning, match="flash_attn_func"):
        assert swapped(torch.randn(1, 5, 8, device=device))[2].shape == (1, 2, 5, 5)
    assert flash.calls and not launches


def test_a_wrapper_around_flash_attn_is_not_skipped(flash, device, monkeypatch):
    original, swapped, _ = twins(FlashPacked().to(device))
    monkeypatch.setattr(flash, "flash_attn_qkvpacked_func", lambda qkv: 2 * qkv)
    x = torch.randn(1, 5, 8, device=device)
    with pytest.warns(FallbackWarning, match="has changed"):
        assert_same(swapped(x), original(x))


def test_either_side_of_a_switch_is_reached(flash, device, launches):
    class Either(Projects):
        use_flash_attn = True

        def attend(self, q, k, v):
            if self.use_flash_attn:
                return flash_attn_func(q, k, v)
            return F.scaled_dot_product_attention(q, k, v)

    _, swapped, report = twins(Either().to(device))
    assert "(its flash_attn_func call)" in report.swapped[""]
    swapped(torch.randn(1, 5, 8, device=device))
    swapped.use_flash_attn = False
    swapped(torch.randn(1, 5, 8, device=device))
    assert len(launches) == 2 and not flash.calls


def naive_xformers():
    """`xformers.ops`, from its documentation. A bias gives the bools that it stands for."""

    def memory_efficient_attention(
        query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None
    ):
        q, k, v = (x.movedim(1, -2) for x in (query, key, value))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if hasattr(attn_bias, "visible"):
            visible = attn_bias.visible(*scores.shape[-2:]).to(q.device)
            scores = scores.masked_fill(~visible, -float("inf"))
        elif attn_bias is not None:
            scores = scores + attn_bias
        return (scores.softmax(-1) @ v).movedim(-2, 1)

    ops = types.ModuleType("xformers.ops")
    ops.memory_efficient_attention = types.FunctionType(
        memory_efficient_attention.__code__, vars(ops), None, (None, 0.0, None)
    )
    ops.memory_efficient_attention.__kwdefaults__ = {"op": None, "output_dtype": None}
    return ops


@pytest.fixture
def _xformers(monkeypatch):
    package = types.ModuleType("xformers")
    package.ops = naive_xformers()
    monkeypatch.setitem(sys.modules, "xformers", package)
    monkeypatch.setitem(globals(), "xformers", package)


def xformers_bias(name, starts=None):
    def block(rows, columns):
        shift = columns - rows if "BottomRight" in name else 0
        is_causal = "Causal" in name or "Triangular" in name
        return torch.ones(rows, columns, dtype=torch.bool).tril(shift if is_causal else columns)

    def visible(self, rows, columns):
        spans = zip(*map(itertools.pairwise, starts or ([0, rows], [0, columns])), strict=True)
        return torch.block_diag(*(block(b - a, d - c) for (a, b), (c, d) in spans))

    bias = type(name, (), {"visible": visible, "__module__": "xformers.ops.fmha.attn_bias"})()
    for side, each in zip("qk", starts or (), strict=False):
        info = types.SimpleNamespace(seqstart=torch.tensor(each, dtype=torch.int32), max_seqlen=6)
        setattr(bias, f"{side}_seqinfo", info)
    return bias


class XFormers(Projects):
    def attend(self, q, k, v, bias=None, lay_out=lambda x: x):
        q, k, v = map(lay_out, (q[:, 2:], k, v))
        return xformers.ops.memory_efficient_attention(q, k, v, bias, scale=0.3)


@pytest.mark.usefixtures("_xformers")
@pytest.mark.parametrize("name", libraries._BIASES)
def test_xformers_biases(name, device, launches):
    bias = xformers_bias(name, ([0, 2, 7], [0, 3, 9]) if "Block" in name else None)
    assert_runs_kernel(XFormers, device, launches, bias, shape=(1, 9, 8))


@pytest.mark.usefixtures("_xformers")
@pytest.mark.parametrize("heads", [(), (2,), (2, 2)])
def test_xformers_layouts_with_a_dense_bias(heads, device, launches):
    bias = torch.randn(2, *heads, 7, 9, device=device)
    assert_runs_kernel(
        XFormers, device, launches, bias, lambda x: x.reshape(*x.shape[:2], *heads, -1)
    )


@pytest.mark.usefixtures("_xformers")
def test_xformers_gets_a_bias_that_is_not_known(device, launches):
    original, swapped, _ = twins(XFormers().to(device))
    given = torch.randn(1, 9, 8, device=device), xformers_bias("LowerTriangularMaskWithGaps")
    with pytest.warns(FallbackWarning, match="LowerTriangularMaskWithGaps"):
        assert_same(swapped(*given), original(*given))
    assert not launches


class Flex(Projects):
    def attend(self, q, k, v, **options):
        return flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.3, **options)


class DenseTwin(Projects):
    """FlexAttention has no backward pass on a CPU."""

    def attend(self, q, k, v, block_mask):
        sizes = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        indices = torch.meshgrid([torch.arange(n, device=q.device) for n in sizes], indexing="ij")
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, block_mask.mask_mod(*indices), scale=0.3)


def flex_twins(device):
    swapped, twin = Flex().to(device), DenseTwin().to(device)
    twin.load_state_dict(swapped.state_dict())
    assert "(its flex_attention call)" in ff.swap(swapped).swapped[""]
    return swapped, twin


def test_flex_follows_what_its_mask_reads(device, launches, monkeypatch):
    swapped, twin = flex_twins(device)
    state = types.SimpleNamespace(
        documents=torch.arange(18, device=device).view(2, 9) // 4, ahead=0
    )

    def mask_mod(b, h, q, k):
        return (state.documents[b, q] == state.documents[b, k]) & (k <= q + h + state.ahead)

    # Samples and heads share the one block, but not what is visible in it.
    block_mask = create_block_mask(mask_mod, None, None, 9, 9, device=device)
    prepared, prepare = [], libraries.prepare_mask
    monkeypatch.setattr(libraries, "prepare_mask", lambda m: prepared.append(m) or prepare(m))
    x = torch.randn(2, 9, 8, device=device)
    assert_same_step(swapped, twin, lambda model: model(x, block_mask=block_mask))
    changes = (lambda: None, lambda: state.documents.zero_(), lambda: setattr(state, "ahead", 2))
    for count, change in enumerate(changes, 1):
        change()
        assert_same(swapped(x, block_mask=block_mask), twin(x, block_mask=block_mask))
        assert len(prepared) == count
    assert ran(launches) == {"attention"}


@pytest.mark.slow
@torch.no_grad()
def test_flex_itself_agrees_and_gets_a_score_mod(device, launches):
    original, swapped, _ = twins(Flex().to(device))
    block_mask = create_block_mask(lambda b, h, q, k: k < q, None, None, 140, 140, device=device)
    x = torch.randn(1, 140, 8, device=device)
    assert_same(swapped(x, block_mask=block_mask), original(x, block_mask=block_mask))
    assert ran(launches) == {"attention"}
    with pytest.warns(FallbackWarning, match="score_mod"):
        doubled = {"score_mod": lambda score, *_: 2 * score}
        assert_same(swapped(x, **doubled), original(x, **doubled))


def test_compiled_flex_is_reached(device, launches, monkeypatch):
    monkeypatch.setitem(globals(), "flex_attention", torch.compile(flex_attention))
    swapped, twin = flex_twins(device)
    block_mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 9, 9, device=device)
    x = torch.randn(2, 9, 8, device=device)
    assert_same(swapped(x, block_mask=block_mask), twin(x, block_mask=block_mask))
    assert ran(launches) == {"attention"}
