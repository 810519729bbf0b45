"""Dropping the padding from a batch of sentence pairs, on the host."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedformer.kernels.runtime.launch import power_of_two
from fusedformer.transformer.graphs import bucket

_SHORTEST = 16
# Past this, rounding the longest sentence up would overrun the table of 5,000 sinusoids.
_LONGEST_ROUNDED = 4096
_TOKEN_STEP = 256


class PackedBatch(NamedTuple):
    """Sentences end to end. Sentence `i` is `starts[i]` to `starts[i + 1]`; the rest is filler."""

    source: Tensor
    source_positions: Tensor
    source_starts: Tensor
    target: Tensor
    labels: Tensor
    target_positions: Tensor
    target_starts: Tensor
    longest: int


def pack(source: Tensor, target: Tensor, pad: int = 0, *, buckets: bool = True) -> PackedBatch:
    """Pack `source` `[B, S]` and `target` `[B, L + 1]`, both on the CPU and padded on the right.

    The decoder reads `target[:, :-1]` and is to predict `target[:, 1:]`. A position whose label is
    padding adds nothing to the loss and is seen by none that does, so it goes too.

    With `buckets`, sizes are rounded up with filler, so that few CUDA graphs serve all batches.
    """
    if source.dim() != 2 or target.dim() != 2 or len(source) != len(target) or not len(source):
        raise ValueError(
            "Expected source [B, S] and target [B, L + 1] with the same B of at least 1, "
            f"got {list(source.shape)} and {list(target.shape)}."
        )
    if not (source.is_cpu and target.is_cpu):
        raise ValueError(
            f"Expected a batch on the CPU, got {source.device} and {target.device}. Pack before "
            "moving it: counting tokens on a GPU would wait for it."
        )
    for name, tokens in (("source", source), ("target", target)):
        real = tokens != pad
        bad = (real[:, 1:] & ~real[:, :-1]).any(1) | ~real.any(1)
        if bad.any():
            raise ValueError(
                f"Expected each row to be tokens followed by padding ({pad}), but row "
                f"{int(bad.nonzero()[0])} of {name} is empty or has padding before a token. "
                "Pad on the right, or use the padded step."
            )
    sources, source_longest = _pack_side([source], pad, buckets)
    targets, target_longest = _pack_side([target[:, :-1], target[:, 1:]], pad, buckets)
    longest = max(source_longest, target_longest)
    if buckets and longest <= _LONGEST_ROUNDED:
        longest = max(power_of_two(longest), _SHORTEST)
    return PackedBatch._make((*sources, *targets, longest))


def _pack_side(rows: list[Tensor], pad: int, buckets: bool) -> tuple[list[Tensor], int]:
    """Each of `rows` where the last is not padding, then positions and starts; and the longest."""
    real = rows[-1] != pad
    lengths = real.sum(1)
    sentences, positions = real.nonzero(as_tuple=True)
    filler = bucket(len(positions), _TOKEN_STEP) - len(positions) if buckets else 0
    empty_sentences = bucket(len(lengths)) - len(lengths) if buckets else 0
    tokens = [F.pad(each[sentences, positions], (0, filler), value=pad) for each in rows]
    starts = F.pad(lengths, (1, empty_sentences)).cumsum(0, dtype=torch.int32)
    return [*tokens, F.pad(positions, (0, filler)), starts], int(lengths.max())
