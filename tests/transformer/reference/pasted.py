"""The two architectures as a user might have them in a file of their own.

They share no code with the package. The encoder-decoder has the other set of attribute names, and
small methods for the look-alike tests to override.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def repeat(module, count):
    return nn.ModuleList([copy.deepcopy(module) for _ in range(count)])


class Norm(nn.Module):
    def __init__(self, size, eps=1e-6):
        super().__init__()
        self.a_2 = nn.Parameter(torch.ones(size))
        self.b_2 = nn.Parameter(torch.zeros(size))
        self.eps = eps

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.a_2 * centred / (x.std(-1, keepdim=True) + self.eps) + self.b_2


class Attention(nn.Module):
    def __init__(self, h, d_model):
        super().__init__()
        self.h, self.d_k = h, d_model // h
        self.linears = repeat(nn.Linear(d_model, d_model), 4)
        self.attn = None
        self.dropout = nn.Dropout(0.1)

    def score(self, q, k):
        return torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(self.d_k)

    def hide(self, scores, mask):
        return scores.masked_fill(mask == 0, -1e9)

    def weigh(self, scores):
        return self.dropout(F.softmax(scores, dim=-1))

    def forward(self, query, key, value, mask=None):
        rows = query.size(0)
        q, k, v = (
            self.linears[i](x).view(rows, -1, self.h, self.d_k).transpose(1, 2)
            for i, x in enumerate((query, key, value))
        )
        scores = self.score(q, k)
        self.attn = self.weigh(scores if mask is None else self.hide(scores, mask.unsqueeze(1)))
        mixed = torch.matmul(self.attn, v).transpose(1, 2).contiguous()
        return self.linears[-1](mixed.view(rows, -1, self.h * self.d_k))


class Network(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return self.w_2(self.dropout(F.relu(self.w_1(x))))


class Connection(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm, self.dropout = Norm(size), nn.Dropout(0.1)

    def forward(self, x, inner):
        return x + self.dropout(inner(self.norm(x)))


class EncoderLayer(nn.Module):
    def __init__(self, size, h):
        super().__init__()
        self.self_attn, self.feed_forward = Attention(h, size), Network(size, 2 * size)
        self.sublayer, self.size = repeat(Connection(size), 2), size

    def forward(self, x, mask):
        x = self.sublayer[0](x, lambda y: self.self_attn(y, y, y, mask))
        return self.sublayer[1](x, self.feed_forward)


class DecoderLayer(nn.Module):
    def __init__(self, size, h):
        super().__init__()
        self.self_attn, self.src_attn = Attention(h, size), Attention(h, size)
        self.feed_forward = Network(size, 2 * size)
        self.sublayer, self.size = repeat(Connection(size), 3), size

    def forward(self, x, memory, src_mask, tgt_mask):
        x = self.sublayer[0](x, lambda y: self.self_attn(y, y, y, mask=tgt_mask))
        x = self.sublayer[1](x, lambda y: self.src_attn(y, memory, memory, src_mask))
        return self.sublayer[2](x, self.feed_forward)


class Encoder(nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.layers, self.norm = repeat(layer, count), Norm(layer.size)

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)


class Decoder(Encoder):
    def forward(self, x, memory, src_mask, tgt_mask):
        for layer in self.layers:
            x = layer(x, memory, src_mask, tgt_mask)
        return self.norm(x)


class Lookup(nn.Module):
    def __init__(self, size, vocab):
        super().__init__()
        self.lut, self.d_model = nn.Embedding(vocab, size), size

    def forward(self, x):
        return self.lut(x) * math.sqrt(self.d_model)


class Waves(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.dropout = nn.Dropout(0.1)
        angles = torch.outer(torch.arange(5000.0), 1e4 ** (torch.arange(0, size, 2) / -size))
        self.register_buffer("pe", torch.stack((angles.sin(), angles.cos()), -1).view(1, -1, size))

    def forward(self, x):
        return self.dropout(x + self.pe[:, : x.size(1)])


class Output(nn.Module):
    def __init__(self, size, vocab):
        super().__init__()
        self.proj = nn.Linear(size, vocab)

    def forward(self, x):
        return self.proj(x).log_softmax(-1)


class Seq2Seq(nn.Module):
    def __init__(self, vocab=11, count=1, size=16, h=2):
        super().__init__()
        self.encoder = Encoder(EncoderLayer(size, h), count)
        self.decoder = Decoder(DecoderLayer(size, h), count)
        self.src_embed = nn.Sequential(Lookup(size, vocab), Waves(size))
        self.tgt_embed = nn.Sequential(Lookup(size, vocab), Waves(size))
        self.generator = Output(size, vocab)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(self, src, tgt, src_mask, tgt_mask):
        memory = self.encoder(self.src_embed(src), mask=src_mask)
        return self.decoder(self.tgt_embed(tgt), memory, tgt_mask=tgt_mask, src_mask=src_mask)


# The lecture's classes read their sizes from globals.
n_embd, n_head, block_size, dropout = 16, 2, 12, 0.1


class NotebookHead(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.key, self.query, self.value = (
            nn.Linear(n_embd, head_size, bias=False) for _ in range(3)
        )
        self.register_buffer("tril", torch.tril(torch.ones(block_size, block_size)))
        self.dropout = nn.Dropout(dropout)

    def score(self, x, q, k):
        return q @ k.transpose(-2, -1) * x.shape[-1] ** -0.5

    def forward(self, x):
        length = x.shape[1]
        weights = self.score(x, self.query(x), self.key(x))
        weights = weights.masked_fill(self.tril[:length, :length] == 0, float("-inf"))
        return self.dropout(F.softmax(weights, dim=-1)) @ self.value(x)


class ScriptHead(NotebookHead):
    def score(self, x, q, k):
        return q @ k.transpose(-2, -1) * k.shape[-1] ** -0.5


class Heads(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.heads = nn.ModuleList([head(n_embd // n_head) for _ in range(n_head)])
        self.proj, self.dropout = nn.Linear(n_embd, n_embd), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.proj(torch.cat([each(x) for each in self.heads], dim=-1)))


class Widen(nn.Module):
    def __init__(self):
        super().__init__()
        wide = 4 * n_embd
        layers = nn.Linear(n_embd, wide), nn.ReLU(), nn.Linear(wide, n_embd), nn.Dropout(dropout)
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x)


class Block(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.sa, self.ffwd = Heads(head), Widen()
        self.ln1, self.ln2 = nn.LayerNorm(n_embd), nn.LayerNorm(n_embd)

    def forward(self, x):
        x = x + self.sa(self.ln1(x))
        return x + self.ffwd(self.ln2(x))


class LanguageModel(nn.Module):
    def __init__(self, head=NotebookHead, vocab=11, count=2):
        super().__init__()
        self.token_embedding_table = nn.Embedding(vocab, n_embd)
        self.position_embedding_table = nn.Embedding(block_size, n_embd)
        self.blocks = nn.Sequential(*[Block(head) for _ in range(count)])
        self.ln_f, self.lm_head = nn.LayerNorm(n_embd), nn.Linear(n_embd, vocab)

    def forward(self, idx, targets=None):
        positions = torch.arange(idx.shape[1], device=idx.device)
        x = self.token_embedding_table(idx) + self.position_embedding_table(positions)
        logits = self.lm_head(self.ln_f(self.blocks(x)))
        if targets is None:
            return logits, None
        logits = logits.view(-1, logits.shape[-1])
        return logits, F.cross_entropy(logits, targets.reshape(-1))
