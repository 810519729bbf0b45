"""The norm rule takes every norm that it can confirm, and none of their look-alikes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer import FallbackWarning
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, randomise, twins
from tests.transformer.swap.user_models import OptionalBiasNorm


def written_norm(formula, names=("weight",), width=24, eps=1e-6):
    """A module with Llama's attribute names whose forward is `formula(x, eps, *parameters)`."""

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.variance_epsilon = eps
            for name in names:
                setattr(self, name, nn.Parameter(torch.ones(width)))

        def forward(self, hidden_states):
            parameters = (getattr(self, name) for name in names)
            return formula(hidden_states, self.variance_epsilon, *parameters)

    return Norm()


def centred(x):
    return x - x.mean(-1, keepdim=True)


def rms(x, eps):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def annotated(x, eps, a, b):
    return a * centred(x) / (x.std(-1, keepdim=True) + eps) + b


CAST_ORDERS = {
    "llama": lambda x, eps, w: w * rms(x, eps).to(x.dtype),
    "gpt-oss": lambda x, eps, w: (w * rms(x, eps)).to(x.dtype),
    "gemma": lambda x, eps, w: ((1 + w.float()) * rms(x, eps)).to(x.dtype),
    "t5": lambda x, eps, w: w * rms(x, eps).to(w.dtype),
}
NORMS = {
    "nn.LayerNorm": (lambda: nn.LayerNorm(24), "LayerNorm"),
    "no affine": (lambda: nn.LayerNorm(24, elementwise_affine=False), "LayerNorm"),
    "two dimensions": (lambda: nn.LayerNorm((3, 24), bias=False), "LayerNorm"),
    "nn.RMSNorm": (lambda: nn.RMSNorm(24), "RMSNorm"),
    "nanoGPT": (lambda: OptionalBiasNorm(24, bias=False), "LayerNorm"),
    "a, b": (lambda: written_norm(annotated, ("a", "b")), "LayerNorm (unbiased std)"),
    "a_2, b_2": (lambda: written_norm(annotated, ("a_2", "b_2")), "LayerNorm (unbiased std)"),
    "bias first": (
        lambda: written_norm(lambda x, eps, b, a: annotated(x, eps, a, b), ("b", "a")),
        "LayerNorm (unbiased std)",
    ),
    "gemma": (lambda: written_norm(CAST_ORDERS["gemma"]), "RMSNorm"),
    "eps doubled": (lambda: written_norm(lambda x, eps, w: w * rms(x, 2 * eps)), "RMSNorm"),
    "no parameters": (lambda: written_norm(rms, ()), "RMSNorm"),
    "Llama's names, but centred": (
        lambda: written_norm(lambda x, eps, w: w * rms(centred(x), eps)),
        "LayerNorm",
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_is_recognised_and_matches(name, device, launches):
    build, label = NORMS[name]
    model = nn.Sequential(nn.Linear(24, 24, bias=False), build())
    original, swapped, report = twins(randomise(model).to(device))
    assert report.swapped == {"1": label}
    assert not launches, "reading must not run kernels"
    x = torch.randn(2, 3, 24, device=device) * torch.tensor([[1.0], [1e-3], [30.0]], device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    assert ran(launches) == {"norm"}


LOOK_ALIKES = {
    "eps outside the root": lambda x, e, w: w * x / (x.square().mean(-1, True).sqrt() + e),
    "eps as a floor": lambda x, e, w: w * x * x.square().mean(-1, True).clamp(min=e).rsqrt(),
    "sum for mean": lambda x, e, w: w * x * torch.rsqrt(x.square().sum(-1, True) + e),
    "unbiased variance": lambda x, e, w: w * centred(x) * torch.rsqrt(x.var(-1, keepdim=True) + e),
    "biased std": lambda x, e, w: w * centred(x) / (x.std(-1, False, True) + e),
    "not centred": lambda x, e, w: w * x * torch.rsqrt(x.var(-1, False, True) + e),
    "clamped result": lambda x, e, w: w * rms(x, e).clamp(-4.5, 4.5),
    "clamped input": lambda x, e, w: w * rms(x.clamp(-1e3, 1e3), e),
    "detached scale": lambda x, e, w: w * x * torch.rsqrt(x.square().mean(-1, True) + e).detach(),
    "detached weight": lambda x, e, w: w.detach() * rms(x, e),
    "absolute weight": lambda x, e, w: w.abs() * rms(x, e),
    "weight first": lambda x, e, w: rms(w * x, e),
    "images apart": lambda x, e, w: w * (rms(x, e) if x.dim() < 4 else F.normalize(x, dim=1)),
    "a second result": lambda x, e, w: (w * rms(x, e), x),
}


@pytest.mark.parametrize("width", [24, 8192])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_left(name, width):
    norm = written_norm(LOOK_ALIKES[name], width=width)
    before = type(norm)
    report = ff.swap(norm)
    assert not report.swapped and list(report.skipped) == [""]
    assert type(norm) is before


def test_norms_with_more_to_them_are_left():
    class Noisy(nn.LayerNorm):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.1, self.training)

    class Gated(nn.RMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * gate)

    class ChannelsFirst(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.transpose(1, -1)).transpose(1, -1)

    extra = written_norm(lambda x, eps, w, b, g: g * w * rms(x, eps) + b, ("w", "b", "g"))
    model = nn.ModuleList([Noisy(24), Gated(24), ChannelsFirst(24), extra, nn.BatchNorm1d(24)])
    report = ff.swap(model.eval())
    assert not report.swapped and list(report.skipped) == ["0", "1", "2", "3"]
    assert "on every branch" in report.skipped["0"] and "more than the input" in report.skipped["1"]


@pytest.mark.parametrize("family", CAST_ORDERS)
def test_result_dtype_is_the_familys(family, device, launches):
    for x_dtype, weight_dtype in itertools.product((torch.float32, torch.bfloat16), repeat=2):
        norm = randomise(written_norm(CAST_ORDERS[family])).to(device, weight_dtype)
        original, swapped, _ = twins(norm)
        x = torch.randn(3, 24, device=device).to(x_dtype)
        assert_same(swapped(hidden_states=x), original(x), tolerance=2**-6)
    assert len(launches) == 4


def test_eps_is_read_at_call_time(device):
    original, swapped, _ = twins(written_norm(CAST_ORDERS["llama"]).to(device))
    original.variance_epsilon = swapped.variance_epsilon = 0.5
    x = torch.randn(3, 24, device=device)
    assert_same(swapped(x), original(x))


def test_switch_that_is_flipped_after_the_swap(device):
    class Optional(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) if self.enabled else x

    norm = Optional(8, device=device)
    norm.enabled = True
    assert ff.swap(norm).swapped
    norm.enabled = False
    x = torch.randn(3, 8, device=device)
    with pytest.warns(FallbackWarning, match="does not compute"):
        assert norm(x) is x


def test_norm_across_ranks_is_left():
    class SharedNorm(nn.Module):
        def forward(self, x):
            squares = x.square().mean(-1, keepdim=True)
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(squares, torch.distributed.ReduceOp.AVG)
            return x * torch.rsqrt(squares + 1e-6)

    assert "`is_initialized`" in ff.swap(SharedNorm()).skipped[""]


def test_float64_runs_the_original_and_warns(device, launches):
    original, swapped, _ = twins(nn.LayerNorm(8).to(device, torch.float64))
    x = torch.randn(3, 8, device=device, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="float64"):
        assert torch.equal(swapped(x), original(x))
    assert not launches


def test_vmap_runs_the_original_and_warns(device):
    original, swapped, _ = twins(nn.LayerNorm(8).to(device))
    x = torch.randn(2, 3, 8, device=device)
    with pytest.warns(FallbackWarning, match="torch.func"):
        assert_same(torch.vmap(swapped)(x), original(x))
