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
    per_feature: bool = False,
) -> Tensor:
    """Rotate the first `R` features of `x`, `[B, ..., L, D]`, in pairs.

    The tables are `[T, R/2]` or `[B, T, R/2]`, or twice as wide if `per_feature`. `positions` is
    `[L]` or `[B, L]`. A position outside the table turns its whole row into NaN.
    """
    width = cos.shape[-1] if per_feature else 2 * cos.shape[-1]
    cos, sin = (_per_token(table, positions, x) for table in (cos, sin))
    turned, rest = x[..., :width], x[..., width:]
    first, second = _members(turned, interleaved)
    first_cos, second_cos = _members(cos, interleaved) if per_feature else (cos, cos)
    first_sin, second_sin = _members(sin, interleaved) if per_feature else (sin, sin)
    new_first = first * first_cos - second * first_sin
    new_second = second * second_cos + first * second_sin
    out = _joined(new_first, new_second, interleaved).to(x.dtype)
    if rest.shape[-1] == 0:
        return out
    if positions is not None:
        rest = rest.masked_fill(cos[..., :1].isnan(), torch.nan)
    return torch.cat((out, rest), dim=-1)


def inverse_sin(sin: Tensor, *, interleaved: bool, per_feature: bool) -> Tensor:
    """The table with which `rope` is its own transpose, and so computes its gradient."""
    if not per_feature:
        return -sin
    first, second = _members(sin, interleaved)
    return -_joined(second, first, interleaved)


def _members(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair."""
    count = x.shape[-1] // 2
    pairs = x.unflatten(-1, (count, 2) if interleaved else (2, count))
    first, second = pairs.unbind(-1 if interleaved else -2)
    return first, second


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), dim=-1 if interleaved else -2).flatten(-2)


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
