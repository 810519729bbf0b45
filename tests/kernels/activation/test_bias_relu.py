"""Bias, ReLU and dropout."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.tiles import Tiles, forced
from tests.kernels.rows.support import DTYPES, check_activation, dtypes, layouts, leaf


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_matches_the_oracle_on_real_tiles(device, poison, dtype, dropout_p):
    x, bias = leaf(device, 3, 7, 300, dtype=dtype), leaf(device, 300, dtype=dtype)
    check_activation({"x": x, "bias": bias}, dropout_p)


@settings(max_examples=25)
@given(
    shape=st.tuples(st.lists(st.integers(1, 4), max_size=3), st.integers(1, 40)),
    dtype=dtypes,
    layout=st.tuples(layouts, layouts),
    bias=st.sampled_from([None, "same", "fp32", "frozen", "only"]),
    dropout_p=st.sampled_from([0.0, 0.1, 0.9, 1.0]),
)
def test_random_shapes_strides_and_options(device, poison, shape, dtype, layout, bias, dropout_p):
    torch.manual_seed(1)
    inputs = {"x": leaf(device, *shape[0], shape[1], dtype=dtype, layout=layout[0])}
    if bias:
        bias_dtype = torch.float32 if bias == "fp32" else dtype
        inputs["bias"] = leaf(device, shape[1], dtype=bias_dtype, layout=layout[1])
        inputs["bias"].requires_grad_(bias != "frozen")
        inputs["x"].requires_grad_(bias != "only")
    with forced(dict.fromkeys(("activation_forward", "activation_backward"), Tiles(8, 16, 1, 2))):
        check_activation(inputs, dropout_p)


@pytest.mark.usefixtures("triton_ran")
def test_special_values_follow_relu(device):
    values = [torch.nan, torch.inf, -torch.inf, 0.0, -1.0, 2.0]
    x = torch.tensor(values, device=device, requires_grad=True)
    found, expected = (
        (y, *torch.autograd.grad(y, x, torch.full_like(y, torch.inf)))
        for y in (bias_relu_dropout(x, None), x.relu())
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_the_backward_pass_keeps_only_the_output(device):
    out = bias_relu_dropout(leaf(device, 4, 8), leaf(device, 8), 0.5)
    assert [saved.data_ptr() for saved in out.grad_fn.saved_tensors] == [out.data_ptr()]


def test_the_cpu_path_is_pytorch(launches):
    x, bias = torch.randn(4, 8), torch.randn(8)
    torch.manual_seed(1)
    expected = torch.nn.functional.dropout((x + bias).relu(), 0.3)
    torch.manual_seed(1)
    assert torch.equal(bias_relu_dropout(x, bias, 0.3), expected)
    assert not launches


def test_bad_arguments(device):
    x = torch.zeros(2, 8, device=device)
    with pytest.raises(ValueError, match=r"bias must have shape \[8\]"):
        bias_relu_dropout(x, x)
    with pytest.raises(ValueError, match="between 0 and 1"):
        bias_relu_dropout(x, None, -0.1)
    with pytest.raises(ValueError, match="got a scalar"):
        bias_relu_dropout(x[0, 0], None)
    with pytest.raises(ValueError, match="float64"):
        bias_relu_dropout(x.double(), None)
