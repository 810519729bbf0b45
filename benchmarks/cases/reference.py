"""The two reference models as benchmarks use them: their sizes, and batches to train on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.whole_model import MODEL_DTYPES, Subject, sentences
from fusedformer.benchmarks.core.records import Case, Options
from fusedformer.transformer.models.encoder_decoder import make_model
from fusedformer.transformer.models.gpt import GPT, GPTConfig
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.recipe import PRESETS

Batch = tuple[Tensor, Tensor]

WORDS = {"model": tuple(PRESETS), "preset": tuple(PRESETS["gpt"]), "dtype": MODEL_DTYPES}
BATCHES = 3

_SHAKESPEARES_CHARACTERS = 65
_SMALL: Options = {"layers": 2, "width": 64, "heads": 4, "vocabulary": 65}
_SMALL |= {"batch": 2, "length": 32, "dtype": "fp32"}


def _gpt_sizes(preset: str) -> Options:
    recipe = PRESETS["gpt"][preset]
    config = GPTConfig(_SHAKESPEARES_CHARACTERS, **recipe.shape)
    sizes: Options = {"layers": config.n_layer, "width": config.n_embd, "heads": config.n_head}
    sizes |= {"vocabulary": config.vocab_size, "batch": recipe.batch_size}
    return {"model": "gpt", **sizes, "length": config.block_size}


TINY_GPT: Options = _gpt_sizes("tiny") | {"dtype": "fp32"}
LARGE_GPT: Options = _gpt_sizes("10.8m") | {"dtype": "bf16", "preset": "10.8m"}
BASE: Options = {"model": "encoder-decoder", "layers": 6, "width": 512, "heads": 8}
BASE |= {"vocabulary": 37000, "batch": 400, "length": 64, "dtype": "bf16"}


def build_model(case: Case) -> nn.Module:
    """A GPT has the case's sizes, and its `preset`'s dropout and scale."""
    layers, width, heads, words = case.sizes("layers", "width", "heads", "vocabulary")
    if case.word("model") != "gpt":
        return make_model(words, words, layers, width, 4 * width, heads)
    sizes = {"block_size": case.size("length"), "n_embd": width, "n_head": heads, "n_layer": layers}
    shape: dict[str, Any] = PRESETS["gpt"][case.word("preset", "tiny")].shape | sizes
    return GPT(GPTConfig(words, **shape))


@dataclass(frozen=True)
class TrainingData:
    """Batches on the CPU, as a loader leaves them."""

    batches: list[Batch]
    tokens: int
    """Predicted in one batch, on average."""
    text: bool

    def naive_loss(self, model: Any) -> nn.Module:
        return losses.NaiveTextLoss(model) if self.text else losses.NaiveTranslationLoss(model)


def draw_batches(case: Case, fill: float) -> TrainingData:
    """Text fills its windows. Of a translation's tokens, `fill` are real."""
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    if case.word("model") == "gpt":
        texts = torch.randint(words, (BATCHES, batch, length + 1))
        batches = [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]
        return TrainingData(batches, batch * length, text=True)
    batches = [
        (sentences(batch, length, words, fill), sentences(batch, length + 1, words, fill))
        for _ in range(BATCHES)
    ]
    tokens = sum(int(target[:, 1:].count_nonzero()) for _, target in batches) // BATCHES
    return TrainingData(batches, tokens, text=False)


def built_in(
    name: str,
    device: torch.device,
    *,
    small: bool,
    batch: int | None = None,
    length: int | None = None,
    dtype: str | None = None,
) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The reference model of that name, and a step that returns its loss on a random batch."""
    options = LARGE_GPT if name == "gpt" else BASE | {"batch": 48, "vocabulary": 8000}
    given = {"batch": batch, "length": length, "dtype": dtype}
    changes = {option: value for option, value in given.items() if value is not None}
    case = Case(name, options | (_SMALL if small else {}) | changes)
    subject, data = Subject(case, device, build_model), draw_batches(case, fill=0.5)
    model, inputs = subject.fresh(), [x.to(device) for x in data.batches[0]]
    loss = data.naive_loss(model)

    def step() -> Tensor:
        with subject.precision():
            result: Tensor = loss(*inputs)
        return result

    return model, step
