"""Packed sequences."""

import itertools

import pytest
import torch

import fusedformer as ff
from tests.kernels.attention.harness import DTYPES, boundaries, check_packed, packed_qkv, tables

pytestmark = pytest.mark.usefixtures("poison")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [[3, 4], [0, 3, 0, 5], [15, 46, 1], [140, 20]], ids=str)
def test_self_attention(device, lengths, dtype):
    check_packed(device, lengths, lengths, dtype=dtype, causal=True)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("lengths", [([2, 30, 4, 0], [5, 9, 0, 3]), ([1, 2], [600, 40])], ids=str)
def test_cross_attention(device, lengths, align):
    check_packed(device, *lengths, dtype=torch.float16, causal=True, align=align)


@pytest.mark.parametrize("lengths", [([5, 20], [9, 33]), ([135, 6], [140, 6])], ids=str)
def test_all_options_together(device, lengths):
    check_packed(
        device,
        *lengths,
        spare=3,
        window=(12, 2),
        align="bottom_right",
        dropout_p=0.2,
        softcap=4.0,
        rope=tables(device, max(lengths[1]), 16),
        alibi_slopes=torch.rand(2, 2, device=device),
        sinks=torch.randn(2, device=device, requires_grad=True),
    )


@pytest.mark.parametrize(
    "lengths", [([2, 3, 1], [9, 600, 4]), ([20, 135, 3], [30, 140, 9])], ids=str
)
def test_used_key_lengths_and_the_log_sum_exp(device, lengths):
    used = torch.tensor([lengths[1][0] - 4, lengths[1][1], 0], device=device)
    options = {"causal": True, "align": "bottom_right", "kv_lengths": used, "lse": True}
    check_packed(device, *lengths, dtype=torch.float16, spare=2, **options)


def test_a_used_length_past_the_sequence_gives_nan_or_an_error(device):
    def attend(device):
        ends, used = boundaries(device, [3, 4]), torch.tensor([4, 4], device=device)
        return ff.varlen_attention(*packed_qkv(device, 7, 7), ends, ends, 4, 4, kv_lengths=used)

    out = attend(device)
    assert out[:3].isnan().all() and out[3:].isfinite().all()
    with ff.interpret(False), pytest.raises(ValueError, match="must not exceed"):
        attend("cpu")


def test_documents_do_not_leak(device, launches):
    q, k, v = (x.detach() for x in packed_qkv(device, 7, 7))
    ends = boundaries(device, [3, 4])
    before = ff.varlen_attention(q, k, v, ends, ends, 4, 4)
    q[2] = k[2] = v[2] = torch.nan
    assert torch.equal(ff.varlen_attention(q, k, v, ends, ends, 4, 4)[3:], before[3:])
    assert launches


@pytest.mark.parametrize("ends", [[0, 4, 9], [2, 4, 9], [0, 0, 0]], ids=str)
def test_tokens_outside_the_boundaries_get_zeros(device, launches, ends):
    inputs = packed_qkv(device, 12, 12)
    cu = torch.tensor(ends, device=device)
    out = ff.varlen_attention(*inputs, cu, cu, 5, 5)
    for x in (out, *torch.autograd.grad(out.sum(), inputs)):
        assert (x[: ends[0]] == 0).all() and (x[ends[-1] :] == 0).all() and x.isfinite().all()
    assert launches


BAD_BOUNDARIES = [[0, 5, 3, 9], [0, 4, 8, 13], [-1, 4, 8, 9], [0, 1, 2, 12]]


@pytest.mark.parametrize("ends", BAD_BOUNDARIES, ids=str)
def test_bad_boundaries_on_the_device_give_nan(device, ends, monkeypatch):
    # Sequences that overlap do race; they must still stay in bounds.
    monkeypatch.setattr("tests.support.checked_interpreter._Shadow.races", lambda *_: False)
    inputs = packed_qkv(device, 12, 12)
    cu = torch.tensor(ends, device=device)
    out = ff.varlen_attention(*inputs, cu, cu, 6, 6)
    assert all(x.isnan().all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("ends", BAD_BOUNDARIES, ids=str)
def test_bad_boundaries_on_the_host_raise(ends):
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        ff.varlen_attention(*packed_qkv("cpu", 12, 12), *[torch.tensor(ends)] * 2, 6, 6)


def test_unequal_lengths_need_an_alignment(device):
    def attend(device, q_lengths, k_lengths):
        inputs = packed_qkv(device, sum(q_lengths), sum(k_lengths))
        ends = (boundaries(device, lengths) for lengths in (q_lengths, k_lengths))
        return ff.varlen_attention(*inputs, *ends, 4, 4, causal=True)

    with pytest.raises(ValueError, match=r"top_left.*bottom_right"):
        attend(device, [3, 4], [4, 4])
    assert attend(device, [3, 4], [4, 3]).isnan().all()
    with ff.interpret(False), pytest.raises(ValueError, match="top_left"):
        attend("cpu", [3, 4], [4, 3])


def test_the_naive_form_equals_one_call_per_sequence():
    q, k, v = (x.double() for x in packed_qkv("cpu", 9, 12))
    q_ends, k_ends = [0, 2, 2, 8], [0, 5, 6, 12]
    options = {"causal": True, "rope": tables("cpu", 6, 16)}
    ends = torch.tensor(q_ends), torch.tensor(k_ends)
    out = ff.varlen_attention(q, k, v, *ends, 6, 6, align="bottom_right", **options)
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (q_ends, k_ends)), strict=True):
        parts = (x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
        alone = ff.attention(*parts, q_offset=d - c - (b - a), **options)
        torch.testing.assert_close(out[a:b], alone[0].transpose(0, 1))
    assert not out[8:].any()
