"""Models pickled after `swap`: by version 0.1, and now."""

import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import fusedformer as ff
from fusedformer.transformer.swap.api import report_of
from fusedformer.transformer.swap.reader import bytecode
from tests.transformer.swap.helpers import assert_same, ran
from tests.transformer.swap.user_models import Mixed

STORED = Path(__file__).parents[2] / "stored"
pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")


def our_names(model):
    """What a pickle of `model` imports from this package."""
    operations = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {argument for op, argument, _ in operations if op.name == "GLOBAL"}
    return {name for name in names if name.startswith("fusedformer.transformer.swap")}


def check_sample(sample, device, launches):
    model, inputs, expected, swapped = sample
    assert sorted(report_of(model).swapped) == swapped
    with torch.no_grad():
        out = model.to(device)(*(x if x is None else x.to(device) for x in inputs))
    assert_same((out if isinstance(out, torch.Tensor) else out[0]).cpu(), expected)
    assert "attention" in ran(launches)
    assert our_names(model) <= {"fusedformer.transformer.swap.mechanism restore"}
    ff.unswap(model)
    assert not report_of(model).swapped


@pytest.mark.parametrize("name", ["mixed", "torch.nn", "gpt", "encoder-decoder", "fused attention"])
def test_model_of_version_0_1(name, device, launches):
    samples = torch.load(STORED / "swapped-models-0.1.pt", weights_only=False)
    check_sample(samples[name], device, launches)


@pytest.mark.parametrize(("name", "was"), [("llama", "sdpa"), ("gpt2", "eager"), ("bert", "sdpa")])
def test_transformers_model_of_version_0_1(name, was, device, launches):
    version = ".".join(pytest.importorskip("transformers").__version__.split(".")[:2])
    path = STORED / f"swapped-transformers-{version}-0.1.pt"
    if not path.exists():
        pytest.skip("Transformers' pickles only open in the version that wrote them")
    sample = torch.load(path, weights_only=False)[name]
    assert sample[0].config._attn_implementation == was
    check_sample(sample, device, launches)


def test_a_new_pickle_names_one_function_and_keeps_the_backend():
    model = Mixed()
    ff.swap(model, backend="triton")
    assert our_names(model) == {"fusedformer.transformer.swap.mechanism restore"}
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    loaded = torch.load(buffer, weights_only=False)
    assert [type(each) for each in loaded.modules()] == [type(each) for each in model.modules()]


def test_an_unknown_python_swaps_nothing_and_opens_pickles_unswapped(monkeypatch):
    model = Mixed()
    ff.swap(model)
    stored = pickle.dumps(model)
    monkeypatch.setattr(bytecode, "NEWEST_PYTHON", (3, 10))
    with pytest.warns(ff.FallbackWarning, match="up to 3.10"):
        loaded = pickle.loads(stored)
    report = ff.swap(loaded)
    assert not report.swapped and "up to 3.10" in report.skipped[""]
    assert list(map(type, loaded.modules())) == list(map(type, Mixed().modules()))
