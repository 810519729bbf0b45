"""Rotary position embeddings in naive PyTorch."""

import torch
from torch import Tensor


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """Rotate the first `R` features of `x`, `[B, ..., L, D]`, in pairs.

    The tables are `[T, R/2]` or `[B, T, R/2]`, and `positions` is `[L]` or `[B, L]`. A position
    outside the table turns its whole row into NaN.
    """
    pairs = cos.shape[-1]
    cos, sin = (_per_token(table, positions, x) for table in (cos, sin))
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        first, second = turned[..., 0::2], turned[..., 1::2]
    else:
        first, second = turned[..., :pairs], turned[..., pairs:]
    rotated = (first * cos - second * sin, second * cos + first * sin)
    out = torch.stack(rotated, dim=-1).flatten(-2) if interleaved else torch.cat(rotated, dim=-1)
    out = out.to(x.dtype)
    if rest.shape[-1] == 0:
        return out
    if positions is not None:
        rest = rest.masked_fill(cos[..., :1].isnan(), torch.nan)
    return torch.cat((out, rest), dim=-1)


def _per_token(table: Tensor, positions: Tensor | None, x: Tensor) -> Tensor:
    """Pick each token's row of `table`, shaped to broadcast against `x`."""
    if positions is None:
        rows = table[..., : x.shape[-2], :]
    else:
        inside = (positions >= 0) & (positions < table.shape[-2])
        index = torch.where(inside, positions, 0)
        if table.ndim == 2:
            rows = table[index]
        else:
            rows = table[torch.arange(table.shape[0], device=table.device)[:, None], index]
        rows = torch.where(inside[..., None], rows, torch.nan)
    if rows.ndim == 2:
        return rows
    if x.ndim == 2:
        return rows[0]
    return rows.reshape(rows.shape[0], *[1] * (x.ndim - 3), *rows.shape[1:])
