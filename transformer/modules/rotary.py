"""Rotary position embeddings as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.rope.api import rope_qk
from fusedformer.kernels.rope.tables import RopeTables, tables_at
from fusedformer.kernels.runtime.arguments import check_floating, check_indices
from fusedformer.kernels.runtime.torch_compat import in_fake_mode

_SHORTEST_TABLE = 256


class RotaryEmbedding(nn.Module):
    """Rotates pair `i` of the first `dim` features by `position * base**(-2i/dim)`.

    The module has no parameters and no state-dict keys. Its tables are fp32, are built on first
    use and are not buffers, so `.bfloat16()`, `to_empty` and autocast cannot damage them.
    """

    _placement: Tensor

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        if not isinstance(dim, int) or dim <= 0 or dim % 2:
            raise ValueError(
                f"dim must be a positive even integer, as features rotate in pairs, got {dim!r}."
            )
        if not base > 0:
            raise ValueError(f"base must be positive, got {base}. The usual value is 10000.")
        self.dim = dim
        self.base = base
        self.interleaved = interleaved
        # Holds nothing: it follows `.to(device)`, which tells `tables` where the module lives.
        self.register_buffer("_placement", torch.empty(0, dtype=torch.int32), persistent=False)
        # Outgrown tables stay, because a captured CUDA graph may still read them.
        self._cache: dict[tuple[object, ...], RopeTables] = {}

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Rotate `q` and `k`, `[B, H, L, D]`, at `positions`: `[L]`, `[B, L]` or else 0 on."""
        for name, x in (("q", q), ("k", k)):
            check_floating(name, x)
            if x.ndim < 2 or x.shape[-1] < self.dim:
                raise ValueError(
                    f"{name} must be [..., length, head_dim] with a head dim of at least "
                    f"{self.dim}, got {list(x.shape)}."
                )
        if positions is None:
            cos, sin, _ = self.tables(max(q.shape[-2], k.shape[-2]), q.device)
        else:
            check_indices("positions", positions)
            if positions.shape[-1:] != q.shape[-2:-1] or k.shape[-2] != q.shape[-2]:
                raise ValueError(
                    f"positions must be [length] or [batch, length], with the length of q and k, "
                    f"got {list(positions.shape)} for q {list(q.shape)} and k {list(k.shape)}."
                )
            # Sizing a table for these would mean reading them, which waits for the device.
            cos, sin, _ = tables_at(positions, self.dim, self.base, self.interleaved)
        return rope_qk(q, k, cos, sin, interleaved=self.interleaved)

    def tables(self, length: int, device: torch.device | str | None = None) -> RopeTables:
        """Return `[length, dim/2]` tables, by default on the module's device. Read only."""
        if length < 0:
            raise ValueError(f"length must be zero or positive, got {length}.")
        device = self._placement.device if device is None else torch.device(device)
        if torch.compiler.is_compiling() or in_fake_mode():
            return self._build(length, device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        capacity = max(_SHORTEST_TABLE, 1 << (length - 1).bit_length())
        key = (device, capacity, self.dim, self.base)
        tables = self._cache.get(key)
        if tables is None:
            # Autograd refuses to save a tensor that was made in inference mode.
            with torch.inference_mode(False):
                tables = self._build(capacity, device)
            # While a graph is captured nothing runs, so these hold no values until its replay.
            if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                self._cache[key] = tables
        return RopeTables(tables.cos[:length], tables.sin[:length], self.interleaved)

    def extra_repr(self) -> str:
        """Show the constructor's arguments."""
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the tables out of copies and pickles, which may be loaded on another device."""
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return {**state, "_cache": {}}

    def _build(self, length: int, device: torch.device) -> RopeTables:
        positions = torch.arange(length, device=device)
        return tables_at(positions, self.dim, self.base, self.interleaved)
