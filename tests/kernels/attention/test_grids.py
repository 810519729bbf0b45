"""Grids follow the work: small ones are split, and packed ones follow the tokens."""

import math

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attention import splits
from fusedformer.kernels.offline.compiler import dry_run
from tests.kernels.attention.harness import check, check_packed, qkv, tables

pytestmark = pytest.mark.usefixtures("poison")


@pytest.fixture
def eager_splits(monkeypatch):
    """Split even small inputs, over a GPU that they leave idle."""
    monkeypatch.setattr(splits, "_LEAST_ROWS", 32)
    monkeypatch.setattr(splits, "multiprocessors", lambda device: 8)


def grids(launches):
    return {launch.name: launch.grid for launch in launches}


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
)
def test_every_pass_splits(device, launches, eager_splits, dtype):
    inputs = qkv(device, (1, 2, 70, 16), 140, kv_heads=1, dtype=dtype)
    check(*inputs, causal=True, q_offset=70, dropout_p=0.2, lse=True)
    found = grids(launches)
    assert found["attention_forward"][1] > 1 and found["attention_backward_queries"][1] > 1
    assert min(found["attention_backward_keys"][1:]) > 1


def test_splits_with_rope_and_a_full_bias(device, launches, eager_splits):
    bias = torch.randn(1, 2, 20, 131, device=device, requires_grad=True)
    inputs = qkv(device, (1, 2, 20, 16), 131, dtype=torch.float16)
    check(*inputs, rope=tables(device, 131, 16), bias=bias)
    assert grids(launches)["attention_backward_queries"][1] > 1


def test_the_one_pass_backward_splits_many_queries(device, launches, eager_splits):
    check(*qkv(device, (1, 2, 100, 16), 20, kv_heads=1, dtype=torch.float16))
    assert min(grids(launches)["attention_backward_keys"][1:]) > 1


def test_packed_sequences_split(device, launches, eager_splits):
    check_packed(device, [70, 3], [135, 9], dtype=torch.float16, spare=2)
    assert "attention_sum_splits" in grids(launches)


@pytest.mark.parametrize(("heads", "kv_heads"), [(14, 2), (32, 8), (8, 1), (4, 4)])
def test_gqa_with_a_small_batch_gets_two_waves_for_dk_and_dv(heads, kv_heads):
    inputs = qkv("meta", (1, heads, 2048, 64), kv_heads=kv_heads, dtype=torch.bfloat16)
    with dry_run() as launches:
        ff.attention(*inputs, causal=True).sum().backward()
    # Without GQA, the splits stop at 512 queries each.
    wanted = 2 * 132 if heads > kv_heads else 4 * 16 * 4
    assert math.prod(grids(launches)["attention_backward_keys"]) >= wanted


def test_a_full_grid_is_not_split():
    with dry_run() as launches:
        ff.attention(*qkv("meta", (8, 16, 2048, 64), kv_heads=4, dtype=torch.half)).sum().backward()
    assert len(launches) == 3


@pytest.mark.parametrize("sequences", [5, pytest.param(45, marks=pytest.mark.slow)])
def test_one_long_document_among_short_ones(device, launches, sequences):
    lengths = [index % 3 for index in range(sequences)]
    lengths[3] = 260
    check_packed(device, lengths, lengths, dtype=torch.float16, causal=True, spare=1)
    assert grids(launches)["attention_forward"][0] <= 2 * (sequences + 5)


def test_the_grid_follows_the_tokens():
    sequences, longest, heads = 20_001, 2**20, 32
    tokens = longest + 8 * 20_000
    q = torch.empty(tokens, heads, 64, dtype=torch.half, device="meta", requires_grad=True)
    ends = torch.empty(sequences + 1, dtype=torch.int32, device="meta")
    with dry_run() as launches:
        ff.varlen_attention(q, q, q, ends, ends, longest, longest, causal=True).sum().backward()
    assert max(math.prod(x.grid) for x in launches) <= heads * (tokens // 64 + sequences)
