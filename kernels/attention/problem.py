"""One attention call, checked and flattened into what a registered op can take."""

from typing import NamedTuple, get_type_hints

import torch
from torch import Tensor

# The score of a masked pair under `blind_rows="mean"`, as in the Annotated Transformer.
MASKED_SCORE = -1e9


class Problem(NamedTuple):
    """Tensors are `[B, H, L, D]`. Packed sequences are one batch element, with `cu_seqlens`."""

    # The differentiable inputs come first.
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # Four-dimensional, like `mask`; size 1 where it is broadcast.
    sinks: Tensor | None = None

    mask: Tensor | None = None  # For the kernels, `dispatch` turns it into the next three.
    mask_bits: Tensor | None = None
    mask_slots: Tensor | None = None
    block_mask: Tensor | None = None
    bias_block_mask: Tensor | None = None
    slopes: Tensor | None = None  # `[samples or 1, H]`
    dropout_keys: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    rotated_k: Tensor | None = None  # If absent, the kernels rotate each key tile they load.
    offsets: Tensor | None = None
    kv_lengths: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None  # With it, k and v are `[pages, Hkv, page size, D]`.

    max_seqlen_q: int = 0  # The longest packed sequences.
    max_seqlen_k: int = 0
    align: str | None = None
    offset: int = 0
    window_left: int | None = None
    window_right: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    interleaved: bool = False
    average_masked_rows: bool = False
    deterministic: bool = False

    @property
    def features(self) -> frozenset[str]:
        """The optional fields that are in use. A kernel family lists those that it accepts."""
        used = []
        for name, default in self._field_defaults.items():
            value = getattr(self, name)
            if isinstance(value, Tensor) or value != default:
                used.append(name)
        return frozenset(used)

    @property
    def banded(self) -> bool:
        """Whether it is causal or has a window."""
        return self.window_left is not None or self.window_right is not None

    @property
    def samples(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and keys that one sample can have."""
        if self.cu_seqlens_q is not None:
            return self.max_seqlen_q, self.max_seqlen_k
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return self.q.shape[2], pages * self.k.shape[2]

    @property
    def defers_scale(self) -> bool:
        """Whether the scale can be folded into the exponential: see `softmax.py`."""
        return (
            self.q.dtype != torch.float32
            and self.bias is None
            and self.slopes is None
            and self.softcap is None
            and not self.average_masked_rows
            and (self.scale is None or self.scale > 1e-30)
        )


DIFFERENTIABLE = Problem._fields.index("mask")
TENSORS = Problem._fields.index("max_seqlen_q")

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
