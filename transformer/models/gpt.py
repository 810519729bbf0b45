"""The character GPT of Karpathy's lecture "Let's build GPT", in naive PyTorch.

Attribute names and the order of construction follow the lecture, so that its checkpoints load and
its seed gives its losses.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.transformer.models.positions import rotate
from fusedformer.transformer.modules.rotary import RotaryEmbedding


@dataclass(frozen=True)
class GPTConfig:
    """The shape of a `GPT`. The defaults are the lecture's notebook.

    Scores are multiplied by `scale_by ** -0.5`: the notebook uses `n_embd`, and the lecture's later
    script `head_size`. `positions="rope"` rotates q and k in place of the position table.
    """

    vocab_size: int
    block_size: int = 32
    n_embd: int = 64
    n_head: int = 4
    n_layer: int = 4
    dropout: float = 0.0
    scale_by: Literal["n_embd", "head_size"] = "n_embd"
    positions: Literal["learned", "rope"] = "learned"

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "n_embd", "n_head", "n_layer"):
            if getattr(self, name) < 1:
                raise ValueError(f"Expected {name} to be at least 1, got {getattr(self, name)}.")
        if self.n_embd % self.n_head:
            raise ValueError(
                f"Expected n_head to divide n_embd={self.n_embd}, got n_head={self.n_head}. "
                "Change either."
            )
        if self.scale_by not in ("n_embd", "head_size"):
            raise ValueError(f"Expected scale_by 'n_embd' or 'head_size', got {self.scale_by!r}.")
        if self.positions not in ("learned", "rope"):
            raise ValueError(f"Expected positions 'learned' or 'rope', got {self.positions!r}.")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head


def check_context(length: int, block_size: int) -> None:
    """Refuse a context that the model has no positions for."""
    if length > block_size:
        raise ValueError(
            f"Expected at most block_size={block_size} tokens, got {length}. "
            f"Keep the last {block_size}, or build the model with a larger block_size."
        )


class Head(nn.Module):
    """One head of causal self-attention."""

    tril: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.key = nn.Linear(config.n_embd, config.head_size, bias=False)
        self.query = nn.Linear(config.n_embd, config.head_size, bias=False)
        self.value = nn.Linear(config.n_embd, config.head_size, bias=False)
        self.register_buffer("tril", torch.ones(config.block_size, config.block_size).tril())
        self.dropout = nn.Dropout(config.dropout)
        rope = config.positions == "rope"
        self.rotary = RotaryEmbedding(config.head_size, interleaved=True) if rope else None
        self.scale: float = getattr(config, config.scale_by) ** -0.5

    def forward(self, x: Tensor) -> Tensor:
        """`[B, T, n_embd]` to `[B, T, head_size]`."""
        length = x.size(1)
        q, k = self.query(x), self.key(x)
        if self.rotary is not None:
            q, k = rotate(q, self.rotary), rotate(k, self.rotary)
        scores = q @ k.transpose(-2, -1) * self.scale
        scores = scores.masked_fill(self.tril[:length, :length] == 0, float("-inf"))
        out: Tensor = self.dropout(scores.softmax(dim=-1)) @ self.value(x)
        return out


class MultiHeadAttention(nn.Module):
    """The heads side by side, then a projection."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = nn.ModuleList(Head(config) for _ in range(config.n_head))
        self.proj = nn.Linear(config.n_embd, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.dropout(self.proj(torch.cat([head(x) for head in self.heads], dim=-1)))
        return out


class FeedForward(nn.Module):
    """Two linear layers with a ReLU between them, four times as wide as the model."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(config.n_embd, 4 * config.n_embd),
            nn.ReLU(),
            nn.Linear(4 * config.n_embd, config.n_embd),
            nn.Dropout(config.dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.net(x)
        return out


class Block(nn.Module):
    """Attention, then the feed-forward network, each behind a norm and around a residual."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.sa = MultiHeadAttention(config)
        self.ffwd = FeedForward(config)
        self.ln1 = nn.LayerNorm(config.n_embd)
        self.ln2 = nn.LayerNorm(config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.sa(self.ln1(x))
        out: Tensor = x + self.ffwd(self.ln2(x))
        return out


class GPT(nn.Module):
    """A decoder-only language model."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding_table = nn.Embedding(config.vocab_size, config.n_embd)
        self.position_embedding_table = (
            None if config.positions == "rope" else nn.Embedding(config.block_size, config.n_embd)
        )
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Tokens `[B, T]` to `(logits, loss)`.

        Without `targets` the logits are `[B, T, V]` and the loss is `None`. With them the logits
        are `[B * T, V]`.
        """
        check_context(idx.size(1), self.config.block_size)
        x = self.token_embedding_table(idx)
        if self.position_embedding_table is not None:
            x = x + self.position_embedding_table(torch.arange(idx.size(1), device=idx.device))
        logits = self.lm_head(self.ln_f(self.blocks(x)))
        if targets is None:
            return logits, None
        logits = logits.flatten(0, 1)
        return logits, F.cross_entropy(logits, targets.flatten())

    @torch.no_grad()
    def generate(self, idx: Tensor, max_new_tokens: int) -> Tensor:
        """Append sampled tokens to `[B, T]`, each from the last `block_size` tokens before it."""
        for _ in range(max_new_tokens):
            logits, _ = self(idx[:, -self.config.block_size :])
            following = torch.multinomial(logits[:, -1].softmax(dim=-1), num_samples=1)
            idx = torch.cat((idx, following), dim=1)
        return idx
