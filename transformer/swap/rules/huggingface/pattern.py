"""What one of Transformers' mask functions shows, read from the closures that it is made of."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.transformer.swap.rules.huggingface import compat


class Pattern(NamedTuple):
    """A band around the diagonal, perhaps within documents.

    Attributes:
        left: How many keys before its own a query sees. None is all.
        right: How many after it.
        documents: `[B, L]`. Only tokens with equal entries see each other.
        positions: `[B, L]`. The band is measured in these, and not in indices.
    """

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None
    positions: Tensor | None = None


def read_pattern(function: Any) -> Pattern | None:
    """The pattern of a `mask_function`, or None if it has another, or is not Transformers' own."""
    maker = compat.stock_name(function)
    if maker == "causal_mask_function":
        return Pattern(right=0)
    if maker == "bidirectional_mask_function":
        return Pattern()
    if maker is None:
        return None
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    width = held.get("sliding_window")
    if maker == "sliding_window_overlay" and type(width) is int and width > 0:
        return Pattern(left=width - 1)
    if maker == "sliding_window_bidirectional_overlay" and type(width) is int and width >= 0:
        return Pattern(width, width)
    if maker == "packed_sequence_mask_function":
        return Pattern(documents=held["packed_sequence_mask"])
    if maker == "remap_positions_for_packed_sequence":
        inner = read_pattern(held["mask_function"])
        is_band = inner is not None and inner.documents is None and inner.positions is None
        return inner._replace(positions=held["position_ids"]) if inner and is_band else None
    if maker == "and_masks":
        return _intersection([read_pattern(each) for each in held["mask_functions"]])
    return None


def _intersection(parts: list[Pattern | None]) -> Pattern | None:
    known = [part for part in parts if part is not None]
    if not parts or len(known) < len(parts):
        return None
    lefts, rights, documents, positions = (
        [entry for entry in column if entry is not None] for column in zip(*known, strict=True)
    )
    if len(documents) > 1 or len(positions) > 1:
        return None
    narrowest = min(lefts, default=None), min(rights, default=None)
    return Pattern(*narrowest, next(iter(documents), None), next(iter(positions), None))
