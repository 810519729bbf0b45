"""`rope` and `rope_qk`."""

from typing import Any

from torch import Tensor

from fusedformer.kernels.reference import rope as reference
from fusedformer.kernels.rope.autograd import rope_op, rope_qk_op
from fusedformer.kernels.rope.kernel import MAX_HEAD_DIM
from fusedformer.kernels.rope.tables import check_tables
from fusedformer.kernels.runtime.arguments import (
    check_device,
    check_floating,
    check_indices,
    check_supported,
    is_readable,
)
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.plans.cache import planned


@planned
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    per_feature: bool = False,
) -> Tensor:
    """Rotate the first `R` features of each head in pairs, by the angles of the token's position.

    Args:
        x: `[B, H, L, D]` with any strides. Any `[..., L, D]` works; the first axis is the batch.
        cos: `[T, R/2]` or `[B, T, R/2]`, one row per position, with `R <= D`.
        sin: The same shape.
        interleaved: Pair feature `2i` with `2i + 1`, and not `i` with `i + R/2`.
        positions: `[L]` or `[B, L]` table rows, by default 0 to `L - 1`. One outside the table
            raises on the CPU. On a GPU, where looking would stall, it gives a row of NaN.
        per_feature: The tables are `R` wide, with an entry for each feature, as in Transformers.

    Returns:
        The shape and dtype of `x`.
    """
    check_rotation("x", x, cos, sin, positions, per_feature)
    if not uses_kernels(x):
        return reference.rope(
            x, cos, sin, interleaved=interleaved, positions=positions, per_feature=per_feature
        )
    out = rope_op(_with_heads(x), cos, sin, positions, interleaved, per_feature, False)
    return out if x.ndim == 4 else out.reshape(x.shape)


@planned
def rope_qk(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    per_feature: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope` of `q` and of `k`, in one launch.

    They share a head dim, and may differ in heads, strides and dtype, and without `positions` in
    length.
    """
    check_rotation("q", q, cos, sin, positions, per_feature)
    check_rotation("k", k, cos, sin, positions, per_feature)
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"q and k must have one head dim, got {q.shape[-1]} and {k.shape[-1]}. "
            "Call rope on each."
        )
    if not uses_kernels(q):
        options: dict[str, Any] = {
            "interleaved": interleaved,
            "positions": positions,
            "per_feature": per_feature,
        }
        return reference.rope(q, cos, sin, **options), reference.rope(k, cos, sin, **options)
    new_q, new_k = rope_qk_op(
        _with_heads(q), _with_heads(k), cos, sin, positions, interleaved, per_feature, False
    )
    if q.ndim == 4 and k.ndim == 4:
        return new_q, new_k
    return new_q.reshape(q.shape), new_k.reshape(k.shape)


def _with_heads(x: Tensor) -> Tensor:
    """`[..., L, D]` as `[B, H, L, D]`."""
    if x.ndim >= 4:
        return x if x.ndim == 4 else x.flatten(1, -3)
    return x[:, None] if x.ndim == 3 else x[None, None]


def check_rotation(
    name: str, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, per_feature: bool
) -> None:
    """Raise unless the tables can rotate `x` at these positions."""
    check_floating(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} must be [..., length, head_dim], got shape {list(x.shape)}.")
    shape, device = x.shape, x.device
    batch, length = shape[0] if x.ndim > 2 else 1, shape[-2]
    needed = length if positions is None else min(length, 1)
    check_tables(
        cos,
        sin,
        batch=batch,
        head_dim=shape[-1],
        length=needed,
        device=device,
        per_feature=per_feature,
    )
    kernels = uses_kernels(x)
    if kernels:
        check_supported(name, x)
        if shape[-1] > MAX_HEAD_DIM:
            raise ValueError(
                f"the head dim of {name} can be at most {MAX_HEAD_DIM}, got {shape[-1]}. "
                "Split the last axis into heads."
            )
    if positions is None:
        return
    check_indices("positions", positions)
    check_device("positions", positions, device)
    if positions.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"positions must have shape [{length}] or [{batch}, {length}] for {name} of shape "
            f"{list(shape)}, got {list(positions.shape)}."
        )
    if not kernels and is_readable(positions) and positions.numel():
        low, high = map(int, positions.aminmax())
        if low < 0 or high >= cos.shape[-2]:
            raise ValueError(
                f"positions must be rows of the tables, 0 to {cos.shape[-2] - 1}, got {low} to "
                f"{high}. Build longer tables, or correct the positions."
            )
