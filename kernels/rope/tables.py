"""Cosine and sine tables: how to build them, and what makes them valid for a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import check_device, check_floating


class RopeTables(NamedTuple):
    """The cosine and sine of each position's angles, `[T, R/2]` or `[B, T, R/2]`.

    They rotate the first `R` features of a head. Feature `i` pairs with `i + R/2`, or, if
    `interleaved`, feature `2i` with `2i + 1`.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


def tables_at(positions: Tensor, dim: int, base: float, interleaved: bool) -> RopeTables:
    """Return fp32 tables `[*positions.shape, dim/2]` of `position * base**(-2i/dim)`."""
    # An fp32 angle at position 100,000 is off by up to 0.004 rad. Apple's GPUs have no float64.
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64
    pairs = dim // 2
    frequencies = torch.logspace(
        0.0, (1 - pairs) / pairs, pairs, base, dtype=dtype, device=positions.device
    )
    angles = positions[..., None] * frequencies
    return RopeTables(angles.cos().float(), angles.sin().float(), interleaved)


def check_tables(
    cos: Tensor,
    sin: Tensor,
    *,
    batch: int,
    head_dim: int,
    length: int,
    device: torch.device,
    per_feature: bool = False,
) -> None:
    """Raise unless the tables can rotate `batch` samples at positions 0 to `length - 1`."""
    for name, table in (("cos", cos), ("sin", sin)):
        check_floating(name, table)
        check_device(name, table, device)
    if cos.shape != sin.shape or cos.ndim not in (2, 3):
        raise ValueError(
            "cos and sin must have one shape, [positions, pairs] or [batch, positions, pairs], "
            f"got {list(cos.shape)} and {list(sin.shape)}."
        )
    columns = cos.shape[-1]
    if per_feature and (columns == 0 or columns % 2 or columns > head_dim):
        raise ValueError(
            f"with per_feature=True, cos and sin must have an even number of columns, 2 to "
            f"{head_dim} for a head dim of {head_dim}, got {columns}."
        )
    if not per_feature and (columns == 0 or 2 * columns > head_dim):
        raise ValueError(
            f"cos and sin must have one column per pair of features, 1 to {head_dim // 2} for a "
            f"head dim of {head_dim}, got {columns}. If they hold each angle twice, as in "
            "Transformers, pass the first half of their columns, or give rope per_feature=True."
        )
    if cos.ndim == 3 and cos.shape[0] != 1 and cos.shape[0] != batch:
        raise ValueError(
            f"cos and sin must have a batch size of 1 or {batch}, got shape {list(cos.shape)}."
        )
    if cos.shape[-2] < length:
        raise ValueError(
            f"cos and sin must cover {length} positions, got {cos.shape[-2]}. Build longer tables."
        )
