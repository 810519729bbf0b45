"""Which case stands for which call."""

import pytest
import torch

import fusedformer as ff
from fusedformer.benchmarks.cases.suite import select
from fusedformer.benchmarks.run.from_model import cases_of, plan_for
from tests.benchmarks.check.models import blocks


def heads(length, count=4):
    return torch.randn(2, count, length, 16, dtype=torch.bfloat16)


def attend(q_length=24, length=24, kv_heads=4, **options):
    keys = heads(length, kv_heads)
    return lambda: ff.attention(heads(q_length), keys, keys, **options)


VISIBLE = torch.ones(24, 24, dtype=torch.bool)
ROWS, WEIGHT = torch.randn(2, 3, 8), torch.randn(5, 8)


@pytest.mark.parametrize(
    ("step", "family", "options"),
    [
        (attend(causal=True, kv_heads=1), "short", {"mask": "causal", "kv_heads": 1}),
        (attend(200, 130, dropout_p=0.2), "long", {"mask": "full", "q_length": 200, "dropout": 20}),
        (attend(mask=VISIBLE.tril()), "padded", {"mask": "causal", "dropout": 0}),
        (attend(mask=VISIBLE), "padded", {"mask": "full"}),
        (attend(bias=torch.zeros(4, 24, 24)), "bias", {"mask": "full"}),
        (attend(window=(5, 0)), "window", {"window": 5, "mask": "causal"}),
        (attend(1, 70, 2), "decode", {"length": 70, "q_length": 1, "kv_heads": 2}),
        (attend(causal=True, rope=ff.RotaryEmbedding(16).tables(24)), "rope-attention", {}),
        (lambda: ff.layer_norm(ROWS, (3, 8)), "norm", {"rows": 2, "width": 24, "kind": "layer"}),
        (lambda: ff.add_norm(ROWS.half(), ROWS), "add-norm", {"residual": "fp32", "dtype": "fp16"}),
        (lambda: ff.bias_relu_dropout(ROWS, None), "bias-relu", {"rows": 6, "width": 8}),
        (
            lambda: ff.linear_cross_entropy(ROWS, WEIGHT, torch.zeros(2, 3, dtype=torch.long)),
            "loss",
            {"rows": 6, "vocabulary": 5},
        ),
    ],
)
def test_a_call_becomes_a_case_of_its_family(step, family, options):
    (case,) = cases_of(lambda: [step(), step()])
    assert (case.family, case.origin) == (family, "user")
    assert case.options.items() >= options.items()


def test_a_growing_kv_cache_is_one_case():
    (case,) = cases_of(lambda: [attend(1, length)() for length in (30, 31, 32)])
    assert (case.family, case.size("length")) == ("decode", 32)


def test_packed_sequences_keep_their_tokens_and_their_longest():
    x, cu_seqlens = torch.randn(64, 2, 16), torch.arange(0, 65, 4, dtype=torch.int32)
    (case,) = cases_of(lambda: ff.varlen_attention(x, x, x, cu_seqlens, cu_seqlens, 4, 4))
    assert (case.family, case.sizes("batch", "length")) == ("packed", [4, 16])


def test_reading_a_model_runs_no_kernel_and_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(
        "fusedformer.kernels.offline.interpreter.run_interpreted", lambda _: pytest.fail("it ran")
    )
    model, x = blocks()
    model.append(torch.nn.BatchNorm1d(5))
    cases = plan_for(model, lambda: model(x), select([]), {"norm": False})
    assert [case.family for case in cases] == ["fp32"]
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
