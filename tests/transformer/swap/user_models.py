"""Small models as people write them, importable by the processes that the tests start."""

import torch
import torch.nn.functional as F
from torch import nn


class OptionalBiasNorm(nn.Module):
    """nanoGPT's kind: eps is a constant of the code."""

    def __init__(self, width, bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, input):
        return F.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)


class CausalSelfAttention(nn.Module):
    def __init__(self, width=16, head_dim=8):
        super().__init__()
        self.head_dim = head_dim
        self.flash = True
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if self.flash:
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.mT * self.head_dim**-0.5
            hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
            y = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = OptionalBiasNorm(width)
        self.attn = CausalSelfAttention(width)

    def forward(self, x):
        return x + self.attn(self.norm(x))


class Mixed(nn.Module):
    """One module for each way of swapping."""

    def __init__(self, width=16):
        super().__init__()
        self.block = Block(width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 32, dropout=0.0, batch_first=True)
        self.norm = nn.RMSNorm(width)

    def forward(self, x):
        return self.norm(self.layer(self.block(x)))
