"""Architectures from Transformers, with random weights, trained after `swap`: M5."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.whole_model import FOR_THE_CPU, WORDS, Subject, sentences, swapped
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Role, Stage, Target, Work
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Candidate, Check, Family, Workload
from fusedformer.benchmarks.core.timing import Step
from fusedformer.transformer.training.steps import TrainingStep, text_optimizer

DEFAULT = "Transformers default"
_MODELS = ("gpt2", "bert", "t5", "llama")
_PADDED = ("bert", "t5")
_LONGEST_CHECKED = 300  # The oracle keeps every layer's scores in float64.


def _build(case: Case) -> Any:
    library = importlib.import_module("transformers")
    layers, width, heads, words, length = case.sizes(
        "layers", "width", "heads", "vocabulary", "length"
    )
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    sizes["max_position_embeddings"] = length
    kind, own = {
        "gpt2": (
            "GPT2LMHeadModel",
            {"n_embd": width, "n_head": heads, "n_layer": layers, "n_positions": length},
        ),
        "bert": ("BertForMaskedLM", sizes | {"intermediate_size": 4 * width}),
        "t5": (
            "T5ForConditionalGeneration",
            {"d_model": width, "num_heads": heads, "num_layers": layers, "d_kv": width // heads}
            | {"d_ff": 4 * width, "decoder_start_token_id": 0},
        ),
        "llama": (
            "LlamaForCausalLM",
            sizes
            | {"intermediate_size": 8 * width // 3}
            | {"num_key_value_heads": heads // 3 if heads % 3 == 0 else heads},
        ),
    }[case.word("model")]
    model = getattr(library, kind)
    tokens = {"vocab_size": words, "bos_token_id": 1, "eos_token_id": 1}
    return model(model.config_class(use_cache=False, **tokens, **own))


class _Objective(nn.Module):
    """Predict the real tokens of a batch that is padded with 0."""

    def __init__(self, model: nn.Module, padded: bool, field: str = "loss") -> None:
        super().__init__()
        self.model, self.padded, self.field = model, padded, field

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).long() if self.padded else None
        outputs = self.model(
            tokens, attention_mask=mask, labels=tokens.masked_fill(tokens == 0, -100)
        )
        result: Tensor = outputs[self.field]
        return result


def _eager(model: Any) -> Any:
    # Setting it on the outer model alone does not reach T5's stacks.
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    return model


def _train(case: Case, device: Device) -> Workload:
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    subject, padded = Subject(case, device, lambda: _build(case)), case.word("model") in _PADDED
    tokens, checked = (
        sentences(*shape, words, fill=0.75 if padded else 1.0)
        for shape in ((batch, length), (2, min(length, _LONGEST_CHECKED)))
    )

    def logits(change: Callable[[Any], Any], model: nn.Module) -> Tensor:
        sample = checked.to(device.torch_device)
        result: Tensor = _Objective(change(model), padded, "logits")(sample)[sample != 0]
        return result

    def candidate(name: str, role: Role, change: Callable[[Any], Any]) -> Candidate:
        def start(_: Stage) -> Step:
            loss = _Objective(change(subject.fresh()), padded)
            optimizer = text_optimizer(loss, lr=1e-4)
            train = TrainingStep(loss, optimizer, graphed=False, autocast=subject.autocast)
            return lambda _: train(tokens)

        def check(_: Stage) -> Check:
            return subject.check(*(functools.partial(logits, each) for each in (change, _eager)))

        return Candidate(name, role, start, None if name == NAIVE else check)

    candidates = [
        candidate(OURS, "ours", swapped),
        candidate(DEFAULT, "peer", lambda model: model),
        candidate(NAIVE, "peer", _eager),
    ]
    note = "Forward, backward and a fused AdamW update, all eager. Naive is their eager attention."
    note += " Real lengths are uniform in [L/2, L]." * padded
    work: dict[Stage, Work] = {"training": Work(tokens=int(torch.count_nonzero(tokens)))}
    return Workload(work, candidates, whole_model=True, note=note)


FAMILIES = [
    Family(
        "M5",
        "transformers",
        "GPT-2, BERT, T5 and a small Llama from Transformers, training after swap",
        [Target(1.3, DEFAULT, metric="wall"), Target(1.0, DEFAULT, metric="wall")],
        _train,
        defaults={
            "model": "gpt2",
            "layers": 12,
            "width": 768,
            "heads": 12,
            "vocabulary": 50257,
            "batch": 8,
            "length": 1024,
            "dtype": "bf16",
        },
        standard=[
            {},
            {"model": "bert", "vocabulary": 30522, "batch": 32, "length": 512},
            {
                "model": "t5",
                "layers": 6,
                "width": 512,
                "heads": 8,
                "vocabulary": 32128,
                "batch": 16,
                "length": 512,
            },
            {"model": "llama", "vocabulary": 32000, "batch": 8, "length": 2048},
        ],
        full=[
            {"model": model, "batch": batch, "length": length}
            for model in _MODELS
            for batch, length in ((1, 128), (11, 437))
        ],
        tiny=[{**FOR_THE_CPU, "model": model} for model in _MODELS],
        words=WORDS | {"model": _MODELS},
        needs="transformers",
    )
]
