"""The oracle itself, and so the CPU path, against the documented meaning written as loops."""

import itertools
import math

import pytest
import torch

import fusedformer as ff


def test_every_option_means_what_the_manual_says():
    q, k, v = (torch.randn(2, *shape).double() for shape in ((4, 3, 2), (2, 7, 2), (2, 7, 5)))
    mask, bias = torch.rand(2, 1, 3, 7) > 0.2, torch.randn(4, 3, 7).double()
    slopes, sinks = torch.rand(2, 4).double(), torch.randn(4).double()
    offsets, lengths = [2, 4], [7, 5]
    angles = torch.arange(7.0).double()[:, None] * 0.3
    out, lse = ff.attention_with_lse(
        q,
        k,
        v,
        mask=mask,
        bias=bias,
        alibi_slopes=slopes,
        sinks=sinks,
        scale=0.7,
        softcap=1.5,
        window=(2, 1),
        q_offset=torch.tensor(offsets),
        kv_lengths=torch.tensor(lengths),
        rope=ff.RopeTables(angles.cos(), angles.sin()),
    )

    for b, h, i in itertools.product(range(2), range(4), range(3)):
        position, total, weighted = offsets[b] + i, math.exp(sinks[h]), torch.zeros(5).double()
        for j in range(max(position - 2, 0), min(position + 2, lengths[b])):
            query, key = complex(*q[b, h, i]), complex(*k[b, h // 2, j])
            dot = (query * key.conjugate() * math.e ** (0.3j * (position - j))).real
            score = 1.5 * math.tanh(0.7 * dot / 1.5) + bias[h, i, j]
            weight = math.exp(score - slopes[b, h] * abs(position - j)) * bool(mask[b, 0, i, j])
            total, weighted = total + weight, weighted + weight * v[b, h // 2, j]
        torch.testing.assert_close(out[b, h, i], weighted / total)
        assert lse[b, h, i].item() == pytest.approx(math.log(total))


def test_the_cpu_path_compiles_to_one_graph(launches):
    def both(q, ends):
        packed = q[0].transpose(0, 1)
        padded = ff.attention(q, q, q, causal=True, kv_lengths=ends[1:2])
        return padded, ff.varlen_attention(packed, packed, packed, ends, ends, 4, 4, causal=True)

    inputs = torch.randn(1, 2, 7, 8), torch.tensor([0, 3, 7])
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), both(*inputs))
    assert not launches
