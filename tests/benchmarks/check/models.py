"""Small models for `check` and `profile`, and faults that show only once a module is swapped."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    """Passes its dropout rate on in any mode. A single token takes a path without SDPA."""

    def __init__(self, width=16, rate=0.0):
        super().__init__()
        self.rate, self.qkv, self.out = rate, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        if x.shape[1] > 1:
            v = F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate, is_causal=True)
        return self.out(v.squeeze(1))


class Block(nn.Module):
    def __init__(self, width=16, rate=0.0):
        super().__init__()
        self.rate, self.norm, self.attn = rate, nn.LayerNorm(width), Attention(width, rate)

    def forward(self, x):
        return x + F.dropout(self.attn(self.norm(x)), self.rate)


def blocks(count=1, device="cpu", **options):
    """A model, and a batch for it."""
    model = nn.Sequential(*(Block(**options) for _ in range(count))).to(device)
    return model, torch.randn(1, 5, options.get("width", 16)).to(device)


def break_when_swapped(module, fault):
    original = type(module)
    module.register_forward_hook(lambda it, _, out: out if type(it) is original else fault(out))


def wrong_output(out):
    return out * 1.01


def wrong_gradient(out):
    return out + 0.01 * (out - out.detach())


def broken():
    """A factory, for the command line."""
    model, x = blocks(2)
    break_when_swapped(model[1].attn, wrong_output)
    return model, x
