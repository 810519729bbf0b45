"""One attention call, checked and flattened into what a registered op can take."""

from typing import NamedTuple, get_type_hints

import torch
from torch import Tensor


class Problem(NamedTuple):
    """Tensors are `[B, H, L, D]`. Packed sequences are one batch element, with boundaries."""

    # The differentiable inputs come first.
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # Four-dimensional, like `mask`; size 1 where it is broadcast.
    sinks: Tensor | None = None

    mask: Tensor | None = None
    mask_summary: Tensor | None = None
    bias_summary: Tensor | None = None
    slopes: Tensor | None = None  # `[samples or 1, H]`
    dropout_keys: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    rotated_k: Tensor | None = None  # If absent, the kernels rotate each key tile they load.
    offsets: Tensor | None = None
    kv_lengths: Tensor | None = None
    q_boundaries: Tensor | None = None
    k_boundaries: Tensor | None = None

    max_q: int = 0  # The longest packed sequences.
    max_k: int = 0
    align: str | None = None
    offset: int = 0
    behind: int | None = None
    ahead: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    interleaved: bool = False
    blind_mean: bool = False

    @property
    def samples(self) -> int:
        return self.q.shape[0] if self.q_boundaries is None else self.q_boundaries.shape[0] - 1

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and keys that one sample can have."""
        if self.q_boundaries is None:
            return self.q.shape[2], self.k.shape[2]
        return self.max_q, self.max_k

    @property
    def folded(self) -> bool:
        """Whether the scale can be folded into the exponential: see `softmax.py`."""
        return (
            self.q.dtype != torch.float32
            and self.bias is None
            and self.slopes is None
            and self.softcap is None
            and not self.blind_mean
            and (self.scale is None or self.scale > 1e-30)
        )


DIFFERENTIABLE = Problem._fields.index("mask")
TENSORS = Problem._fields.index("max_q")

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    bool: "bool",
}
# The fields as the arguments of an op's schema.
SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(Problem).items()
)
