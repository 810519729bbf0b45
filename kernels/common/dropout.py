"""Dropout from row and column keys.

Each row has two random 32-bit keys `a` (made odd) and `b`, and each column one, `x`. An element is
kept when `a * x + b`, wrapped to 32 bits, reaches a threshold. That is one multiply-add and one
comparison per element, and it gives the same mask for any tile shape, in forward and backward.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.select import where_at_least
from fusedformer.kernels.runtime.language import tl, triton

_LOWEST = -(2**31)


class Dropout(NamedTuple):
    """The keys of `draw_keys`, and what the probability comes to."""

    keys: tl.tensor
    columns: int
    threshold: int
    rescale: float  # What survivors are multiplied by.


class RowKeys(NamedTuple):
    multiplier: tl.tensor
    addend: tl.tensor


def survivor_scale(p: float) -> float:
    """What dropout multiplies the elements that it keeps by."""
    return 1.0 / (1.0 - p) if p < 1.0 else 0.0


def _padded(columns: int) -> int:
    """Column keys come in multiples of 16, which aligns the row keys for any width."""
    return (columns + 15) // 16 * 16


def draw_keys(rows: int, columns: int, device: torch.device) -> Tensor:
    """Draw the column keys, then each row's pair, from `device`'s generator.

    Call this outside any registered op: the compiler and checkpointing must see the draw.
    """
    count = _padded(columns) + 2 * rows
    return torch.randint(_LOWEST, -_LOWEST, (count,), dtype=torch.int32, device=device)


def _threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1) + _LOWEST


def describe_dropout(keys: Tensor | None, columns: int, p: float) -> Dropout | None:
    """The kernel argument for `keys`; `None` without them."""
    return (
        None if keys is None else Dropout(keys, _padded(columns), _threshold(p), survivor_scale(p))
    )


def dropout_factors(keys: Tensor, columns: int, p: float) -> Tensor:
    """What the kernels multiply by, rebuilt in PyTorch: float64 `[rows, columns]`."""
    x, (a, b) = keys[:columns].long(), keys[_padded(columns) :].long().view(-1, 2).unbind(1)
    mixed = ((a[:, None] | 1) * x + b[:, None] - _LOWEST) % 2**32 + _LOWEST
    return (mixed >= _threshold(p)).double() * survivor_scale(p)


@triton.jit
def row_keys(dropout: Dropout, rows: tl.tensor, valid: tl.tensor) -> RowKeys:
    """The keys of `rows`, in their shape."""
    pairs = (dropout.keys + dropout.columns).to(tl.pointer_type(tl.int64))
    pair = tl.load(pairs + rows, valid, 0)
    return RowKeys(pair.to(tl.int32) | 1, (pair >> 32).to(tl.int32))


@triton.jit
def column_keys(dropout: Dropout, columns: tl.tensor, RAGGED: tl.constexpr = True) -> tl.tensor:
    """The keys of `columns`, in their shape. Without `RAGGED`, all of them must exist."""
    return tl.load(dropout.keys + columns, columns < dropout.columns if RAGGED else None)


@triton.jit
def kept(dropout: Dropout, row: RowKeys, column: tl.tensor) -> tl.tensor:
    """Which elements survive. The row keys and column keys broadcast against each other."""
    return row.multiplier * column + row.addend >= dropout.threshold


@triton.jit
def drop(dropout: Dropout, row: RowKeys, column: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The fp32 `values` where elements are `kept`, without rescaling them, and zeros elsewhere."""
    return where_at_least(row.multiplier * column + row.addend, dropout.threshold, values, 0.0)
