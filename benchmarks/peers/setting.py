"""What an attention case asks for, apart from its tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.rope.tables import RopeTables


@dataclass(frozen=True)
class Setting:
    """The queries are the last `q_length` of `length` positions, as with a KV cache.

    The tensors are `q`, `k` and `v`, and perhaps `mask`, `bias` or `kv_lengths`. Packed documents
    also come as `documents`, an id per token, and as `cu_seqlens`, for those who can use them.
    """

    device: torch.device
    q_length: int
    length: int
    causal: bool = False
    window: int = 0
    """How many keys to either side a query sees, besides its own. 0 is all."""
    masked: bool = False
    """Whether a dense `mask` holds `causal`, `window` and every other restriction."""
    biased: bool = False
    dropout_p: float = 0.0
    rope: RopeTables | None = None
    gqa: bool = False
    longest_document: int = 0
    """Nonzero if documents are packed."""

    @property
    def q_offset(self) -> int:
        return self.length - self.q_length

    @property
    def banded(self) -> bool:
        """Whether a candidate has to apply `causal` or `window` by itself."""
        return (self.causal or self.window > 0) and not self.masked

    @property
    def window_sides(self) -> tuple[int | None, int | None]:
        return self.window or None, 0 if self.causal else self.window or None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `attention` that differ from its defaults."""
        options = {
            "causal": self.banded and self.causal,
            "window": self.banded and self.window and self.window_sides,
            "q_offset": (self.banded or self.rope) and self.q_offset,
            "dropout_p": self.dropout_p,
            "rope": self.rope,
        }
        return {name: value for name, value in options.items() if value}

    def key_range(self) -> tuple[Tensor, Tensor]:
        """Each query's first and last key by `causal` and `window`, on the CPU."""
        positions = torch.arange(self.q_offset, self.length)
        reach = max(self.q_length, self.length)
        left, right = (reach if side is None else side for side in self.window_sides)
        return (positions - left).clamp(min=0), (positions + right).clamp(max=self.length - 1)

    def between(self, first: Tensor, last: Tensor) -> Tensor:
        """The bool mask in which each query sees the keys from its `first` to its `last`."""
        keys = torch.arange(self.length, device=self.device)
        return (keys >= first[..., None].to(self.device)) & (
            keys <= last[..., None].to(self.device)
        )

    def band(self, queries: slice = slice(None)) -> Tensor | None:
        """`causal` and `window` as a bool mask, unless the case's own mask holds them."""
        first, last = self.key_range()
        return self.between(first[queries], last[queries]) if self.banded else None
