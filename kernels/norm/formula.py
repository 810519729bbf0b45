"""What the three norms differ in, shared by the forward and backward kernels.

| Kind           | Centred | `1 / inverse_spread`                   |
|----------------|---------|----------------------------------------|
| `layer`        | yes     | `sqrt(sum(c²) / width + eps)`          |
| `unbiased_std` | yes     | `sqrt(sum(c²) / (width - 1)) + eps`    |
| `rms`          | no      | `sqrt(sum(c²) / width + eps)`          |
"""

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import load_vector
from fusedformer.kernels.runtime.language import tl, triton


def empty_statistics(x: Tensor, kind: str) -> Tensor:
    """Room for what the backward pass needs of each row: its variance, then any mean."""
    count = x.numel() // x.shape[-1]
    return x.new_empty((count, 1 if kind == "rms" else 2), dtype=torch.float32)


@triton.jit
def store_statistics(
    statistics: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    rows: tl.tensor,
    count: int,
    KIND: tl.constexpr,
) -> None:
    if KIND == "rms":
        tl.store(statistics + rows, variance, rows < count)
    else:
        tl.store(statistics + 2 * rows, variance, rows < count)
        tl.store(statistics + 2 * rows + 1, mean, rows < count)


@triton.jit
def load_statistics(
    statistics: tl.tensor, rows: tl.tensor, count: int, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and variance of `rows`. Rows past the end get ones that divide safely."""
    if KIND == "rms":
        variance = tl.load(statistics + rows, rows < count, 1.0)
        mean = tl.zeros_like(variance)
    else:
        variance = tl.load(statistics + 2 * rows, rows < count, 1.0)
        mean = tl.load(statistics + 2 * rows + 1, rows < count, 0.0)
    return mean, variance


@triton.constexpr_function
def per_freedom(kind: str, width: int) -> float:
    """What turns a sum of squares into the variance. One value has no unbiased variance."""
    freedom = width - (kind == "unbiased_std")
    return 1.0 / freedom if freedom else float("nan")


@triton.jit
def inverse_spread(variance: tl.tensor, eps: float, KIND: tl.constexpr) -> tl.tensor:
    """What the centred row is multiplied by."""
    if KIND == "unbiased_std":
        # Two approximate instructions in a row would cost fp32 up to three units in the last place.
        scale = tl.div_rn(tl.full(variance.shape, 1.0, tl.float32), tl.sqrt_rn(variance) + eps)
    else:
        scale = tl.rsqrt(variance + eps)
    return scale


@triton.jit
def inverse_root(variance: tl.tensor, scale: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """One over the square root inside `scale`. As in PyTorch, `std` has no slope where it is 0."""
    if KIND == "unbiased_std":
        # `rsqrt` takes subnormal numbers for zero.
        scale = tl.where(variance < 1.1754944e-38, 0.0, tl.rsqrt(variance))
    return scale


@triton.jit
def load_weight(
    weight: tl.tensor | None, columns: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """What the normalized values in `columns` are multiplied by."""
    if weight is None:
        gain = tl.full(columns.shape, 1.0, tl.float32)
    else:
        gain = load_vector(weight, columns, WIDTH)
        if OFFSET != 0.0:
            gain += OFFSET
    return gain
