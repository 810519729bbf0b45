"""The losses of Transformers' language models, alone and under PEFT and `Trainer`."""

import copy

import pytest
import torch

import fusedformer as ff
from tests.transformer.swap.families import COMMON, GROUPED, SEQ2SEQ, TEXT, build, transformers
from tests.transformer.swap.helpers import assert_same, randomise
from tests.transformer.swap.loss.support import (
    ONLY_LOSS,
    assert_same_training,
    fused_losses,
    labelled,
    loss_twins,
)

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")

EXPERTS = {"num_local_experts": 2, "experts_implementation": "eager"}
LAYERS = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
BOTH_SIDES = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in LAYERS.items()}
OTHERS = {
    "cohere": ("CohereForCausalLM", {**GROUPED, "logit_scale": 0.3}),
    "granite": ("GraniteForCausalLM", {**GROUPED, "logits_scaling": 3.0}),
    "mixtral": ("MixtralForCausalLM", {**GROUPED, **EXPERTS, "output_router_logits": True}),
    "roberta": ("RobertaForMaskedLM", {**COMMON, **TEXT}),
    "bart": ("BartForConditionalGeneration", {**SEQ2SEQ, **BOTH_SIDES}),
    "classifier": ("LlamaForSequenceClassification", GROUPED),
}


def model_of(family):
    if family not in OTHERS:
        return build(family, **({"final_logit_softcapping": 1.5} if family == "gemma2" else {}))
    name, options = OTHERS[family]
    cls = getattr(transformers, name)
    model = randomise(cls(cls.config_class(**options)))
    if family == "bart":
        model.final_logits_bias.normal_()
    return model


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "gemma2", "cohere", "granite", "mixtral", "bert", "roberta", "t5", "bart"],
)
def test_the_loss_and_gradients_are_the_originals(family, device, launches):
    original, fused, report = loss_twins(model_of(family).to(device))
    batch = labelled(device)
    assert list(report.swapped) == [""]
    assert_same_training(fused, original, lambda model: model(**batch).loss)
    assert fused_losses(launches) == 1
    out, expected = fused(**batch), original(**batch)
    assert out.logits is None
    assert list(out) == [key for key in expected if key != "logits"]


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 31},
        {"num_items_in_batch": torch.tensor(31), "ignore_index": 7, "labels": "tokens"},
        {"shift_labels": "tokens"},
        {"logits_to_keep": 3, "shift_labels": "last three"},
        {"return_dict": False},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_keywords_of_the_loss(options, device, launches):
    original, fused, _ = loss_twins(build("llama").to(device))
    batch = labelled(device)
    named = {"tokens": batch["input_ids"], "last three": batch["input_ids"][:, 3:].contiguous()}
    batch |= {key: named.get(value, value) for key, value in options.items()}
    assert_same_training(fused, original, lambda model: model(**batch)[0])
    assert fused_losses(launches) == 1


def test_with_everything_else_swapped_and_checkpointing(device, launches):
    original, batch = build("qwen3", tie_word_embeddings=True).to(device), labelled(device)
    original.gradient_checkpointing_enable()
    fused = copy.deepcopy(original)
    ff.swap(fused, loss=True, backend="triton")
    assert_same_training(fused, original, lambda model: model(**batch).loss)
    assert {"attention_forward", "norm_forward", "softmax_loss"} <= {x.name for x in launches}


def test_it_compiles(device, launches):
    original, fused, _ = loss_twins(model_of("gemma2").to(device))
    batch = labelled(device)
    fused.compile(backend="eager", fullgraph=True)
    assert_same_training(fused, original, lambda model: model(**batch, use_cache=False).loss)
    assert fused_losses(launches) == 1


def focal_loss(logits, labels, vocab_size, **kwargs):
    return (1 - logits.softmax(-1)).square().mean()


def test_other_losses_are_left_and_reported():
    model = build("llama")
    model.loss_function = focal_loss
    assert "logits.softmax(-1)" in ff.swap(model, **ONLY_LOSS).skipped[""]
    assert model(**labelled("cpu")).logits is not None
    assert "lm_head" in ff.swap(model_of("classifier"), **ONLY_LOSS).skipped[""]


def test_a_loss_on_the_output_of_another_language_model(device, launches):
    sides = build("bert").bert, build("gpt2", add_cross_attention=True)
    model = transformers.EncoderDecoderModel(None, *sides).to(device)
    model.config.decoder_start_token_id, model.config.pad_token_id = 1, 0
    original, fused, report = loss_twins(model)
    batch = labelled(device)
    assert not report.skipped
    assert_same_training(fused, original, lambda model: model(**batch).loss)
    assert fused_losses(launches) == 1


def test_a_resized_vocabulary(device, launches):
    twins = loss_twins(build("llama").to(device))[:2]
    for model in twins:
        torch.manual_seed(1)
        model.resize_token_embeddings(48, mean_resizing=False)
    batch = labelled(device, 48)
    assert_same_training(*reversed(twins), lambda model: model(**batch).loss)
    assert fused_losses(launches) == 1


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj", "lm_head"], "r": 2, "lora_alpha": 5} | options
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("swap_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.3},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "frozen", "modules_to_save"],
)
def test_adapters_on_the_head(options, swap_first, device, launches):
    original, batch = build("llama").to(device), labelled(device)
    fused = copy.deepcopy(original)
    if swap_first:
        ff.swap(fused, **ONLY_LOSS)
    original, fused = adapted(original, **options), adapted(fused, **options)
    if not swap_first:
        assert not ff.swap(fused, **ONLY_LOSS).skipped
    assert_same_training(fused, original, lambda model: model(**batch).loss)
    with fused.disable_adapter(), original.disable_adapter():
        assert_same(fused(**batch).loss, original(**batch).loss)
    assert fused_losses(launches) == 2


def test_dora_on_the_head_is_left():
    report = ff.swap(adapted(build("llama"), use_dora=True), **ONLY_LOSS)
    assert "not plain LoRA" in report.skipped["base_model.model"]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_with_gradient_accumulation(smoothing, device, launches, tmp_path):
    """`Trainer` smooths labels by itself, and shifts them if it knows the model's name."""
    pytest.importorskip("accelerate")
    batches = [labelled("cpu") for _ in range(4)]
    rows = [{key: value[row] for key, value in each.items()} for each in batches for row in (0, 1)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        label_smoothing_factor=smoothing,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=device.type == "cpu",
    )
    found = []
    for model in loss_twins(build("llama"))[:2]:
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        found.append((torch.tensor(logged), model.state_dict()))
    assert_same(*found)
    assert fused_losses(launches) == (0 if smoothing else 4)
    assert trainer.predict(rows).predictions.shape == (8, 6, 40)


@pytest.mark.slow
def test_pretrained_smollm2_fine_tunes_to_the_unswapped_losses(device, launches):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        original = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, use_kernels=False
        )
    except OSError as error:
        pytest.skip(f"could not download {name}: {str(error).splitlines()[0]}")
    fused = copy.deepcopy(original.to(device).train())
    assert not ff.swap(fused, loss=True).skipped
    tokens = tokenizer("Otters file their taxes in May.", return_tensors="pt").input_ids.to(device)
    found = []
    for model in (fused, original):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=2e-3), []
        for _ in range(3):
            losses.append(model(tokens, labels=tokens).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(torch.stack(losses).detach())
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)
    assert found[0][-1] < 0.9 * found[0][0]
    assert fused_losses(launches) == 3
