"""The tools that people use on a Transformers model keep working after a swap."""

import copy
import types
import warnings

import pytest
import torch

import fusedformer as ff
from tests.transformer.swap.families import batch, build, transformers
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, twins
from tests.transformer.swap.test_api import kernels_run_in_a_new_process

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
ALL = {"attention", "norm", "rope", "activation"}


def test_save_pretrained_writes_the_same_files(tmp_path):
    original, swapped, _ = twins(build("t5"))
    folders = tmp_path / "original", tmp_path / "swapped"
    original.save_pretrained(folders[0])
    swapped.save_pretrained(folders[1])
    wanted, written = ({f.name: f.read_bytes() for f in folder.iterdir()} for folder in folders)
    assert written == wanted and "model.safetensors" in written


def test_deepcopy_stays_swapped_and_unswaps_on_its_own(device, launches):
    original, swapped, _ = twins(build("llama").to(device))
    clone = copy.deepcopy(swapped)
    ff.unswap(swapped)
    inputs = batch("llama", device)
    assert_same(clone(**inputs).logits, original(**inputs).logits)
    assert ran(launches) == ALL
    ff.unswap(clone)
    assert clone.config._attn_implementation == "eager" and clone.config is clone.model.config


@pytest.mark.slow
def test_pickle_into_a_new_process(tmp_path):
    names = kernels_run_in_a_new_process(build("llama"), torch.randint(40, (1, 6)), tmp_path)
    assert all(family in names for family in ALL)


def test_seventy_billion_parameters_on_meta():
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
        num_key_value_heads=8,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    report = ff.swap(model, strict=True)
    assert len(report.attention) == 80 and not report.skipped


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_autocast(family, device, launches):
    original, swapped, _ = twins(build(family, initializer_range=0.1).to(device))
    inputs = batch(family, device)
    run = torch.autocast(device.type, torch.bfloat16)(lambda model: model(**inputs).logits)
    assert_same_step(swapped, original, run, tolerance=0.03)
    assert ran(launches) >= {"attention", "norm"}


def test_gradient_checkpointing(device, launches):
    original, swapped, _ = twins(build("llama", use_cache=False).to(device).train())
    swapped.gradient_checkpointing_enable()
    inputs = batch("llama", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == ALL


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(f, marks=pytest.mark.slow) for f in ("bert", "gpt2", "t5"))]
)
def test_compile_fullgraph(family, device, launches):
    original, swapped, _ = twins(build(family, use_cache=False).to(device), backend="triton")
    inputs = batch(family, device)
    swapped.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) >= (ALL if family == "llama" else {"attention", "norm"})


@pytest.mark.parametrize("swap_first", [True, False])
def test_lora(swap_first, device, launches):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    original = build("bert").to(device)
    swapped = copy.deepcopy(original)
    if swap_first:
        ff.swap(swapped)
    original, swapped = adapted(original), adapted(swapped)
    if not swap_first:
        assert not ff.swap(swapped, strict=True).skipped
    inputs = batch("bert", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention", "norm"}


def test_trainer(device, launches, tmp_path):
    pytest.importorskip("accelerate")
    original, swapped, _ = twins(build("llama"))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 40, (2, 6))]
    for model in (original, swapped):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=1, optim="sgd", learning_rate=0.1,
            weight_decay=0.1, report_to=[], save_steps=2, disable_tqdm=True,
            use_cpu=device.type == "cpu",
        )  # fmt: skip
        transformers.Trainer(model, arguments, train_dataset=data).train()
    assert_same(dict(swapped.state_dict()), dict(original.state_dict()))
    assert ran(launches) == ALL


def test_hub_kernels_are_left_and_the_rest_is_swapped(device, launches):
    kernels = pytest.importorskip("kernels")
    if not hasattr(kernels, "kernelize"):  # That is our own folder.
        pytest.skip("needs Hugging Face's `kernels` package")
    model = build("llama", "sdpa").to(device).eval()
    with (
        kernels.use_kernel_mapping({}, inherit_mapping=False),
        warnings.catch_warnings(action="ignore"),
    ):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cuda")  # It finds none.
    norm = model.model.norm
    norm.forward = types.MethodType(lambda self, x: x * self.weight, norm)  # As it installs one.
    inputs = batch("llama", device)
    expected = model(**inputs).logits
    report = ff.swap(model, strict=True)
    assert list(report.skipped) == ["model.norm"] and "replaced" in report.skipped["model.norm"]
    assert_same(model(**inputs).logits, expected)
    assert ran(launches) == ALL
