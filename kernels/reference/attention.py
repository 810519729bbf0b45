"""Attention in naive PyTorch: the specification of the kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.varlen import token_places
from fusedformer.kernels.reference.rope import rope as rotate
from fusedformer.kernels.rope.tables import RopeTables

# What the Annotated Transformer puts in place of a masked score.
MASKED_SCORE = -1e9


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """The output of `attention_with_lse`."""
    return _weighted_values(logits(q, k, **options), v, **options)


def attention_with_lse(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """`fusedformer.attention_with_lse`, unchecked.

    It also takes `dropout_factors`, `[B, H, Lq, Lk]`, to multiply by in place of a random draw.
    """
    scores = logits(q, k, **options)
    fully_masked = scores.isneginf().all(-1)
    lse = (
        scores.masked_fill(fully_masked[..., None], 0.0)
        .logsumexp(-1)
        .masked_fill(fully_masked, -torch.inf)
    )
    return _weighted_values(scores, v, **options), lse


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _trim(x: Tensor, kv_lengths: Tensor | None) -> Tensor:
    """Zero the rows past each sample's length, which may hold anything."""
    if kv_lengths is None:
        return x
    rows = torch.arange(x.shape[2], device=x.device)
    return x.masked_fill(rows[:, None] >= kv_lengths[:, None, None, None], 0.0)


def logits(
    q: Tensor,
    k: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    rope: RopeTables | None = None,
    q_offset: int | Tensor | None = None,
    kv_lengths: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blind_rows: str = "zeros",
    dropout_p: float = 0.0,
    dropout_factors: Tensor | None = None,
) -> Tensor:
    """What enters the softmax, in at least fp32: `[B, H, Lq, Lk]`, and one column for the sinks."""
    batch, heads, q_len, dim = q.shape
    k_len = k.shape[2]
    positions = torch.arange(q_len, device=q.device)[None]
    if q_offset is not None:
        positions = positions + (q_offset[:, None] if isinstance(q_offset, Tensor) else q_offset)
    keys = torch.arange(k_len, device=q.device)

    k = _trim(k, kv_lengths)
    if rope is not None:
        cos, sin, interleaved = rope
        q = rotate(q, cos, sin, interleaved=interleaved, positions=positions.expand(batch, -1))
        k = rotate(k, cos, sin, interleaved=interleaved)
    scores = q * (dim**-0.5 if scale is None else scale) @ _repeat_heads(k, heads).mT
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)

    left, right = window or (None, None)
    right = 0 if causal else right
    hidden = []
    if alibi_slopes is not None or left is not None or right is not None:
        distance = keys - positions[:, None, :, None]
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[..., None, None].to(scores.dtype) * distance.abs()
        if left is not None:
            hidden.append(distance < -left)
        if right is not None:
            hidden.append(distance > right)
    if mask is not None:
        hidden.append(~mask)
    if kv_lengths is not None:
        hidden.append(keys >= kv_lengths[:, None, None, None])
    for where in hidden:
        scores = scores.masked_fill(where, MASKED_SCORE if blind_rows == "mean" else -torch.inf)

    if kv_lengths is not None:
        impossible = (kv_lengths < 0) | (kv_lengths > k_len)
        scores = scores + torch.where(impossible, torch.nan, 0.0)[:, None, None, None]
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(batch, heads, q_len, 1)
        scores = torch.cat((scores, column), dim=-1)
    return scores


def probabilities(scores: Tensor) -> Tensor:
    """The softmax of `logits`, with zeros in a row that sees nothing."""
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(fully_masked, 0.0).softmax(-1).masked_fill(fully_masked, 0.0)


def _weighted_values(
    scores: Tensor,
    v: Tensor,
    *,
    kv_lengths: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_factors: Tensor | None = None,
    **_: Any,
) -> Tensor:
    weights = probabilities(scores)[..., : v.shape[2]]
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(weights.dtype)
    elif dropout_p:
        weights = F.dropout(weights, dropout_p)
    return weights.to(v.dtype) @ _repeat_heads(_trim(v, kv_lengths), scores.shape[1])


def _unpack(packed: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    """`[tokens, H, X]` to `[sequences, H, longest, X]`, padded with zeros."""
    tokens = packed.shape[0]
    rows = cu_seqlens[:-1, None] + torch.arange(longest, device=packed.device)
    rows = torch.where(rows < cu_seqlens[1:, None], rows, tokens).clamp(0, tokens)
    return F.pad(packed, (0, 0, 0, 0, 0, 1))[rows].transpose(1, 2)


def varlen_attention(*arguments: Any, **options: Any) -> Tensor:
    """The output of `varlen_attention_with_lse`."""
    return varlen_attention_with_lse(*arguments, **options)[0]


def varlen_attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    align: str | None = None,
    kv_lengths: Tensor | None = None,
    dropout_factors: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`fusedformer.varlen_attention_with_lse`, unchecked, by padding every sequence to the longest.

    `dropout_factors` is `[tokens, H, max_seqlen_k]`.
    """
    q_lengths = cu_seqlens_q.diff()
    k_lengths = cu_seqlens_k.diff() if kv_lengths is None else kv_lengths
    longest_q = max(max_seqlen_q, 1)
    if dropout_factors is not None:
        dropout_factors = _unpack(dropout_factors, cu_seqlens_q, longest_q)
    if align == "bottom_right":
        options["q_offset"] = k_lengths - q_lengths
        if rope := options.get("rope"):
            # The positions of padding rows run past the table, where they would read NaN.
            cos, sin = (F.pad(table, (0, 0, 0, longest_q)) for table in rope[:2])
            options["rope"] = RopeTables(cos, sin, rope.interleaved)
    out, lse = attention_with_lse(
        _unpack(q, cu_seqlens_q, longest_q),
        _unpack(k, cu_seqlens_k, max_seqlen_k),
        _unpack(v, cu_seqlens_k, max_seqlen_k),
        kv_lengths=k_lengths,
        dropout_factors=dropout_factors,
        **options,
    )
    sequence, index, used = token_places(cu_seqlens_q, q.shape[0])
    return (
        out[sequence, :, index].masked_fill(~used[:, None, None], 0.0),
        lse[sequence, :, index].T.masked_fill(~used, -torch.inf),
    )
