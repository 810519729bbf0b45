"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al. 2017), in naive PyTorch.

Attribute names follow the Annotated Transformer, so that its checkpoints load.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusedformer.transformer.models.positions import PositionalEncoding, rotate
from fusedformer.transformer.modules.rotary import RotaryEmbedding

HIDDEN_SCORE = -1e9


def subsequent_mask(size: int, device: torch.device | str | None = None) -> Tensor:
    """The bool `[1, size, size]` mask that lets each position see itself and those before it."""
    return torch.ones(1, size, size, dtype=torch.bool, device=device).tril()


def checked_mask(mask: Tensor) -> Tensor:
    """A `[B, 1, S]`, `[B, L, S]` or `[1, L, L]` mask, with three dimensions."""
    if mask.dim() == 2 and mask.size(0) == 1:
        mask = mask[None]
    if mask.dim() != 3:
        raise ValueError(
            f"Expected a mask of shape [B, 1, S], [B, L, S] or [1, L, L], got {list(mask.shape)}. "
            "For a [B, S] padding mask, pass mask.unsqueeze(1)."
        )
    return mask


def attention_probabilities(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Softmax of the scaled `[B, H, L, S]` scores. A fully masked row comes out uniform."""
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    if mask is not None:
        scores = scores.masked_fill(mask == 0, max(HIDDEN_SCORE, torch.finfo(scores.dtype).min))
    return scores.softmax(dim=-1)


class _AcceptsOtherNames(nn.Module):
    """Loads checkpoints that know its attributes by the keys of `other_names`."""

    other_names: dict[str, str]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name, dot, tail = key.removeprefix(prefix).partition(".")
            ours = prefix + self.other_names.get(name, name) + dot + tail
            if ours not in state_dict:
                state_dict[ours] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class LayerNorm(_AcceptsOtherNames):
    """Unlike `nn.LayerNorm`, this divides by the unbiased standard deviation plus `eps`."""

    other_names = {"a_2": "a", "b_2": "b"}  # noqa: RUF012

    def __init__(self, features: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.ones(features))
        self.b = nn.Parameter(torch.zeros(features))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        return self.a * (x - mean) / (std + self.eps) + self.b


class MultiHeadedAttention(nn.Module):
    """Attention with `h` heads. `attn` keeps the last call's probabilities, for plotting."""

    def __init__(self, h: int, d_model: int, dropout: float = 0.1, *, rope: bool = False) -> None:
        super().__init__()
        if h < 1 or d_model % h:
            raise ValueError(f"Expected h to divide d_model={d_model}, got h={h}. Change either.")
        self.h = h
        self.d_k = d_model // h
        self.linears = nn.ModuleList(nn.Linear(d_model, d_model) for _ in ("q", "k", "v", "out"))
        self.dropout = nn.Dropout(dropout)
        self.rotary = RotaryEmbedding(self.d_k, interleaved=True) if rope else None
        self.attn: Tensor | None = None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """`query` is `[B, L, d_model]`; `key` and `value` are `[B, S, d_model]`."""
        mask = None if mask is None else checked_mask(mask)[:, None]
        q, k, v = (
            linear(x).unflatten(-1, (self.h, self.d_k)).transpose(1, 2)
            for linear, x in zip(self.linears, (query, key, value), strict=False)
        )
        if self.rotary is not None:
            q, k = rotate(q, self.rotary), rotate(k, self.rotary)
        probabilities = self.dropout(attention_probabilities(q, k, mask))
        self.attn = probabilities.detach()
        out: Tensor = self.linears[3]((probabilities @ v).transpose(1, 2).flatten(2))
        return out


class PositionwiseFeedForward(nn.Module):
    """Two linear layers with a ReLU between them."""

    def __init__(self, d_model: int, d_ff: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.w_1 = nn.Linear(d_model, d_ff)
        self.w_2 = nn.Linear(d_ff, d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_2(self.dropout(self.w_1(x).relu()))
        return out


class SublayerConnection(nn.Module):
    """A pre-norm residual connection around any function of `x`."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.norm = LayerNorm(size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        out: Tensor = x + self.dropout(sublayer(self.norm(x)))
        return out


class EncoderLayer(nn.Module):
    """Self-attention, then the feed-forward network."""

    def __init__(
        self, size: int, self_attn: nn.Module, feed_forward: nn.Module, dropout: float
    ) -> None:
        super().__init__()
        self.self_attn = self_attn
        self.feed_forward = feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(2))
        self.size = size

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.sublayer[0](x, lambda h: self.self_attn(h, h, h, mask))
        out: Tensor = self.sublayer[1](x, self.feed_forward)
        return out


class DecoderLayer(nn.Module):
    """Self-attention, attention over the encoder's output, then the feed-forward network."""

    def __init__(
        self,
        size: int,
        self_attn: nn.Module,
        src_attn: nn.Module,
        feed_forward: nn.Module,
        dropout: float,
    ) -> None:
        super().__init__()
        self.self_attn = self_attn
        self.src_attn = src_attn
        self.feed_forward = feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(3))
        self.size = size

    def forward(
        self, x: Tensor, memory: Tensor, source_mask: Tensor | None, target_mask: Tensor | None
    ) -> Tensor:
        x = self.sublayer[0](x, lambda h: self.self_attn(h, h, h, target_mask))
        x = self.sublayer[1](x, lambda h: self.src_attn(h, memory, memory, source_mask))
        out: Tensor = self.sublayer[2](x, self.feed_forward)
        return out


class Encoder(nn.Module):
    """Encoder layers in turn, then a norm."""

    def __init__(self, layers: list[EncoderLayer], size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = LayerNorm(size)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask)
        out: Tensor = self.norm(x)
        return out


class Decoder(nn.Module):
    """Decoder layers in turn, then a norm."""

    def __init__(self, layers: list[DecoderLayer], size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = LayerNorm(size)

    def forward(
        self, x: Tensor, memory: Tensor, source_mask: Tensor | None, target_mask: Tensor | None
    ) -> Tensor:
        for layer in self.layers:
            x = layer(x, memory, source_mask, target_mask)
        out: Tensor = self.norm(x)
        return out


class Embeddings(nn.Module):
    """Token embeddings, scaled by `sqrt(d_model)`."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.lut = nn.Embedding(vocab, d_model)
        self.d_model = d_model

    def forward(self, tokens: Tensor) -> Tensor:
        out: Tensor = self.lut(tokens) * math.sqrt(self.d_model)
        return out


class Generator(nn.Module):
    """Decoder states to log-probabilities over the target vocabulary."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.proj = nn.Linear(d_model, vocab)

    def forward(self, x: Tensor) -> Tensor:
        return torch.log_softmax(self.proj(x), dim=-1)


class EncoderDecoder(_AcceptsOtherNames):
    """The whole model. It returns decoder states; `generator` turns them into log-probabilities."""

    other_names = {"src_embed": "source_embed", "tgt_embed": "target_embed"}  # noqa: RUF012

    def __init__(
        self,
        encoder: Encoder,
        decoder: Decoder,
        source_embed: nn.Sequential,
        target_embed: nn.Sequential,
        generator: Generator,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.source_embed = source_embed
        self.target_embed = target_embed
        self.generator = generator

    def forward(
        self, source: Tensor, target: Tensor, source_mask: Tensor | None, target_mask: Tensor | None
    ) -> Tensor:
        """Tokens `[B, S]` and `[B, L]` to states `[B, L, d_model]`. In a mask, nonzero is seen."""
        return self.decode(self.encode(source, source_mask), source_mask, target, target_mask)

    def encode(self, source: Tensor, source_mask: Tensor | None) -> Tensor:
        memory: Tensor = self.encoder(self.source_embed(source), source_mask)
        return memory

    def decode(
        self, memory: Tensor, source_mask: Tensor | None, target: Tensor, target_mask: Tensor | None
    ) -> Tensor:
        states: Tensor = self.decoder(self.target_embed(target), memory, source_mask, target_mask)
        return states


def make_model(
    src_vocab: int,
    tgt_vocab: int,
    N: int = 6,  # noqa: N803 (the paper's name)
    d_model: int = 512,
    d_ff: int = 2048,
    h: int = 8,
    dropout: float = 0.1,
    *,
    positions: Literal["sinusoidal", "rope"] = "sinusoidal",
    tie_embeddings: bool = False,
) -> EncoderDecoder:
    """Build an encoder-decoder with `N` layers a side; the defaults are Transformer-base.

    `positions="rope"` rotates q and k in self-attention in place of adding sinusoids.
    `tie_embeddings` shares one matrix between both embeddings and the generator.
    """
    if positions not in ("sinusoidal", "rope"):
        raise ValueError(f"Expected positions to be 'sinusoidal' or 'rope', got {positions!r}.")
    if tie_embeddings and src_vocab != tgt_vocab:
        raise ValueError(
            f"tie_embeddings needs equal vocabularies, got {src_vocab} and {tgt_vocab}. "
            "Use one vocabulary for both sides, or leave the embeddings untied."
        )
    rope = positions == "rope"

    def attention(rope: bool) -> MultiHeadedAttention:
        return MultiHeadedAttention(h, d_model, dropout, rope=rope)

    def feed_forward() -> PositionwiseFeedForward:
        return PositionwiseFeedForward(d_model, d_ff, dropout)

    def with_positions(tokens: Embeddings) -> nn.Sequential:
        after = nn.Dropout(dropout) if rope else PositionalEncoding(d_model, dropout)
        return nn.Sequential(tokens, after)

    encoder = [EncoderLayer(d_model, attention(rope), feed_forward(), dropout) for _ in range(N)]
    decoder = [
        DecoderLayer(d_model, attention(rope), attention(False), feed_forward(), dropout)
        for _ in range(N)
    ]
    source, target = Embeddings(d_model, src_vocab), Embeddings(d_model, tgt_vocab)
    generator = Generator(d_model, tgt_vocab)
    if tie_embeddings:
        target.lut.weight = generator.proj.weight = source.lut.weight
    model = EncoderDecoder(
        Encoder(encoder, d_model),
        Decoder(decoder, d_model),
        with_positions(source),
        with_positions(target),
        generator,
    )
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
    return model
