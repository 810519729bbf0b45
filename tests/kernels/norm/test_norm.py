"""LayerNorm, its unbiased-std variant, RMSNorm and `add_norm`."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import fusedformer as ff
from fusedformer import FallbackWarning, interpret
from fusedformer.kernels.accuracy.row_terms import norm_terms
from fusedformer.kernels.norm import api
from fusedformer.kernels.reference import norm as reference
from fusedformer.kernels.tiles import Tiles, forced
from tests.kernels.rows.support import (
    DTYPES,
    KINDS,
    check,
    check_norm,
    dtypes,
    fused_norm,
    layouts,
    leaf,
)
from tests.support import simulator


def small_tiles(rows, columns):
    return forced(dict.fromkeys(("norm_forward", "norm_backward"), Tiles(rows, columns, 1, 2)))


def operands(device, kind, *shape, dtype=torch.float32, add=False, **options):
    names = ["weight"] + ["bias"] * (kind != "rms") + ["x_bias"] * add
    inputs = {name: leaf(device, shape[-1], dtype=dtype) for name in names}
    for name in ("x", "residual")[: 1 + add]:
        inputs[name] = leaf(device, *shape, dtype=dtype, **options)
    return inputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("add", [False, True])
def test_matches_the_oracle_on_real_tiles(device, poison, add, kind, dtype):
    inputs = operands(device, kind, 3, 29, 48, dtype=dtype, add=add, shift=5.0)
    check_norm(inputs, kind=kind, **({"dropout_p": 0.3} if add else {}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [16, 27, 41], ids=["one block", "two blocks", "three blocks"])
def test_rows_wider_than_a_tile(device, poison, launches, kind, width):
    with small_tiles(4, 16):
        check_norm(operands(device, kind, 5, width, add=True), kind=kind, dropout_p=0.2)
    assert ("norm_row_sums" in [launch.name for launch in launches]) == (width > 32)


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        ("layer", 1),
        ("rms", 1),
        ("unbiased_std", 2),
        ("layer", 9000),
        ("unbiased_std", 16385),
        ("rms", 16384),
        ("layer", 70000),
    ],
)
def test_any_width(device, poison, kind, width):
    check_norm(operands(device, kind, 2, width), kind=kind)


@st.composite
def cases(draw):
    kind, add, dtype = draw(st.sampled_from(KINDS)), draw(st.booleans()), draw(dtypes)
    shape = [*draw(st.lists(st.integers(1, 4), max_size=3)), draw(st.integers(3, 70))]
    data = {
        "shift": draw(st.sampled_from([0.0, 3.0])),
        "scale": draw(st.sampled_from([0.1, 1.0, 30.0])),
    }
    tensors = {"x": (shape, dtype, data)}
    options = {"kind": kind, "eps": draw(st.sampled_from([1e-6, 1e-5, 0.1]))}
    names = ["weight"] + ["bias"] * (add or kind != "rms") + ["x_bias"] * add
    parameter_dtype = draw(st.sampled_from([dtype, torch.float32]))
    if add:
        tensors["residual"] = (shape, parameter_dtype, data)
        options["dropout_p"] = draw(st.sampled_from([0.0, 0.1, 0.6]))
    tensors |= {name: (shape[-1:], parameter_dtype, {}) for name in names if draw(st.booleans())}
    if "weight" in tensors:
        options["weight_offset"] = draw(st.sampled_from([0.0, 1.0]))
    looks = {name: (draw(layouts), draw(st.integers(0, 3)) > 0) for name in tensors}
    return tensors, looks, options, draw(st.sampled_from([(16, 128), (8, 32), (16, 16)]))


def check_case(device, case):
    tensors, looks, options, tiles = case
    torch.manual_seed(1)
    inputs = {
        name: leaf(device, *shape, dtype=dtype, layout=looks[name][0], **data).requires_grad_(
            looks[name][1]
        )
        for name, (shape, dtype, data) in tensors.items()
    }
    with small_tiles(*tiles):
        check_norm(inputs, **options)


@settings(max_examples=25)
@given(cases())
def test_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.slow
@settings(max_examples=200)
@given(cases())
def test_many_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
def test_each_gradient_alone_and_each_one_missing(device, poison, dropout_p):
    inputs = operands(device, "layer", 3, 8, add=True)
    for chosen, alone in itertools.product(inputs, (True, False)):
        for name, x in inputs.items():
            x.requires_grad_((name == chosen) == alone)
        check_norm(inputs, dropout_p=dropout_p)


@pytest.mark.parametrize("used", [0, 1], ids=["only the norm", "only the sum"])
@pytest.mark.usefixtures("triton_ran")
def test_one_output_of_add_norm_unused(device, used):
    inputs = operands(device, "layer", 3, 8, add=True)
    gradient = torch.randn(3, 8, device=device)
    found, expected = (
        torch.autograd.grad(f(**inputs)[used], [*inputs.values()], gradient, materialize_grads=True)
        for f in (ff.add_norm, reference.add_norm)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, weight, bias: ff.layer_norm(x, 48, weight, bias, unbiased_std=True),
        lambda x, weight, bias: ff.layer_norm(x, 48, weight, bias, eps=1e-3),
        lambda x, weight, bias: ff.layer_norm(x, 48, weight, bias) * 1.0001,
    ],
    ids=["another variance", "another eps", "an error of 0.01%"],
)
def test_the_rule_rejects_a_near_miss(device, wrong):
    with pytest.raises(AssertionError, match=r"outside the accuracy rule: out.*dweight.*dx"):
        check(wrong, reference.norm, operands(device, "layer", 5, 48), norm_terms, [])


def test_variance_does_not_cancel(device, launches):
    x = torch.tensor([40000.0, 40001.0, 40002.0, 40003.0], device=device)
    expected = torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416], device=device)
    torch.testing.assert_close(ff.layer_norm(x, 4), expected, atol=1e-4, rtol=0)
    assert len(launches) == 1


@pytest.mark.parametrize("kind", ["layer", "unbiased_std"])
@pytest.mark.parametrize("columns", [64, 16])
def test_a_constant_row_gives_exactly_the_bias(device, kind, columns):
    x = (1000 * torch.randn(16, 1, device=device)).expand(16, 47).clone().requires_grad_()
    weight, bias, gradient = (torch.randn(47, device=device) for _ in range(3))
    with small_tiles(16, columns):
        out = fused_norm(x, weight, bias, kind=kind, eps=1e-6)
        out.backward(gradient.expand(16, 47))
    assert torch.equal(out, bias.expand(16, 47))
    g = gradient * weight
    expected = (g - g.mean()) * (1e3 if kind == "layer" else 1e6)
    torch.testing.assert_close(x.grad, expected.expand(16, 47), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 20000], ids=["in registers", "read again"])
def test_fused_multiply_adds_give_a_constant_row_no_variance(triton_ran, width):
    values = torch.linspace(700, 1300, 8, device="cuda")[:, None]
    x = values.expand(8, width).clone().requires_grad_()
    gradient = torch.randn(8, width, device="cuda")
    out = ff.layer_norm(x, width, eps=1e-6, unbiased_std=True)
    out.backward(gradient)
    assert not out.any()
    expected = gradient - gradient.mean(-1, keepdim=True)
    torch.testing.assert_close(x.grad * 1e-6, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_fused_multiply_adds_give_a_single_feature_no_gradient(triton_ran):
    x, weight = leaf("cuda", 64, 1), leaf("cuda", 1)
    ff.layer_norm(x, 1, weight).backward(torch.randn_like(x))
    assert not x.grad.any()


def test_unbiased_std_is_the_annotated_transformers_norm(device):
    x = torch.tensor([1.0, 0.0, 0.0, 0.0], device=device)
    out = ff.layer_norm(x, 4, eps=1e-6, unbiased_std=True)
    assert out.tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    tiny = operands(device, "unbiased_std", 3, 32, scale=1e-5)
    check_norm(tiny, kind="unbiased_std", eps=1e-6)
    # One value has no unbiased standard deviation.
    assert ff.layer_norm(x[:1], 1, unbiased_std=True).isnan().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("triton_ran")
def test_nan_stays_in_its_row(device, kind):
    x = torch.randn(3, 10, device=device)
    x[1, 4] = torch.nan
    assert fused_norm(x, kind=kind).isnan().sum(1).tolist() == [0, 10, 0]


def test_several_normalized_dimensions(device, launches):
    x, weight, bias = leaf(device, 2, 3, 4, 5), leaf(device, 4, 5), leaf(device, 4, 5)
    inputs = {"input": x, "weight": weight}
    for fused, stock, extra in (
        (ff.layer_norm, F.layer_norm, {"bias": bias}),
        (ff.rms_norm, F.rms_norm, {}),
    ):
        outs = [f(normalized_shape=(4, 5), **inputs, **extra) for f in (fused, stock)]
        torch.testing.assert_close(*outs)
        leaves = [x, weight, *extra.values()]
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in outs))
    assert len(launches) == 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("triton_ran")
def test_rms_norms_default_eps_is_pytorchs(device, dtype):
    x = torch.full((2, 8), 3e-4, device=device, dtype=dtype)
    torch.testing.assert_close(ff.rms_norm(x, [8]), F.rms_norm(x, [8]))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_mixed_dtypes_follow_pytorch(device, kind, autocast):
    inputs = operands(device, kind, 5, 24) | {"x": leaf(device, 5, 24, dtype=torch.bfloat16)}
    stock = F.rms_norm if kind == "rms" else F.layer_norm
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out, expected = fused_norm(**inputs, kind=kind), stock(inputs["x"], [24]).dtype
    assert out.dtype == expected
    out.sum().backward()
    assert [x.grad.dtype for x in inputs.values()] == [x.dtype for x in inputs.values()]
    check_norm(inputs, kind=kind)


def test_cuda_autocast_widens_layer_norm(monkeypatch):
    class OnCuda:
        is_cuda, dtype = True, torch.bfloat16

    assert api._result_dtype(OnCuda, "layer", None) == torch.bfloat16
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    assert api._result_dtype(OnCuda, "layer", None) == torch.float32
    assert api._result_dtype(OnCuda, "layer", torch.float16) == torch.float16


def test_a_bf16_sublayer_joins_an_fp32_residual(device):
    inputs = operands(device, "layer", 9, 40, add=True)
    inputs["x"] = leaf(device, 9, 40, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert [y.dtype for y in ff.add_norm(**inputs)] == [torch.float32, torch.float32]
        narrow = ff.add_norm(**inputs, out_dtype=torch.bfloat16)
    assert [y.dtype for y in narrow] == [torch.bfloat16, torch.float32]
    check_norm(inputs, out_dtype=torch.bfloat16, dropout_p=0.1)


@pytest.mark.usefixtures("triton_ran")
def test_weight_offset_keeps_a_small_bf16_weight(device):
    x = torch.ones(1, 8, device=device)
    weight = torch.full((8,), 2.0**-10, device=device, dtype=torch.bfloat16)
    for kernels in (True, False):
        with interpret(kernels):
            out = ff.rms_norm(x, 8, weight, 0.0, weight_offset=1.0)
        assert out[0].tolist() == pytest.approx([1 + 2.0**-10] * 8, abs=1e-6)


def test_launches(device, launches):
    """A small problem takes one launch each way; a large one a third, to add up partial sums."""
    for rows, expected in ((4, []), (400, ["sum_partials"])):
        launches.clear()
        out, h = ff.add_norm(**operands(device, "layer", rows, 64, add=True), dropout_p=0.1)
        (out * h).sum().backward()
        assert [launch.name for launch in launches] == ["norm_forward", "norm_backward", *expected]


def test_float64_falls_back_aloud_in_drop_ins_and_raises_elsewhere(device, launches):
    x = torch.randn(2, 8, device=device, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="float64"):
        assert torch.equal(ff.layer_norm(x, 8), F.layer_norm(x, [8]))
    with pytest.raises(ValueError, match="float64"):
        ff.add_norm(x, x)
    with pytest.raises(TypeError, match=r"out_dtype=torch\.float32"):
        ff.add_norm(x.float(), x.float(), out_dtype=torch.float64)
    assert not launches


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_fall_back_aloud(device, layout):
    if layout == torch.strided and simulator.is_active():
        pytest.skip("the simulator has no twin of ATen's kernel for nested tensors")
    parts = [torch.randn(length, 8, device=device) for length in (2, 3)]
    weight = torch.randn(8, device=device)
    with pytest.warns(FallbackWarning, match="nested"):
        out = ff.layer_norm(torch.nested.nested_tensor(parts, layout=layout), 8, weight, weight)
    expected = [F.layer_norm(x, [8], weight, weight) for x in parts]
    torch.testing.assert_close(list(out.unbind()), expected)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_the_cpu_path_is_pytorch(launches, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((3, 8), (8,), (8,)))
    assert torch.equal(ff.layer_norm(x, 8, weight, bias), F.layer_norm(x, [8], weight, bias))
    assert torch.equal(ff.rms_norm(x, 8, weight), F.rms_norm(x, [8], weight))
    out, h = ff.add_norm(x, x.flip(0), weight, bias)
    assert torch.equal(h, x + x.flip(0))
    assert torch.equal(out, F.layer_norm(h, [8], weight, bias))
    assert not launches


X, W = torch.zeros(2, 8), torch.zeros(8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ff.layer_norm(X, 4), ValueError, r"last dimensions.*\[2, 8\], got \[4\]"),
        (lambda: ff.layer_norm(X, (1, 2, 8)), ValueError, "last dimensions"),
        (lambda: ff.layer_norm(X, ()), ValueError, "last dimensions"),
        (lambda: ff.layer_norm(X.long(), 8), TypeError, r"torch.int64.*input.float\(\)"),
        (lambda: ff.rms_norm([1.0], 1), TypeError, "must be a tensor, got list"),
        (lambda: ff.layer_norm(X, 8, W[:4]), ValueError, r"weight must have shape \[8\].*\[4\]"),
        (lambda: ff.layer_norm(X, 8, W, W.to("meta")), ValueError, r"bias.to\('cpu'\)"),
        (lambda: ff.layer_norm(X, 8, eps=-1.0), ValueError, "eps must be zero or positive"),
        (lambda: ff.rms_norm(X, 8, weight_offset=1.0), ValueError, "needs a weight"),
        (lambda: ff.rms_norm(X, 8, out_dtype=torch.int8), TypeError, "out_dtype must be"),
        (lambda: ff.add_norm(X, X[:1]), ValueError, r"residual must have shape \[2, 8\]"),
        (lambda: ff.add_norm(X, X, x_bias=X), ValueError, r"x_bias must have shape \[8\]"),
        (lambda: ff.add_norm(X, X, kind="batch"), ValueError, "'rms', got 'batch'"),
        (lambda: ff.add_norm(X, X, dropout_p=1.5), ValueError, "between 0 and 1, got 1.5"),
        (lambda: ff.add_norm(W[0], W[0]), ValueError, "got a scalar"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
