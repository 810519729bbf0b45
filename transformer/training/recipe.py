"""Everything that decides the course of a training run, and the ready-made settings."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from fusedformer.transformer.models.encoder_decoder import EncoderDecoder, make_model
from fusedformer.transformer.models.gpt import GPT, GPTConfig

Architecture = Literal["gpt", "encoder-decoder"]


@dataclass(frozen=True)
class Recipe:
    """A model and its training. The defaults are the published run of the tiny GPT.

    Attributes:
        shape: Keyword arguments of `GPTConfig` or `make_model`, other than the vocabularies.
        batch_size: Windows of text or sentence pairs a step, over all ranks together.
        learning_rate: Constant, or with `warmup` the peak.
        warmup: Steps of linear rise, after which the rate falls as `step ** -0.5`.
        files: The GPT's text, or the source and the target. With none, a built-in task.
    """

    architecture: Architecture = "gpt"
    shape: dict[str, Any] = field(default_factory=dict)
    steps: int = 5000
    batch_size: int = 16
    learning_rate: float = 1e-3
    warmup: int = 0
    evaluate_every: int = 100
    evaluation_batches: int = 200
    seed: int = 1337
    files: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.architecture not in get_args(Architecture):
            raise ValueError(f"Expected 'gpt' or 'encoder-decoder', got {self.architecture!r}.")
        for name in ("steps", "batch_size", "evaluate_every", "evaluation_batches"):
            if operator.index(getattr(self, name)) < 1:
                raise ValueError(f"Expected {name} to be at least 1, got {getattr(self, name)}.")
        if self.warmup < 0:
            raise ValueError(f"Expected a warm-up of 0 steps or more, got {self.warmup}.")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"Expected a positive learning rate, got {self.learning_rate}.")
        if not 0 <= operator.index(self.seed) < 2**32:
            raise ValueError(f"Expected a seed from 0 to {2**32 - 1}, got {self.seed}.")

    @property
    def attention_modules(self) -> int:
        """How many `build` makes. Each has weights of its own."""
        if self.architecture == "gpt":
            config = GPTConfig(1, **self.shape)
            return operator.index(config.n_layer) * operator.index(config.n_head)
        return 3 * operator.index(self.shape.get("N", 6))

    def rate_at(self, step: int) -> float:
        """The learning rate of the step with this index."""
        if not self.warmup:
            return self.learning_rate
        progress = (step + 1) / self.warmup
        return self.learning_rate * min(progress, 1 / math.sqrt(progress))

    def build(self, vocabularies: list[list[str]]) -> GPT | EncoderDecoder:
        """A fresh model for these symbols: the text's, or the source's and the target's."""
        if self.architecture == "gpt":
            return GPT(GPTConfig(len(vocabularies[0]), **self.shape))
        return make_model(len(vocabularies[0]), len(vocabularies[1]), **self.shape)


PRESETS: dict[Architecture, dict[str, Recipe]] = {
    "gpt": {
        "tiny": Recipe(),
        "10.8m": Recipe(
            shape={
                "block_size": 256,
                "n_embd": 384,
                "n_head": 6,
                "n_layer": 6,
                "dropout": 0.2,
                "scale_by": "head_size",
            },
            batch_size=64,
            learning_rate=3e-4,
            evaluate_every=500,
        ),
    },
    "encoder-decoder": {
        "tiny": Recipe(
            "encoder-decoder",
            {"N": 2, "d_model": 64, "d_ff": 128, "h": 4, "dropout": 0.0},
            steps=1000,
            batch_size=64,
            learning_rate=2e-3,
            warmup=100,
            evaluation_batches=4,
        ),
        "small": Recipe(
            "encoder-decoder",
            {"N": 3, "d_model": 256, "d_ff": 1024, "h": 4},
            batch_size=128,
            learning_rate=1e-3,
            warmup=400,
            evaluate_every=250,
            evaluation_batches=8,
        ),
        # The paper's schedule peaks at `(d_model * warmup) ** -0.5`.
        "base": Recipe(
            "encoder-decoder",
            steps=100_000,
            batch_size=512,
            learning_rate=(512 * 4000) ** -0.5,
            warmup=4000,
            evaluate_every=1000,
            evaluation_batches=2,
        ),
    },
}
