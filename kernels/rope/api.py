"""`rope` and `rope_qk`."""

import torch
from torch import Tensor

from fusedformer.kernels.reference import rope as reference


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """Rotate the features of `x` by each token's angles."""
    return reference.rope(x, cos, sin, interleaved=interleaved, positions=positions)


def rope_qk(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys."""
    return (
        rope(q, cos, sin, interleaved=interleaved, positions=positions),
        rope(k, cos, sin, interleaved=interleaved, positions=positions),
    )
