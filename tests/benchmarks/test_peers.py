"""The peers that only run on a GPU, against stand-ins with the real functions' signatures."""

import inspect
import sys
import types

import pytest
import torch
from torch.nn.attention import varlen

from fusedformer.benchmarks.peers import attention, rows
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.reference.rope import rope
from tests.benchmarks.test_cases import build, named, tiny


def test_varlen_attn_gets_causal_documents(monkeypatch):
    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(*args, **options):
        assert signature.bind(*args, **options).arguments["window_size"] == (-1, 0)
        assert args[3].dtype == torch.int32
        return reference.varlen_attention(*args, causal=True)

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(attention, "require_gpu", lambda device: None)
    assert named(build(tiny("A4")), "varlen_attn").check("training").error < 1


def liger_layer_norm(X, W, B, eps):  # noqa: N803
    return torch.nn.functional.layer_norm(X, W.shape, W, B, eps)


def liger_rms_norm(X, W, eps, offset=0.0, casting_mode="llama", in_place=True):  # noqa: N803
    assert not in_place, "would overwrite the incoming gradient"
    return torch.nn.functional.rms_norm(X, W.shape, W, eps)


def liger_fused_add_rms_norm(X, R, W, eps, offset=0.0, casting_mode="llama", in_place=True):  # noqa: N803
    return liger_rms_norm(X + R, W, eps, in_place=in_place), X + R


def _spoil(gradient):
    kept = gradient.clone()
    gradient.neg_()
    return kept


def liger_rope(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
    assert cos.shape == (1, *q.shape[2:])
    rotated = [rope(x, cos.chunk(2, -1)[1], sin.chunk(2, -1)[1]) for x in (q, k)]
    for x, out in zip((q, k), rotated, strict=True):
        x.data.copy_(out)  # As Liger does, behind autograd's back.
        if out.requires_grad:
            out.register_hook(_spoil)
    return rotated


STAND_INS = [liger_layer_norm, liger_rms_norm, liger_fused_add_rms_norm, liger_rope]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("N1", {}), ("N1", {"kind": "rms"}), ("N2", {}), ("N2", {"kind": "rms"}), ("R1", {})],
)
def test_liger_is_called_rightly_and_spoils_nobodys_inputs(monkeypatch, family, changes):
    module = types.SimpleNamespace(**{function.__name__: function for function in STAND_INS})
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", module)
    monkeypatch.setattr(rows, "require_gpu", lambda device: None)
    workload = build(tiny(family, **changes))

    def what_naive_gives():
        torch.manual_seed(0)
        return named(workload, "naive").start("forward")(0)

    before = what_naive_gives()
    for stage in workload.work:
        assert named(workload, "Liger").check(stage).error < 1
        named(workload, "Liger").start(stage)(0)
    torch.testing.assert_close(what_naive_gives(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stand_in", STAND_INS)
def test_the_stand_ins_have_ligers_signatures(stand_in):
    real = getattr(pytest.importorskip("liger_kernel.transformers.functional"), stand_in.__name__)
    ours = list(inspect.signature(stand_in).parameters)
    assert list(inspect.signature(real).parameters)[: len(ours)] == ours
