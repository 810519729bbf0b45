"""Attention without the kernels: the oracle's results, in memory that is linear in length."""

import itertools
import random

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attention import api, cpu
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.runtime.torch_compat import intercept_operators, tree_leaves

B, H, LQ, LK, D = 2, 4, 11, 14, 8


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def options():
    angles = torch.randn(40, D // 2, dtype=torch.float64)
    return {
        "causal": {"causal": True},
        "window": {"window": (3, 1)},
        "late queries": {"causal": True, "q_offset": 3},
        "offsets": {"causal": True, "q_offset": torch.tensor([0, 5])},
        "mask": {"mask": torch.rand(B, 1, LQ, LK) > 0.8},
        "key mask": {"mask": torch.rand(B, 1, 1, LK) > 0.3},
        "bias": {"bias": torch.randn(H, LQ, LK)},
        "learned bias": {"bias": leaves((H, 1, LK))[0]},
        "swamping bias": {"bias": torch.zeros(LQ, LK).index_fill(0, torch.tensor(2), -1e30)},
        "kv_lengths": {"kv_lengths": torch.tensor([0, 9])},
        "equal kv_lengths": {"kv_lengths": torch.tensor([9, 9])},
        "alibi": {"alibi_slopes": torch.rand(H, dtype=torch.float64)},
        "softcap": {"softcap": 2.0},
        "sinks": {"sinks": leaves((H,))[0]},
        "rope": {"rope": ff.RopeTables(angles.cos(), angles.sin())},
        "negative scale": {"scale": -0.5},
    }


def assert_same(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    outputs = [[y.nan_to_num(neginf=0.0) for y in tree_leaves(each)] for each in (found, expected)]
    incoming = [torch.randn_like(y) for y in outputs[0]]
    torch.testing.assert_close(*(torch.autograd.grad(ys, inputs, incoming) for ys in outputs))


@pytest.fixture(params=["whole", "in chunks", "in bands"])
def _chunking(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(cpu, "CHUNK_SCORES", 1)
        monkeypatch.setattr(cpu, "_FEWEST_ROWS", 4)
    if request.param == "in bands":
        monkeypatch.setattr(cpu, "_BAND_ROWS", 4)


@pytest.mark.usefixtures("_chunking")
def test_each_pair_of_options_gives_the_oracle_s_result():
    for pair in itertools.combinations_with_replacement(options().values(), 2):
        chosen = {"q_offset": 0} | pair[0] | pair[1]
        inputs = leaves((B, H, LQ, D), (B, 2, LK, D), (B, 2, LK, D))
        learned = [x for x in chosen.values() if getattr(x, "requires_grad", False)]
        found, expected = (f(*inputs, **chosen) for f in (ff.attention, reference.attention))
        assert_same(found, expected, inputs + learned)


@pytest.mark.usefixtures("_chunking")
@pytest.mark.parametrize("visible", [0.1, 0.9])
def test_rows_that_average_and_the_log_sum_exp(visible):
    inputs = leaves((B, H, LQ, D), (B, H, LK, D), (B, H, LK, D))
    chosen = {"mask": torch.rand(B, 1, LQ, LK) < visible, "blind_rows": "mean"}
    for name in ("attention", "attention_with_lse"):
        found, expected = (getattr(module, name)(*inputs, **chosen) for module in (ff, reference))
        assert_same(found, expected, inputs)


@pytest.mark.usefixtures("_chunking")
def test_second_derivatives():
    inputs = leaves((1, 2, 6, 2), (1, 1, 6, 2), (1, 1, 6, 2))
    for chosen in ({"causal": True}, {"window": (2, 0)}):
        attend = lambda *qkv, chosen=chosen: ff.attention(*qkv, **chosen)  # noqa: E731
        assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


@pytest.mark.usefixtures("_chunking")
def test_the_backward_pass_drops_what_the_forward_pass_did():
    q, k, v = leaves(*[(1, 1, 12, 12)] * 3)
    identity = torch.eye(12, dtype=v.dtype)[None, None].requires_grad_()
    weights = ff.attention(q, k, identity, dropout_p=0.5)
    assert 0.3 < (weights == 0).double().mean() < 0.7
    torch.testing.assert_close(torch.autograd.grad(weights, identity, v)[0], weights.mT @ v)


@pytest.mark.parametrize("name", ["causal", "window", "alibi", "softcap", "rope", "kv_lengths"])
def test_packed_sequences(name):
    pick = random.Random(0).randrange
    q_lengths = torch.tensor([pick(4) for _ in range(12)])
    k_lengths = q_lengths + torch.tensor([pick(2) for _ in range(12)])
    bounds = [torch.cat([n.new_zeros(1), n.cumsum(0)]) + 1 for n in (q_lengths, k_lengths)]
    inputs = leaves((50, H, D), (60, 2, D), (60, 2, D))
    chosen = {"kv_lengths": q_lengths} if name == "kv_lengths" else options()[name]
    for function in ("varlen_attention", "varlen_attention_with_lse"):
        found, expected = (
            getattr(module, function)(*inputs, *bounds, 3, 4, align="bottom_right", **chosen)
            for module in (api, reference)
        )
        assert_same(found, expected, inputs)


def memory_of(attend, length):
    """The elements of the largest tensor in either pass, and of all that is kept in between."""
    largest, kept = [0], {}

    def measure(operator, arguments):
        result = operator(**arguments)
        largest.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // x.element_size()
        return x

    inputs = [torch.randn(1, 2, length, 4, requires_grad=True) for _ in "qkv"]
    with intercept_operators(measure):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            out = attend(*inputs)
        out.backward(out.detach())
    return max(largest), sum(kept.values())


def one_long_document_and_many_short(q, k, v):
    length = q.shape[2]
    bounds = torch.cat([torch.zeros(1).long(), torch.arange(length // 2, length + 1, 2)])
    tokens = (x[0].transpose(0, 1) for x in (q, k, v))
    return ff.varlen_attention(*tokens, bounds, bounds, length // 2, length // 2, causal=True)


@pytest.mark.parametrize(
    "attend",
    [
        lambda *qkv: ff.attention(*qkv, causal=True),
        lambda *qkv: ff.attention(*qkv, window=(100, 0)),
        lambda *qkv: ff.attention(*qkv, causal=True, kv_lengths=torch.tensor([500])),
        lambda *qkv: ff.attention(*qkv, softcap=5.0, dropout_p=0.1),
        lambda *qkv: ff.attention_with_lse(*qkv)[0],
        one_long_document_and_many_short,
    ],
)
def test_memory_is_linear_in_length(attend, monkeypatch):
    monkeypatch.setattr(cpu, "CHUNK_SCORES", 1)
    length = 512
    largest, kept = memory_of(attend, length)
    assert largest <= 2 * 64 * length and kept <= 100 * length
