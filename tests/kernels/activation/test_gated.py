"""The gate of a feed-forward block."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fusedformer as ff
from fusedformer.kernels.activation.gated import ACTIVATIONS, gated
from fusedformer.kernels.reference import activation as reference
from tests.kernels.rows.support import DTYPES, check, leaf

KERNEL = ["gated_activation"]


def halves(device, merged):
    shapes = {"gate": (2, 3, 24)} if merged else {"gate": (2, 3, 12), "up": (2, 3, 12)}
    return {name: leaf(device, *shape) for name, shape in shapes.items()}


def gradients(out, inputs, **options):
    return torch.autograd.grad(out.square().sum(), list(inputs.values()), **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "scale"), [((3, 7, 300), 1.0), ((5,), 1.0), ((9, 16), 60.0)])
def test_swiglu_matches_the_oracle(device, poison, dtype, shape, scale):
    inputs = {
        "gate": leaf(device, *shape, dtype=dtype, layout="packed", scale=scale),
        "up": leaf(device, *shape, dtype=dtype, shift=0.5),
    }
    check(ff.swiglu, lambda gate, up: F.silu(gate) * up, inputs, None, KERNEL)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "scale", "gate_first", "layout"),
    [(torch.float32, 2.0, True, "dense"), (torch.bfloat16, 60.0, False, "every_other")],
)
def test_each_activation_on_merged_halves(
    device, poison, activation, dtype, scale, gate_first, layout
):
    inputs = {"gate": leaf(device, 2, 5, 2 * 20, dtype=dtype, scale=scale, layout=layout)}
    options = {"activation": activation, "gate_first": gate_first}
    check(partial(gated, **options), partial(reference.gated, **options), inputs, None, KERNEL)


def test_the_halves_by_hand(launches):
    both = torch.tensor([-1.0, 2.0, 3.0, -4.0])
    assert gated(both, activation="relu").tolist() == [0.0, -8.0]
    assert gated(both, activation="relu", gate_first=False).tolist() == [-3.0, 0.0]
    assert not launches


def test_repeated_calls_with_changing_rows(device, plan_recorded):
    """From the second call on these run from launch plans, which `launches` would switch off."""
    for rows in (3, 3, 3, 4, 9, 1, 9):
        inputs = {"gate": leaf(device, rows, 24)}
        outs = gated(**inputs, up=None), reference.gated(**inputs, up=None)
        found, expected = ((out, *gradients(out, inputs)) for out in outs)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("triton_ran")
@pytest.mark.parametrize("merged", [False, True])
def test_it_compiles_and_has_a_second_derivative(device, merged):
    inputs, found = halves(device, merged), []
    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True)
    for function in (gated, reference.gated):
        first = gradients(function(**{"up": None} | inputs), inputs, create_graph=True)
        found.append((first, gradients(first[0], inputs)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    first = gradients(compiled(**{"up": None} | inputs), inputs)
    torch.testing.assert_close(first, found[1][0], rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("triton_ran")
def test_mixed_dtypes_promote(device):
    inputs = leaf(device, 4, 8, dtype=torch.bfloat16), leaf(device, 4, 8)
    out = ff.swiglu(*inputs)
    assert out.dtype == torch.float32
    assert [g.dtype for g in torch.autograd.grad(out.sum(), inputs)] == [x.dtype for x in inputs]


def test_bad_arguments(device):
    x = leaf(device, 4, 7)
    with pytest.raises(ValueError, match=r"up must have shape \[4, 7\]"):
        ff.swiglu(x, x[0])
    with pytest.raises(ValueError, match=r"both halves.*got \[4, 7\]"):
        gated(x)
    with pytest.raises(ValueError, match="gelu_tanh, relu, got 'swish'"):
        gated(x, x, "swish")
