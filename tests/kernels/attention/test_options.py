"""No path drops an option: each one changes the result, and changes it as the oracle says."""

import functools
import inspect

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention import api
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.runtime.launch import record_launches
from tests.kernels.attention.harness import boundaries, packed_qkv, qkv, tables
from tests.kernels.attention.hopper.cases import ON_HOPPER

# These change no value. See hopper/test_selection.py, and test_paged.py for every path with pages.
NEUTRAL = {"deterministic", "block_table"}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def setting(name, device, q_len, k_len, dim):
    """Options without and with `name`. One that is missing here is a `KeyError`."""
    alone = {
        "mask": torch.rand(q_len, k_len, device=device) > 0.5,
        "scale": 0.6,
        "dropout_p": 0.5,
        "rope": tables(device, k_len, dim),
        "kv_lengths": torch.tensor([k_len // 2], device=device),
        "softcap": 0.5,
        "bias": 2 * torch.randn(q_len, k_len, device=device),
        "alibi_slopes": torch.tensor([0.5, 0.1], device=device),
        "sinks": torch.full((2,), 6.0, device=device),
    }
    if name in alone:
        return {}, {name: alone[name]}
    base, value = {
        "causal": ({"q_offset": 0}, True),
        "window": ({"q_offset": 0}, (2, 1)),
        "q_offset": ({"causal": True, "q_offset": 0}, 3),
        "align": ({"causal": True, "align": "top_left"}, "bottom_right"),
        "blind_rows": ({"mask": torch.arange(q_len, device=device)[:, None] % 2 > 0}, "mean"),
    }[name]
    return base, base | {name: value}


def first(result):
    return (result[0] if isinstance(result, tuple) else result).float()


def assert_honoured(function, oracle, inputs, without, options):
    """For the output, and for dV as the backward kernels' witness."""

    def run(function, options):
        out = first(function(*inputs, **options))
        return out, *torch.autograd.grad(out.square().sum(), inputs[2])

    found = run(function, options)
    for changed, plain in zip(found, run(function, without), strict=True):
        assert (changed - plain).norm() > 0.02 * plain.norm()
    if "dropout_p" not in options:
        for ours, exact in zip(found, run(oracle, options), strict=True):
            assert (ours - exact).norm() < 0.005 * exact.norm()


def assert_padded_honoured(function, name, device, q_len, k_len, dim=16, dtype=torch.float32):
    inputs = qkv(device, (1, 2, q_len, dim), k_len, kv_heads=1, dtype=dtype)
    settings = setting(name, device, q_len, k_len, dim)
    assert_honoured(function, reference.attention, inputs, *settings)


def assert_varlen_honoured(function, name, device):
    ends = boundaries(device, [5]), boundaries(device, [9])
    settings = setting(name, device, 5, 9, 16)
    if name in ("causal", "window"):
        settings = [
            {"align": "top_left"} | {k: v for k, v in s.items() if k == name} for s in settings
        ]
    inputs = (*packed_qkv(device, 5, 9), *ends, 5, 9)
    assert_honoured(function, reference.varlen_attention, inputs, *settings)


PADDED = pytest.mark.parametrize("name", sorted(keywords(ff.attention).keys() - NEUTRAL))
VARLEN = pytest.mark.parametrize("name", sorted(keywords(ff.varlen_attention).keys() - NEUTRAL))


def test_the_forms_with_a_log_sum_exp_take_the_same_options():
    assert keywords(api.attention_with_lse) == keywords(api.attention)
    assert keywords(api.varlen_attention_with_lse) == keywords(api.varlen_attention)


@PADDED
@pytest.mark.parametrize("function", [api.attention, api.attention_with_lse])
def test_on_the_cpu(function, name):
    with ff.interpret(False):
        assert_padded_honoured(function, name, "cpu", 20, 30)


@VARLEN
@pytest.mark.parametrize("function", [api.varlen_attention, api.varlen_attention_with_lse])
def test_varlen_on_the_cpu(function, name):
    with ff.interpret(False):
        assert_varlen_honoured(function, name, "cpu")


@PADDED
@pytest.mark.parametrize(
    "lengths", [(4, 12), (20, 30), pytest.param((20, 130), marks=pytest.mark.slow)], ids=str
)
def test_in_the_portable_kernels(device, triton_ran, lengths, name):
    assert_padded_honoured(ff.attention, name, device, *lengths, dtype=torch.float16)


@VARLEN
def test_varlen_in_the_portable_kernels(device, triton_ran, name):
    assert_varlen_honoured(ff.varlen_attention, name, device)


@PADDED
def test_in_a_second_derivative(device, triton_ran, name):
    q, k, v = qkv(device, (1, 2, 4, 16), 12, kv_heads=1)
    out = ff.attention(q, k, v, **setting(name, device, 4, 12, 16)[1])
    gradient = functools.partial(
        torch.autograd.grad, out, (q, k, v), out.detach(), retain_graph=True
    )
    torch.testing.assert_close(gradient(create_graph=True), gradient(), rtol=1e-4, atol=1e-4)


@PADDED
@pytest.mark.parametrize("dim", [pytest.param(64, marks=ON_HOPPER)])
def test_where_the_hopper_kernels_are_forced(dim, name):
    with tiles.forced(family="hopper"), record_launches() as launches:
        assert_padded_honoured(ff.attention, name, "cuda", 130, 140, dim, torch.float16)
    assert launches


def test_every_optional_field_is_a_feature():
    """So a new one is refused by each family that does not list it."""
    x = torch.zeros(1)
    assert not Problem(x, x, x).features
    for name in Problem._field_defaults:
        assert Problem(x, x, x, **{name: x}).features == {name}
    assert Problem(x, x, x, window_right=0).features == {"window_right"}
