"""What `MultiheadAttention` computes, as one function of tensors, which one plan can replay."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attention.api import varlen_attention
from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.rope.api import rope_qk
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.modules.split import split_evenly


class Layer(NamedTuple):
    """The module's parameters and settings."""

    in_weights: tuple[Tensor, ...]  # One for q, k and v together, or one for each.
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    heads: int
    batch_first: bool
    dropout_p: float
    backend: Backend

    @property
    def extra_keys(self) -> int:
        return (self.bias_k is not None) + self.add_zero_attn

    def sizes(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int, int]:
        """The batch size, 1 if there is no batch, and the numbers of queries and keys."""
        widths = [weight.shape[1] for weight in self.in_weights * (3 // len(self.in_weights))]
        batch = 0 if self.batch_first else 1
        if (
            query.dim() not in (2, 3)
            or key.dim() != query.dim()
            or key.shape[:-1] != value.shape[:-1]
            or (query.dim() == 3 and query.shape[batch] != key.shape[batch])
            or [query.shape[-1], key.shape[-1], value.shape[-1]] != widths
        ):
            q_dims, k_dims = ("B, L", "B, S") if self.batch_first else ("L, B", "S, B")
            raise RuntimeError(
                f"expected query [{q_dims}, {widths[0]}], key [{k_dims}, {widths[1]}] and "
                f"value [{k_dims}, {widths[2]}], or all three without B; got {list(query.shape)}, "
                f"{list(key.shape)} and {list(value.shape)}. Check batch_first={self.batch_first}."
            )
        if query.dim() == 2:
            return 1, query.shape[0], key.shape[0]
        return query.shape[batch], query.shape[1 - batch], key.shape[1 - batch]


@planned
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: Layer,
    tables: RopeTables | None,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and each head's weights if they are needed."""
    batched = query.dim() == 3
    masks = _masks(attn_mask, key_padding_mask, layer, layer.sizes(query, key, value), batched)
    if is_causal and attn_mask is None:
        raise RuntimeError(
            "is_causal is a hint about attn_mask, and no attn_mask was given. Pass one, such "
            "as nn.Transformer.generate_square_subsequent_mask(length)."
        )
    # PyTorch acts on the hint in just this case.
    causal = is_causal and key_padding_mask is None and not need_weights
    q, k, v = _project(query, key, value, layer)
    out, weights = _attend(q, k, v, layer, tables, [] if causal else masks, causal, need_weights)
    out = out.permute(2, 0, 1, 3) if batched and not layer.batch_first else out.transpose(1, 2)
    out = F.linear(out.flatten(2), layer.out_weight, layer.out_bias)
    return (out, weights) if batched else (out[0], None if weights is None else weights[0])


def attend_packed(
    tokens: Tensor, lengths: Tensor, layer: Layer, rotary: RotaryEmbedding | None
) -> Tensor:
    """Self-attention within each sample of `[tokens, embed_dim]`; `lengths` is on the CPU."""
    longest = int(lengths.max())
    bounds = F.pad(lengths.cumsum(0), (1, 0)).int().to(tokens.device, non_blocking=True)
    tables = None if rotary is None else rotary.tables(longest, tokens.device)
    return _attend_varlen(tokens, layer, tables, bounds, longest)


@planned
def _attend_varlen(
    tokens: Tensor, layer: Layer, tables: RopeTables | None, bounds: Tensor, longest: int
) -> Tensor:
    q, k, v = (x[0].transpose(0, 1) for x in _project(tokens, tokens, tokens, layer))
    sizes = (bounds, bounds, longest, longest)
    out = varlen_attention(q, k, v, *sizes, dropout_p=layer.dropout_p, rope=tables)
    return F.linear(out.flatten(1), layer.out_weight, layer.out_bias)


def _project(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> list[Tensor]:
    """Q, K and V as `[B, H, L, D]`, with one GEMM for each distinct input."""
    joined = len(layer.in_weights) == 1
    inputs, counts = [query, key, value], [1, 1, 1]
    if joined and key is value:
        inputs, counts = ([query], [3]) if query is key else ([query, key], [1, 2])

    def pieces(whole: Tensor) -> tuple[Tensor, ...]:
        rows = [count * (whole.shape[0] // 3) for count in counts]
        return (whole,) if len(rows) == 1 else whole.split_with_sizes(rows)

    weights = pieces(layer.in_weights[0]) if joined else layer.in_weights
    biases = [None] * len(counts) if layer.in_bias is None else pieces(layer.in_bias)
    heads: list[Tensor] = []
    for x, weight, bias, count in zip(inputs, weights, biases, counts, strict=True):
        out = F.linear(x, weight, bias)
        out = out[None] if x.dim() == 2 else out if layer.batch_first else out.transpose(0, 1)
        heads += split_evenly(out, count, layer.heads)
    return heads


def _masks(
    pairs: Tensor | None,
    keys: Tensor | None,
    layer: Layer,
    sizes: tuple[int, int, int],
    batched: bool,
) -> list[Tensor]:
    """Check `attn_mask` and `key_padding_mask`, and view them to broadcast to the scores."""
    batch, length, source = sizes
    masks = []
    if pairs is not None:
        shape = (length, source) if pairs.dim() == 2 else (batch * layer.heads, length, source)
        _check_mask("attn_mask", pairs, shape)
        leading = (1, 1) if pairs.dim() == 2 else (batch, layer.heads)
        masks.append(pairs.view(*leading, length, source))
    if keys is not None:
        _check_mask("key_padding_mask", keys, (batch, source) if batched else (source,))
        masks.append(keys.view(batch, 1, 1, source))
    return masks


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Layer,
    tables: RopeTables | None,
    masks: list[Tensor],
    causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention on `[B, H, L, D]` tensors, under masks in PyTorch's convention."""
    if tables is not None and (layer.extra_keys or need_weights or not uses_kernels(q)):
        q, k = rope_qk(q, k, tables.cos, tables.sin, interleaved=tables.interleaved)
        tables = None
    if layer.extra_keys:
        k, v = _append_keys(k, layer.bias_k, layer), _append_keys(v, layer.bias_v, layer)
        masks = [F.pad(mask, (0, layer.extra_keys)) for mask in masks]
    if need_weights:
        scores = (q * q.shape[3] ** -0.5) @ k.mT
        for mask in masks:
            scores = scores + _additive(mask, scores.dtype).to(scores.dtype)
        weights = F.dropout(scores.softmax(dim=-1), layer.dropout_p)
        return weights @ v, weights
    # The kernel takes one bool and one float operand, so two masks need not be merged.
    first_bool = next((mask for mask in masks if mask.dtype == torch.bool), None)
    added = [_additive(mask, q.dtype) for mask in masks if mask is not first_bool]
    out = routed_attention(
        q,
        k,
        v,
        backend=layer.backend,
        mask=None if first_bool is None else ~first_bool,
        bias=sum(added[1:], added[0]) if added else None,
        causal=causal,
        q_offset=0 if causal or tables is not None else None,
        dropout_p=layer.dropout_p,
        rope=tables,
    )
    return out, None


def _append_keys(x: Tensor, learned: Tensor | None, layer: Layer) -> Tensor:
    if learned is not None:
        row = learned.to(x.dtype).view(1, layer.heads, 1, -1)
        x = torch.cat([x, row.expand(x.shape[0], -1, -1, -1)], dim=2)
    return F.pad(x, (0, 0, 0, 1)) if layer.add_zero_attn else x


def _check_mask(name: str, mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.shape != shape or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise RuntimeError(
            f"{name} must be bool (True hides) or float (added), of shape {list(shape)}; "
            f"got {mask.dtype} of shape {list(mask.shape)}."
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, float("-inf"))
