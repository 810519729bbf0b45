"""The drop-in for `F.scaled_dot_product_attention`, against PyTorch's own in float64."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from fusedformer import FallbackWarning
from tests.support import simulator

CASES = {
    "rank 2": ([(5, 8), (7, 8), (7, 4)], {}),
    "rank 3": ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], {"mask": (3, 1, 7)}),
    "rank 5": ([(2, 3, 2, 5, 8), (2, 1, 2, 7, 8), (1, 3, 2, 7, 8)], {"mask": (3, 1, 5, 7)}),
    "rank 5, shared bias": ([(2, 2, 2, 5, 8)] * 3, {"bias": (5, 5)}),
    "mixed ranks": ([(2, 2, 5, 8), (7, 8), (2, 7, 8)], {"bias": (2, 1, 1, 7)}),
    "shared query": ([(1, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)], {}),
    "one key head": ([(2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)], {"scale": 0.9}),
    "grouped": ([(1, 6, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)], {"enable_gqa": True}),
    "grouped unevenly": ([(1, 6, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8)], {"enable_gqa": True}),
    "grouped rank 3": ([(4, 5, 8), (2, 7, 8), (2, 7, 8)], {"enable_gqa": True}),
    "causal, more keys": ([(1, 2, 2, 8), (1, 2, 5, 8), (1, 2, 5, 8)], {"is_causal": True}),
    "causal, more queries": ([(1, 2, 5, 8), (1, 2, 2, 8), (1, 2, 2, 8)], {"is_causal": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_means_what_pytorch_means(device, launches, name):
    shapes, options = CASES[name][0], dict(CASES[name][1])
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    if "mask" in options:
        options["attn_mask"] = torch.rand(options.pop("mask"), device=device) > 0.3
    if "bias" in options:
        inputs.append(torch.randn(options.pop("bias"), device=device, requires_grad=True))
    out = ff.scaled_dot_product_attention(*inputs, **options)
    assert launches
    with sdpa_kernel(SDPBackend.MATH):
        exact = F.scaled_dot_product_attention(*(x.double() for x in inputs), **options).float()
    torch.testing.assert_close(out, exact)
    incoming = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, incoming) for y in (out, exact)))


def test_has_pytorchs_signature():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(ff.scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in ours] == [
        (argument.name, argument.kwarg_only) for argument in schema
    ]


def test_takes_pytorchs_causal_bias(device, launches):
    from torch.nn.attention.bias import causal_lower_right

    q, k = torch.randn(1, 2, 3, 8, device=device), torch.randn(1, 2, 7, 8, device=device)
    mask = torch.ones(3, 7, dtype=torch.bool, device=device).tril(4)
    out = ff.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7))
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, k, mask))
    assert launches


@pytest.mark.parametrize(
    ("dim", "dtype", "reason"), [(8, torch.float64, "float64"), (300, torch.float32, "head dims")]
)
def test_warns_once_where_pytorch_must_run(device, launches, dim, dtype, reason):
    q = torch.randn(1, 1, 3, dim, dtype=dtype, device=device)
    with pytest.warns(FallbackWarning, match=reason) as warnings:
        outs = [ff.scaled_dot_product_attention(q, q, q) for _ in range(2)]
    assert len(warnings) == 1 and not launches
    assert torch.equal(outs[1], F.scaled_dot_product_attention(q, q, q))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.skipif(simulator.is_active(), reason="the simulator has no nested tensors")
def test_nested_tensors_go_to_pytorch(device):
    q = torch.nested.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)], device=device)
    with pytest.warns(FallbackWarning, match="nested"):
        out = ff.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(out[1], F.scaled_dot_product_attention(q, q, q)[1])


def test_works_under_torch_func(device):
    q = torch.randn(2, 3, 8, device=device)
    with pytest.warns(FallbackWarning, match="torch.func"):
        found = torch.func.grad(lambda x: ff.scaled_dot_product_attention(x, x, x).sum())(q)
    q.requires_grad_()
    ff.scaled_dot_product_attention(q, q, q).sum().backward()
    torch.testing.assert_close(found, q.grad)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 4, 3, 8), (1, 2, 3, 8), (1, 2, 3, 8)], "enable_gqa"),
        ([(2, 1, 3, 8), (3, 1, 3, 8), (3, 1, 3, 8)], "must broadcast"),
        ([(8,), (8,), (8,)], "at least 2 dimensions"),
    ],
)
def test_refuses_what_pytorch_refuses(device, shapes, message):
    with pytest.raises(ValueError, match=message):
        ff.scaled_dot_product_attention(*(torch.randn(shape, device=device) for shape in shapes))


@pytest.mark.parametrize("interpreted", [False, True])
def test_may_be_installed_in_place_of_pytorchs(monkeypatch, interpreted):
    from torch.nn.attention.bias import causal_lower_right

    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    masks = [None, causal_lower_right(3, 7)]
    expected = [F.scaled_dot_product_attention(q, k, k, mask) for mask in masks]
    monkeypatch.setattr(F, "scaled_dot_product_attention", ff.scaled_dot_product_attention)
    with ff.interpret(interpreted):
        found = [F.scaled_dot_product_attention(q, k, k, mask) for mask in masks]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("attend", [ff.attention, ff.scaled_dot_product_attention])
def test_forward_mode_tangents_come_from_the_formula(device, attend):
    x = torch.randn(1, 2, 5, 8, device=device)

    def tangent(attend):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(dual + attend(dual, dual, dual)).tangent

    with sdpa_kernel(SDPBackend.MATH):
        expected = tangent(F.scaled_dot_product_attention)
    with pytest.warns(FallbackWarning, match="forward-mode"):
        torch.testing.assert_close(tangent(attend), expected)
