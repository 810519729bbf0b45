"""Sequences that are laid end to end, and told apart by `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import varlen_attention


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, kwargs: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """`[B, H, L, D]` to `[B, L, H, D]`, with attention inside each sequence."""
    tokens = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    bounds, longest = [], []
    for side, x in (("q", q), ("k", k)):
        bounds.append(_cu_seqlens(kwargs, side).to(x.device, torch.int32))
        given = kwargs.get(f"max_length_{side}")
        # Reading a tensor would wait for the device, and an upper bound will do.
        longest.append(given if isinstance(given, int) else x.shape[0] * x.shape[2])
    out = varlen_attention(
        tokens[0], tokens[1], tokens[2], bounds[0], bounds[1], longest[0], longest[1],
        causal=causal, align="bottom_right", **options,
    )  # fmt: skip
    return out.view(q.shape[0], q.shape[2], *out.shape[1:])


def packed_mask(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, kwargs: dict[str, Any]
) -> Tensor:
    """`mask`, with the bounds of the sequences written into it."""
    q_sequence, q_position = _locate(q, _cu_seqlens(kwargs, "q"))
    k_sequence, k_position = _locate(k, _cu_seqlens(kwargs, "k"))
    visible = q_sequence.mT == k_sequence
    if mask is None:
        return visible & (k_position <= q_position.mT) if causal else visible
    if mask.dtype == torch.bool:
        return mask & visible
    return torch.where(visible, mask, torch.finfo(mask.dtype).min)


def _cu_seqlens(kwargs: dict[str, Any], side: str) -> Tensor:
    bounds = kwargs.get(f"cu_seq_lens_{side}")
    if not isinstance(bounds, Tensor):
        raise ValueError(
            f"packed sequences need cu_seq_lens_q and cu_seq_lens_k as tensors; "
            f"cu_seq_lens_{side} is {bounds!r}."
        )
    return bounds


def _locate(x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position counted from that one's end, as `[B, 1, 1, L]`."""
    bounds = bounds.to(x.device, torch.int64)
    tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], 1, 1, -1)
    sequence = torch.searchsorted(bounds, tokens, right=True)
    return sequence, tokens - bounds[sequence.clamp(max=bounds.numel() - 1)]
