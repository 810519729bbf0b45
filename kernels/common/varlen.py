"""Sequences laid end to end."""

import torch
from torch import Tensor


def token_places(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each packed token's sequence, its index there, and whether it belongs to one at all."""
    rows = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    used = (rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1])
    return sequence, torch.where(used, rows - cu_seqlens[sequence], 0), used
