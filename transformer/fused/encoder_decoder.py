"""The encoder-decoder's wiring on the fused kernels.

Activations are `[B, L, d_model]`, or `[tokens, d_model]` when packed: only attention can tell.
Modules are read, not called, so the caller has made sure that none of them has a hook.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.kernels.attention.checks import BlindRows
from fusedformer.kernels.attention.masks import PreparedMask, prepare_mask
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.transformer.fused.linears import Group, Linears
from fusedformer.transformer.fused.residual import Residual, dropout_rate
from fusedformer.transformer.models.encoder_decoder import (
    DecoderLayer,
    Embeddings,
    EncoderDecoder,
    EncoderLayer,
    MultiHeadedAttention,
    PositionwiseFeedForward,
    SublayerConnection,
    checked_mask,
)
from fusedformer.transformer.models.positions import PositionalEncoding

# From a layer's index, one of its attention modules and the normed stream to the heads' outputs.
Attend = Callable[[int, MultiHeadedAttention, Tensor], Tensor]


class Layout(Protocol):
    """Which keys each query sees."""

    def attend(self, module: MultiHeadedAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over projections with their heads side by side, as the result has them."""


class Padded:
    """Rows of equal length, under one of the naive model's masks.

    `blind_rows=False` promises that every query sees a key, which saves looking for the others.
    """

    def __init__(self, mask: Tensor | None, *, blind_rows: bool = True) -> None:
        self.blind_rows: BlindRows = "mean" if blind_rows and mask is not None else "zeros"
        self.mask: Tensor | PreparedMask | None = (
            None if mask is None else checked_mask(mask).bool()[:, None]
        )

    def prepared(self) -> "Padded":
        """Read the mask now, which saves a launch in each layer that shares it."""
        if isinstance(self.mask, Tensor):
            self.mask = prepare_mask(self.mask, blind_rows=self.blind_rows)
        return self

    def attend(self, module: MultiHeadedAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # They would be an earlier call's. Dynamo 2.11 cannot look, because `attn` is a property.
        if torch.compiler.is_compiling() or module.__dict__.get("attn") is not None:
            module.attn = None
        q, k, v = (split_heads(module, x).transpose(1, 2) for x in (q, k, v))
        out = attention(
            q,
            k,
            v,
            mask=self.mask,
            dropout_p=dropout_rate(module.dropout),
            rope=_tables(module, max(q.size(2), k.size(2)), q.device),
            blind_rows=self.blind_rows,
        )
        return out.transpose(1, 2).flatten(2)


class Packed(NamedTuple):
    """Sentences end to end: sentence `i` is rows `starts[i]` to `starts[i + 1]`."""

    query_starts: Tensor
    key_starts: Tensor
    longest: int
    causal: bool = False

    def attend(self, module: MultiHeadedAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = varlen_attention(
            split_heads(module, q),
            split_heads(module, k),
            split_heads(module, v),
            self.query_starts,
            self.key_starts,
            self.longest,
            self.longest,
            causal=self.causal,
            align="top_left",
            dropout_p=dropout_rate(module.dropout),
            rope=_tables(module, self.longest, q.device),
        )
        return out.flatten(1)


def split_heads(module: MultiHeadedAttention, x: Tensor) -> Tensor:
    """`[..., d_model]` to `[..., h, d_k]`."""
    return torch.unflatten(x, -1, (module.h, module.d_k))


def _tables(module: nn.Module, length: int, device: torch.device) -> RopeTables | None:
    rotary = getattr(module, "rotary", None)  # Pasted classes have no such attribute.
    return None if rotary is None else cast(RopeTables, rotary.tables(length, device))


def projections(module: nn.Module) -> Group:
    """The q, k, v and output layers."""
    return tuple(cast(MultiHeadedAttention, module).linears)


def memory_projections(layers: Iterable[nn.Module]) -> Group:
    """The k and v layers of every decoder layer: they all read the encoder's output."""
    modules = [cast(DecoderLayer, layer).src_attn for layer in layers]
    return tuple(linear for module in modules for linear in projections(module)[1:3])


def linear_groups(model: EncoderDecoder) -> list[Group]:
    """The layers that this wiring applies together, for `PreparedLinears`."""
    groups = [memory_projections(model.decoder.layers)]
    for layer in (*model.encoder.layers, *model.decoder.layers):
        own = projections(cast(EncoderLayer, layer).self_attn)
        network = cast(PositionwiseFeedForward, layer.feed_forward)
        groups += [own[:3], own[3:], (network.w_1,), (network.w_2,)]
        if isinstance(layer, DecoderLayer):
            cross = projections(layer.src_attn)
            groups += [cross[:1], cross[3:]]
    return groups


def attend(
    module: MultiHeadedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """One attention module by itself, with one GEMM for each distinct input."""
    layers, linears = projections(module), Linears()
    if key is not value:
        q, k, v = layers[0](query), layers[1](key), layers[2](value)
    elif query is key:
        q, k, v = linears.split(query, layers[:3])
    else:
        q, (k, v) = layers[0](query), linears.split(key, layers[1:3])
    return cast(Tensor, layers[3](Padded(mask).attend(module, q, k, v)))


def self_attention(layout: Layout, linears: Linears) -> Attend:
    """Attention of the stream over itself."""
    return lambda _, module, x: layout.attend(module, *linears.split(x, projections(module)[:3]))


def cross_attention(keys_and_values: Sequence[Tensor], layout: Layout, linears: Linears) -> Attend:
    """Attention over the outputs of `memory_projections`."""

    def over_memory(index: int, module: MultiHeadedAttention, x: Tensor) -> Tensor:
        (q,) = linears.split(x, projections(module)[:1])
        return layout.attend(module, q, keys_and_values[2 * index], keys_and_values[2 * index + 1])

    return over_memory


def run_layers(
    layers: Iterable[nn.Module], x: Tensor, attends: Sequence[Attend], linears: Linears
) -> Residual:
    """Encoder layers, given self-attention, or decoder layers, given cross-attention as well."""
    stream = Residual(x)
    for index, each in enumerate(layers):
        layer = cast(DecoderLayer, each)
        connections = cast(list[SublayerConnection], list(layer.sublayer))
        for place, connection in enumerate(connections):
            normed, skip = stream.normalize_for_linear(connection.norm)
            if place < len(attends):
                module = cast(MultiHeadedAttention, layer.src_attn if place else layer.self_attn)
                hidden, last = attends[place](index, module, normed), projections(module)[3]
            else:
                network = cast(PositionwiseFeedForward, layer.feed_forward)
                hidden = linears.rectified(normed, network.w_1, dropout_rate(network.dropout))
                last = network.w_2
            update, bias = linears.without_bias(hidden, last)
            stream = Residual(skip, update, bias, dropout_rate(connection.dropout))
    return stream


def embed(embedding: nn.Sequential, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
    """One of the model's embeddings, at `positions`: by default 0 on, along the last dimension."""
    words, after = cast(Embeddings, embedding[0]), embedding[1]
    scale = math.sqrt(words.d_model)
    if not isinstance(after, PositionalEncoding):
        return F.dropout(words.lut(tokens) * scale, dropout_rate(after))
    if positions is None:
        after.check_length(tokens.size(-1))
        waves = after.pe[0, : tokens.size(-1)]
    else:
        waves = after.pe[0].index_select(0, positions)
    return F.dropout(torch.add(waves, words.lut(tokens), alpha=scale), dropout_rate(after.dropout))


def check_length(embedding: nn.Sequential, length: int) -> None:
    """Refuse, on the host, positions that `embed` would look up in vain on the device."""
    if isinstance(after := embedding[1], PositionalEncoding):
        after.check_length(length)


def encode(
    model: EncoderDecoder, source: Tensor, layout: Layout, linears: Linears
) -> tuple[Tensor, ...]:
    """From the embedded source to each decoder layer's cross-attention keys and values."""
    stream = run_layers(model.encoder.layers, source, [self_attention(layout, linears)], linears)
    memory, _ = stream.normalize_for_linear(model.encoder.norm)
    return linears.split(memory, memory_projections(model.decoder.layers))


def decode(
    model: EncoderDecoder, target: Tensor, own: Attend, cross: Attend, linears: Linears
) -> Tensor:
    """From the embedded target to the states that the generator takes."""
    stream = run_layers(model.decoder.layers, target, [own, cross], linears)
    return stream.normalize_for_linear(model.decoder.norm)[0]
