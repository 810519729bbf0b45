"""`bench` on a user's own kernel and model, from the command line and from Python."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.benchmarks.core import storage
from fusedformer.benchmarks.core.device import current_device
from tests.benchmarks.support import rows_of

MINE = """
import torch
import torch.nn.functional as F
from torch import nn

def attention(query, key, value, causal=False):
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal)

def never_causal(q, k, v, causal=False):
    return F.scaled_dot_product_attention(q, k, v)

def rms_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)

def rope(q, k, cos, sin):
    def rotate(x):
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
    return rotate(q), rotate(k)

def make():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True, device=device)
    return layer, torch.randn(3, 5, 32, device=device)
"""
SHAPE = "length=9,head_dim=16,batch=1,heads=2,dtype=fp32"
anywhere = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _my_file(monkeypatch, request):
    on_gpu = bool(request.node.get_closest_marker("gpu"))
    Path("mine.py").write_text(MINE.replace("torch.cuda.is_available()", str(on_gpu)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


@anywhere
def test_a_wrong_peer_is_named_and_a_right_one_passes(cli, where):
    command = "bench", "short", "--suite", "quick", "--shape", SHAPE, "--peer", "mine.py:attention"
    right = cli(*command, "--output", "a.json") if where == "cuda" else cli(*command)
    assert right.exit_code == 0, right.output
    assert "mine.py:attention" in right.output
    wrong = cli(*command, "--peer", "mine.py:never_causal")
    assert wrong.exit_code == 1
    assert re.search(r"Failures.*mine.py:never_causal, training: wrong", wrong.output, re.S)
    assert "mine.py:attention, " not in wrong.output


def test_a_peer_is_timed_like_the_rest_and_is_resumed(cli):
    options = "--suite", "quick", "--dry-run", "--peer", "mine.py:rope", "--output", "run.json"
    assert cli("bench", "rope", *options, "--budget", 0).exit_code == 75
    assert cli("bench", "--resume", "run.json").exit_code == 0
    (result,) = storage.load(Path("run.json")).results
    assert [bool(row.device and row.wall) for row in rows_of(result, "mine.py:rope")] == [True] * 2
    assert "mine.py:rope" in Path("run.html").read_text()


@pytest.mark.slow
def test_a_peer_in_a_child_process(cli):
    outcome = cli("bench", "rope", "--suite", "quick", "--peer", "mine.py:rope", "--jobs", 1)
    assert outcome.exit_code == 0
    assert re.search(r"mine.py:rope +\d+% +ok", outcome.output)


def test_a_peer_that_lacks_an_option_refuses_that_case(cli):
    outcome = cli("bench", "norm", "--peer", "mine.py:rms_norm")
    assert outcome.exit_code == 0
    assert re.search(r"kind=layer .* refused.*kind=rms .*:rms_norm +\d+% +ok", outcome.output, re.S)
    assert "unexpected keyword argument 'bias'" in outcome.output
    never_checked = cli("bench", "swiglu", "--peer", "mine.py:rms_norm")
    assert never_checked.exit_code == 1
    assert "mine.py:rms_norm refused every case" in never_checked.output


@anywhere
def test_from_python_it_neither_minds_nor_changes_the_callers_state(where):
    state = torch.get_rng_state()
    with torch.no_grad(), torch.device(where):
        report = ff.bench("dense-training", suite="quick")
    assert report.ok, report
    assert torch.equal(torch.get_rng_state(), state)


def test_a_peer_is_told_what_to_return():
    def transposed(q, k, cos, sin):
        return q.transpose(1, 2), None

    report = ff.bench("rope", peers=[transposed], suite="quick")
    assert not report.ok
    assert "got (a tensor [2, 9, 2, 16], NoneType)" in report.results[0].problems[0]


@anywhere
def test_from_python(where):
    def right(x, weight, eps):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    def no_weight_gradient(x, weight, eps):
        return right(x, weight.detach() + 0 * weight, eps)

    def spoils_its_input(x, weight, eps):
        out = right(x.clone(), weight, eps)
        x.data.zero_()
        return out

    shape = {"kind": "rms", "rows": 3, "width": 32, "dtype": "fp32"}
    peers = [spoils_its_input, right, no_weight_gradient]
    report = ff.bench("norm", peers=peers, shape=shape, suite="quick", dry_run=True, output="out")
    statuses = [[row.status for row in rows_of(report.results[0], f.__name__)] for f in peers]
    assert statuses == [["ok", "ok"], ["ok", "ok"], ["ok", "wrong"]]
    assert rows_of(report.results[0], "right")[1].device.median > 0
    assert not report.ok
    assert re.search(r"no_weight_gradient, training: wrong. dweight", str(report))
    assert len(list(Path("out").iterdir())) == 3
    assert ff.bench("norm", peers={"mine": right}, shape=shape, suite="quick").ok


@pytest.mark.parametrize(
    ("families", "options", "error", "said"),
    [
        ([], {}, TypeError, "names of families"),
        (["norm"], {"peers": print}, TypeError, "Put it in a list"),
        (["norm"], {"peers": [3]}, TypeError, "to be a function"),
        (["norm"], {"peers": [lambda: 1, lambda: 2]}, ValueError, "same name"),
        (["norm"], {"suite": "all"}, ValueError, "quick, standard or full"),
        (["norm"], {"shape": {"width": 0.5}}, ValueError, "whole number"),
        ([], {"from_model": nn.ReLU()}, TypeError, r"\(model, step\)"),
        ([], {"from_model": (nn.ReLU(), lambda: None)}, ValueError, "called none"),
    ],
)
def test_bad_input_from_python(families, options, error, said):
    with pytest.raises(error, match=said):
        ff.bench(*families, **options)


@anywhere
def test_from_a_factory(cli, where):
    options = "--suite", "quick", "--from-model", "mine.py:make", "--peer", "mine.py:attention"
    outcome = cli("bench", "A", *options)
    assert outcome.exit_code == 0, outcome.output
    assert "batch=3 heads=2 length=5 head_dim=16 mask=full" in outcome.output
    assert "rows=15" not in outcome.output


@anywhere
def test_from_a_transformers_model(where):
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(
        vocab_size=11,
        hidden_size=64,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=4,
    )
    model = transformers.MistralForCausalLM(config).to(current_device().torch_device)
    tokens, classes = (
        torch.ones(2, 7, dtype=torch.long, device=where),
        list(map(type, model.modules())),
    )
    report = ff.bench(from_model=(model, lambda: model(tokens)), suite="quick")
    assert report.ok
    assert list(map(type, model.modules())) == classes
    cases = {result.case.family: result.case.options for result in report.results}
    assert len(cases) == len(report.results), "both layers make the same calls"
    heads = {"batch": 2, "heads": 4, "kv_heads": 2, "length": 7, "head_dim": 16, "dtype": "fp32"}
    assert (cases.pop("window", None) or cases.pop("padded")).items() >= (
        heads | {"mask": "causal"}
    ).items()
    assert cases == {
        "rope": heads | {"pairing": "half"},
        "norm": {"rows": 14, "width": 64, "kind": "rms", "dtype": "fp32"},
        "add-norm": {"rows": 14, "width": 64, "kind": "rms", "dtype": "fp32"},
        "swiglu": {"rows": 14, "width": 48, "dtype": "fp32"},
    }
