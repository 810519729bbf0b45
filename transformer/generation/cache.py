"""Self-attention's keys and values for the tokens so far."""

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import attention
from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.transformer.modules.rotary import RotaryEmbedding


class KVCache:
    """Preallocated, so that one CUDA graph serves every position. It holds rotated keys.

    Args:
        shape: `(layers, batch, capacity, heads, head_dim)`.
        dtype: That of the projections.
        device: That of the model.
        rotary: The attention's RoPE, if it has any.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        rotary: RotaryEmbedding | None,
    ) -> None:
        layers, batch, capacity, heads, head_dim = shape
        # A token's key and value are neighbours, as in the projection, so one kernel stores both.
        self._entries = torch.zeros(
            (layers, batch, capacity, 2, heads, head_dim), dtype=dtype, device=device
        )
        self._tables = None if rotary is None else rotary.tables(capacity, device)
        self._counts = torch.arange(capacity + 1, device=device)[:, None].repeat(1, batch)

    def span(self, position: int) -> Tensor:
        """`[2, B]` on the device: the position of a new token, and the length with it."""
        return self._counts[position : position + 2]

    def fill(self, layer: int, qkv: Tensor) -> None:
        """Store the joined projections `[B, T, 3 * C]` of the first `T` tokens."""
        entries = self._entries[layer, :, : qkv.size(1)]
        entries.copy_(self._split(qkv)[:, :, 1:])
        if self._tables is not None:
            cos, sin, interleaved = self._tables
            keys = entries[:, :, 0].transpose(1, 2)
            keys.copy_(rope(keys, cos, sin, interleaved=interleaved))

    def attend(self, layer: int, qkv: Tensor, span: Tensor, scale: float | None = None) -> Tensor:
        """Store one token's joined projections `[B, 1, 3 * C]`, and return its `[B, 1, C]`."""
        position, lengths = span[0, :1], span[1]
        parts = self._split(qkv)
        q, new = parts[:, :, 0].transpose(1, 2), parts[:, :, 1:]
        if self._tables is not None:
            cos, sin, interleaved = self._tables
            k = parts[:, :, 1].transpose(1, 2)
            q, k = rope_qk(q, k, cos, sin, interleaved=interleaved, positions=position)
            new = torch.stack((k.transpose(1, 2), parts[:, :, 2]), dim=2)
        entries = self._entries[layer].index_copy_(1, position, new)
        keys, values = entries.permute(2, 0, 3, 1, 4)
        out = attention(q, keys, values, kv_lengths=lengths, scale=scale)
        return out.transpose(1, 2).flatten(2)

    def _split(self, qkv: Tensor) -> Tensor:
        return torch.unflatten(qkv, -1, (3, *self._entries.shape[-2:]))
