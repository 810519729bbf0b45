"""The q/k norm fused with RoPE, against the two formulas in a row."""

from functools import partial

import pytest
import torch

from fusedformer.kernels.accuracy import row_terms
from fusedformer.kernels.offline.compiler import compile_for
from fusedformer.kernels.reference.norm import norm
from fusedformer.kernels.reference.rope import rope
from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from tests.kernels.rows.support import DTYPES, angle_tables, check, leaf

FUSED = ["norm_rope_forward", "norm_rope_backward"]


def formula(q, k, q_weight, k_weight, cos, sin, eps=1e-6, weight_offset=0.0, **layout):
    pairs = ((q, q_weight), (k, k_weight))
    normed = (norm(x, w, eps=eps, kind="rms", weight_offset=weight_offset) for x, w in pairs)
    return tuple(rope(x, cos, sin, **layout) for x in normed)


def terms(inputs, gradients, weight_offset=0.0, **_):
    """The norm's terms. A rotation mixes two features, so each is bounded by its row's largest."""

    def widest(x):
        return 2 * x.abs().amax(-1, keepdim=True).expand_as(x)

    found = {}
    for name, out, gradient in zip("qk", ("out", "out1"), gradients, strict=True):
        operands = {"x": inputs[name], "weight": inputs[f"{name}_weight"]}
        own = row_terms.norm_terms(
            operands, [widest(gradient) / 2], kind="rms", eps=1e-6, weight_offset=weight_offset
        )
        found |= {out: own["out"], f"d{name}": own["dx"], f"d{name}_weight": own["dweight"]}
    return found


def operands(device, dtype, dim, table, length=9):
    q, k = (leaf(device, 2, length, heads, dim, dtype=dtype).transpose(1, 2) for heads in (3, 1))
    cos, sin = angle_tables(device, *table)
    weights = {name: leaf(device, dim, dtype=dtype) for name in ("q_weight", "k_weight")}
    return {"q": q, "k": k, **weights, "cos": cos, "sin": sin}


@pytest.mark.parametrize(
    ("dtype", "dim", "table", "options", "kernels"),
    [
        *((dtype, 128, (9, 64), {}, FUSED) for dtype in DTYPES),
        (torch.float32, 20, (2, 11, 20), {"per_feature": True, "weight_offset": 1.0}, FUSED),
        (torch.float32, 16, (9, 8), {"interleaved": True}, ["norm_forward", "rope"]),
        (torch.float32, 16, (9, 4), {}, ["norm_forward", "rope"]),
    ],
    ids=str,
)
def test_matches_the_oracle(device, poison, dtype, dim, table, options, kernels):
    pair = partial(rms_norm_rope_qk, **options), partial(formula, **options)
    check(*pair, operands(device, dtype, dim, table), partial(terms, **options), kernels)


def test_learned_tables_get_their_gradients(device, triton_ran):
    inputs = operands(device, torch.float32, 8, (9, 4))
    table = inputs["cos"].requires_grad_()
    sums = (sum(y.sin().sum() for y in f(**inputs)) for f in (rms_norm_rope_qk, formula))
    torch.testing.assert_close(*(torch.autograd.grad(total, table) for total in sums))


def test_a_weight_must_fit_the_head():
    inputs = operands("cpu", torch.float32, 8, (9, 4)) | {"k_weight": torch.ones(4)}
    with pytest.raises(ValueError, match=r"k_weight must have shape \[8\]"):
        rms_norm_rope_qk(**inputs)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_compiles_to_wide_loads_without_spills(dim):
    inputs = operands("meta", torch.bfloat16, dim, (1, 4096, dim), length=4096)
    with compile_for(90) as binaries:
        outputs = rms_norm_rope_qk(**inputs, per_feature=True)
        torch.autograd.backward(outputs, [y.detach() for y in outputs])
    for binary in binaries[:2]:
        assert binary.name in FUSED and not binary.spilled_bytes
        assert "LDG.E.128" in binary.sass
