"""Choosing the next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Draws from `softmax(logits / temperature)`, among the `top_k` likeliest tokens if given.

    Temperature 0 is greedy. Draws follow `torch.manual_seed`, and are `torch.multinomial`'s.
    """

    temperature: float = 1.0
    top_k: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"Expected a finite temperature of 0 (greedy) or more, got {self.temperature}."
            )
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"Expected top_k to be at least 1, got {self.top_k}.")

    def __call__(self, logits: Tensor) -> Tensor:
        """From logits `[B, V]` to tokens `[B, 1]`, with no wait for the device."""
        if self.temperature < torch.finfo(torch.float32).tiny or self.top_k == 1:
            return logits.argmax(dim=-1, keepdim=True)
        if self.top_k is not None and self.top_k < logits.size(-1):
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -math.inf)
        if self.temperature != 1.0:  # With the largest at 0, a small temperature cannot overflow.
            logits = (logits.float() - logits.amax(dim=-1, keepdim=True)) / self.temperature
        probabilities = logits.softmax(dim=-1, dtype=torch.float32)
        # What `multinomial` does for one sample, without the kernels that check its input.
        waits = torch.empty_like(probabilities).exponential_()
        return (probabilities / waits).argmax(dim=-1, keepdim=True)


GREEDY = Sampling(temperature=0.0)
