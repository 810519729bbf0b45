"""Modules as users write them, for tests to vary and edit."""

import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.h, self.d_k, self.dropout = 2, 8, nn.Dropout(0.1)
        self.linears = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def edit(self, scores):
        return scores

    def shape(self, mask):
        return mask.unsqueeze(1)

    def forward(self, query, key, value, mask=None):
        rows = query.size(0)
        q, k, v = (
            f(x).view(rows, -1, 2, 8).transpose(1, 2)
            for f, x in zip(self.linears, (query, key, value), strict=False)
        )
        scores = self.edit(q @ k.mT / 8**0.5)
        if mask is not None:
            scores = scores.masked_fill(self.shape(mask) == 0, -1e9)
        return self.linears[3](
            (self.dropout(scores.softmax(-1)) @ v).transpose(1, 2).reshape(rows, -1, 16)
        )


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.act = (
            nn.Linear(16, 32),
            nn.Linear(16, 32),
            nn.Linear(32, 16),
            nn.SiLU(),
        )
        self.scale = 1.0

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * self.scale


SCALE = 1.0


class Caller(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, scale=SCALE)
