"""The SwiGLU gate."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.reference import activation
from tests.kernels.rows.support import DTYPES, check, leaf


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "scale"), [((3, 7, 300), 1.0), ((5,), 1.0), ((9, 16), 60.0)])
def test_matches_the_oracle(device, poison, dtype, shape, scale):
    inputs = {
        "gate": leaf(device, *shape, dtype=dtype, layout="packed", scale=scale),
        "up": leaf(device, *shape, dtype=dtype, shift=0.5),
    }
    check(ff.swiglu, activation.swiglu, inputs, None, ["silu_gate"])


@pytest.mark.usefixtures("triton_ran")
def test_mixed_dtypes_promote(device):
    inputs = leaf(device, 4, 8, dtype=torch.bfloat16), leaf(device, 4, 8)
    out = ff.swiglu(*inputs)
    assert out.dtype == torch.float32
    assert [g.dtype for g in torch.autograd.grad(out.sum(), inputs)] == [x.dtype for x in inputs]


def test_shapes_must_match(device):
    with pytest.raises(ValueError, match=r"up must have shape \[4, 8\]"):
        ff.swiglu(leaf(device, 4, 8), leaf(device, 8))
