"""Sequences that are laid end to end, told apart by `position_ids` or by `cu_seq_lens_q/k`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sequences(NamedTuple):
    """The bounds of `varlen_attention`, over the tokens of all samples."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    def is_same(self, other: "Sequences") -> bool:
        """Whether both hold the very same tensors."""
        return self[0] is other[0] and self[1] is other[1]


def given_sequences(q: Tensor, k: Tensor, kwargs: dict[str, Any]) -> Sequences:
    """The sequences that the arguments of an attention function name."""
    bounds, longest = [], []
    for side, x in (("q", q), ("k", k)):
        bounds.append(kwargs.get(f"cu_seq_lens_{side}"))
        if not isinstance(bounds[-1], Tensor):
            raise ValueError(
                f"packed sequences need cu_seq_lens_q and cu_seq_lens_k as tensors; "
                f"cu_seq_lens_{side} is {bounds[-1]!r}."
            )
        given = kwargs.get(f"max_length_{side}")
        # Reading a tensor would wait for the device, and an upper bound will do.
        longest.append(given if isinstance(given, int) else x.shape[0] * x.shape[2])
    return Sequences(*bounds, *longest)  # type: ignore[arg-type]


def documents_as_sequences(documents: Tensor, positions: Tensor | None) -> Sequences | None:
    """None unless each document is one run of tokens, whose `positions` count up by one."""
    steps = documents.diff()
    is_regular = steps >= 0
    if positions is not None:
        is_regular &= (steps > 0) | (positions.diff() == 1)
    if not is_regular.all():
        return None
    starts = F.pad(steps > 0, (1, 0), value=True).flatten()
    return _between(F.pad(starts, (0, 1), value=True).nonzero().flatten())


def split_further(
    own: Sequences | None, given: Sequences, batch: int, length: int
) -> Sequences | None:
    """`own`, or else the samples, cut where `given` is too. None unless keys are cut as queries."""
    cuts = given.cu_seqlens_q
    if cuts is not given.cu_seqlens_k and not torch.equal(cuts, given.cu_seqlens_k):
        return None
    bounds = torch.arange(batch + 1, device=cuts.device) * length if own is None else own[0]
    cuts = cuts.to(bounds).clamp(0, batch * length)
    return _between(torch.cat([bounds, cuts]).unique())


def _between(bounds: Tensor) -> Sequences:
    bounds, longest = bounds.int(), int(bounds.diff().max())
    return Sequences(bounds, bounds, longest, longest)


def packed_mask(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, sequences: Sequences
) -> Tensor:
    """`mask`, with the bounds of the sequences written into it."""
    q_sequence, q_position = _locate(q, sequences.cu_seqlens_q)
    k_sequence, k_position = _locate(k, sequences.cu_seqlens_k)
    visible = q_sequence.mT == k_sequence
    if mask is None:
        return visible & (k_position <= q_position.mT) if causal else visible
    if mask.dtype == torch.bool:
        return mask & visible
    return torch.where(visible, mask, torch.finfo(mask.dtype).min)


def _locate(x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position counted from that one's end, as `[B, 1, 1, L]`."""
    bounds = bounds.to(x.device, torch.int64)
    tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], 1, 1, -1)
    sequence = torch.searchsorted(bounds, tokens, right=True)
    return sequence, tokens - bounds[sequence.clamp(max=bounds.numel() - 1)]
