"""Naming a model and its step: factories in files and modules, and Hugging Face models."""

import sys
from pathlib import Path

import pytest
import torch

from fusedformer.benchmarks.core.device import Cpu
from fusedformer.benchmarks.model.loading import find_function, load
from fusedformer.benchmarks.model.passes import with_backward

FACTORIES = """
import torch
from torch import nn

from widths import WIDTH

def positional(batch=2):
    return nn.Linear(WIDTH, 1), torch.randn(batch, WIDTH)

def several():
    return nn.Bilinear(WIDTH, WIDTH, 1), (torch.randn(2, WIDTH), torch.randn(2, WIDTH))

def keywords():
    return nn.Linear(WIDTH, 1), {"input": torch.randn(2, WIDTH)}

def own_backward():
    layer = nn.Linear(WIDTH, 1)
    def step():
        layer.zero_grad()
        out = layer(torch.ones(2, WIDTH))
        out.square().mean().backward()
        return out
    return layer, step

def alone():
    return nn.Linear(WIDTH, 1)

if __name__ == "__main__":
    raise SystemExit
"""
TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 16, "max_position_embeddings": 12}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}


@pytest.fixture(autouse=True)
def _factories(monkeypatch, tmp_path):
    Path("my work").mkdir()
    for file in ("my_models.py", "my work/random.py"):
        Path(file).write_text(FACTORIES, encoding="utf-8-sig", newline="\r\n")
        Path(file).with_name("widths.py").write_text("WIDTH = 4")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_models", "widths", "random_"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "target",
    [
        "my_models:positional",
        "my_models:several",
        "my_models.py:keywords",
        "my work/random.py:own_backward",
    ],
)
def test_a_factory_gives_a_step_and_backward_runs_once(target):
    model, step = load(target, Cpu())
    assert step().shape == (2, 1)
    training_step = with_backward(model, step)
    gradients = []
    for _ in range(2):
        training_step()
        gradients.append(model.weight.grad.clone())
    assert gradients[0].any() and torch.equal(*gradients)
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_file_is_imported_once_and_its_factory_gets_the_sizes():
    assert find_function("my_models.py:alone") is find_function("my_models:alone")
    assert len(load("my_models.py:positional", Cpu(), batch=7)[1]()) == 7
    with pytest.raises(ValueError, match="unexpected keyword argument 'length'"):
        load("my_models.py:positional", Cpu(), length=7)


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("my_models.py", "Expected file.py:function or package.module:function"),
        ("absent.py:make", "There is no file"),
        ("absent:make", "Cannot import absent"),
        ("my_models:absent", "has no function 'absent'"),
        ("my_models:alone", r"Return \(model, inputs\)"),
    ],
)
def test_bad_input_says_what_to_do(target, said):
    with pytest.raises(ValueError, match=said):
        load(target, Cpu())


def test_a_name_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"pip install transformers.*Give gpt, encoder-decoder"):
        load("gtp", Cpu())


def save(kind, options):
    cls = getattr(pytest.importorskip("transformers"), kind)
    cls(cls.config_class(**options)).save_pretrained("saved: model")
    return "saved: model"


@pytest.mark.parametrize(
    ("kind", "options", "field", "shape"),
    [
        ("LlamaForCausalLM", TEXT, "loss", ()),
        ("BertModel", TEXT, "last_hidden_state", (3, 6, 16)),
        ("T5ForConditionalGeneration", T5, "loss", ()),
        ("T5Model", T5, "last_hidden_state", (3, 6, 16)),
        ("ViTModel", TEXT | {"image_size": 4, "patch_size": 2}, "last_hidden_state", (3, 5, 16)),
    ],
)
def test_a_hugging_face_folder(kind, options, field, shape):
    length = None if "image_size" in options else 6
    model, step = load(save(kind, options), Cpu(), batch=3, length=length, dtype="bf16")
    assert (type(model).__name__, model.dtype, model.training) == (kind, torch.bfloat16, True)
    assert step()[field].shape == shape


def test_an_image_model_of_any_size_gets_images_and_no_length():
    folder = save("ResNetModel", {"embedding_size": 2, "hidden_sizes": [4], "depths": [1]})
    assert load(folder, Cpu(), batch=1)[1]().last_hidden_state.shape == (1, 4, 56, 56)
    with pytest.raises(ValueError, match="takes images"):
        load(folder, Cpu(), length=7)


def test_a_folder_without_a_model_or_a_length_beyond_it_is_refused():
    folder = save("BertModel", TEXT)
    assert load(folder, Cpu())[1]().last_hidden_state.shape == (2, 12, 16)
    with pytest.raises(ValueError, match="a length of at most 12"):
        load(folder, Cpu(), length=13)
    with pytest.raises(ValueError, match=r"Cannot load 'my work'. Give gpt"):
        load("my work", Cpu())


@pytest.mark.gpu
def test_both_commands_take_a_folder_on_a_gpu(cli):
    arguments = save("LlamaForCausalLM", TEXT), "--batch", 1, "--length", 8
    checked = cli("check", *arguments)
    assert checked.exit_code == 0 and "float64" not in checked.output, checked.output
    assert "our kernel" in cli("profile", *arguments, "--inference").output


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_command_takes_a_pretrained_model_by_name(cli, where):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"could not download {name}")
    sizes = "--batch", 2, "--length", 4, "--dtype", "fp32"
    checked = cli("check", name, *sizes)
    assert checked.exit_code == 0 and "float64" not in checked.output, checked.output
    assert "0 fell back, 0 reached nothing" in checked.output
    assert ("interpreter" in checked.output) == (where == "cpu")
    assert "Modules swapped: " in cli("profile", name, *sizes, "--inference").output
    benched = cli("bench", "padded", "--suite", "quick", "--from-model", name, *sizes)
    assert benched.exit_code == 0
    assert "batch=2 heads=12 length=4 head_dim=32" in benched.output
