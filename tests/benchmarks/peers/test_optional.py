"""The peers that need a GPU or another package."""

import contextlib
import inspect
import sys
from typing import NamedTuple

import pytest
import torch
from torch.nn.attention import varlen

from fusedformer.benchmarks.core.spec import RefusedError
from fusedformer.benchmarks.peers import attention, optional
from fusedformer.kernels.reference import attention as reference
from tests.benchmarks.support import build, tiny


def test_varlen_attn_gets_causal_documents(monkeypatch):
    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(*args, **options):
        assert signature.bind(*args, **options).arguments["window_size"] == (-1, 0)
        assert args[3].dtype == torch.int32
        return reference.varlen_attention(*args, causal=True)

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(attention, "require_gpu", lambda device: None)
    workload = build(tiny("packed"))
    assert workload.check(workload.candidate("varlen_attn"), "training").error < 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"kind": kind}) for family in ("norm", "add-norm") for kind in ("layer", "rms")),
        ("swiglu", {}),
        # The simulator takes these two kernels' writes in place for races.
        *(pytest.param(family, {}, marks=pytest.mark.hardware) for family in ("rope", "loss")),
    ],
)
def test_liger_is_called_rightly_and_spoils_nobodys_inputs(family, changes):
    pytest.importorskip("liger_kernel")
    workload = build(tiny(family, dtype="fp32", **changes), "cuda")
    liger, fused = workload.candidate("Liger"), workload.start(workload.candidates[0], "training")

    def our_gradients():
        torch.manual_seed(0)
        return fused()

    before = our_gradients()
    for stage in workload.work:
        assert workload.check(liger, stage).error < 1
        workload.start(liger, stage)()
    torch.testing.assert_close(our_gradients(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_ligers_patches_reach_no_other_candidate():
    pytest.importorskip("liger_kernel")
    modeling = pytest.importorskip("transformers.models.llama.modeling_llama")
    workload, stock = build(tiny("decode-host-time"), "cuda"), dict(vars(modeling))
    liger = workload.candidate("Liger")
    with liger.context():
        workload.start(liger, "forward")
    assert vars(modeling) == stock
    with liger.context():
        assert modeling.apply_rotary_pos_emb.__name__ == "liger_rotary_pos_emb"


def _attend(q, k, v, causal=False, window=(None, None), **options):
    """The reference on `[B, L, H, D]` tensors, aligned to the bottom right."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options |= {"causal": causal, "window": window, "q_offset": k.shape[2] - q.shape[2]}
    return reference.attention(q, k, v, **options).transpose(1, 2)


def flash_attn_func(q, k, v, dropout_p=0.0, causal=False, window_size=(None, None)):
    return _attend(q, k, v, causal, window_size, dropout_p=dropout_p)


def flash_attn_varlen_func(q, k, v, *, causal=False, window_size=(None, None), **documents):
    out = reference.varlen_attention(q, k, v, **documents, causal=causal, window=window_size)
    return out, "the log-sum-exp"


class LowerTriangularFromBottomRightMask(NamedTuple):
    keys: int | None = None

    def make_local_attention(self, window_size):
        return self._replace(keys=window_size)


def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0):
    if isinstance(attn_bias, LowerTriangularFromBottomRightMask):
        left = attn_bias.keys and attn_bias.keys - 1
        return _attend(query, key, value, True, (left, 0), dropout_p=p)
    assert query.shape[2] == key.shape[2]
    return _attend(query, key, value, bias=attn_bias, dropout_p=p)


@pytest.fixture
def libraries(monkeypatch):
    """This module plays flash-attn 2 to 4 and xFormers, which only build for a real GPU."""
    names = ["flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn.cute"]
    for name in (*names, "xformers", "xformers.ops", "xformers.ops.fmha.attn_bias"):
        monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    monkeypatch.setattr(optional, "require_gpu", lambda device: None)


@pytest.mark.parametrize(
    ("family", "changes", "refusing"),
    [
        ("short", {}, ""),
        ("window", {"kv_heads": 1}, ""),
        ("window", {"mask": "full"}, ""),
        ("short", {"dropout": 10}, "34"),
        ("packed", {"window": 2}, ""),
        ("decode", {}, ""),
        ("padded", {}, "234"),
        ("bias", {"window": 4}, "234"),
        ("fp32", {}, "234"),
    ],
)
def test_installed_libraries_are_peers(libraries, family, changes, refusing):
    workload = build(tiny(family, **changes))
    for name in ("flash-attn 2", "flash-attn 3", "flash-attn 4", "xFormers"):
        refuses = name[-1] in refusing
        with pytest.raises(RefusedError) if refuses else contextlib.nullcontext():
            assert workload.check(workload.candidate(name), workload.last_stage).error < 1, name


def test_libraries_that_are_not_installed_are_not_listed(monkeypatch):
    for name in ("flash_attn", "flash_attn_interface", "xformers"):
        monkeypatch.setitem(sys.modules, name, None)
    names = " ".join(candidate.name for candidate in build(tiny("short")).candidates)
    assert "flash-attn" not in names and "xFormers" not in names
