"""How the reference models tell positions apart: added sinusoids, or rotated queries and keys."""

import torch
from torch import Tensor, nn

from fusedformer.kernels.reference.rope import rope
from fusedformer.transformer.modules.rotary import RotaryEmbedding


class PositionalEncoding(nn.Module):
    """Adds sines (even features) and cosines (odd features) of the position, then drops out."""

    pe: Tensor

    def __init__(self, d_model: int, dropout: float, max_len: int = 5000) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        feature = torch.arange(d_model, dtype=torch.float64)
        odd = feature % 2
        angles = torch.arange(max_len)[:, None] * 10000.0 ** (-(feature - odd) / d_model)
        table = torch.where(odd == 1, angles.cos(), angles.sin())
        self.register_buffer("pe", table[None].to(torch.get_default_dtype()))

    def check_length(self, length: int) -> None:
        """Refuse a sequence that is longer than the table."""
        if length > self.pe.size(1):
            raise ValueError(
                f"Expected at most {self.pe.size(1)} positions, got {length}. "
                "Split the sequence, or build the model with positions='rope'."
            )

    def forward(self, x: Tensor) -> Tensor:
        """`x` is `[B, L, d_model]`."""
        self.check_length(x.size(1))
        out: Tensor = self.dropout(x + self.pe[:, : x.size(1)])
        return out


def rotate(x: Tensor, rotary: RotaryEmbedding) -> Tensor:
    """Rotate `[B, ..., L, D]` in naive PyTorch: `rotary` only lends its tables."""
    tables = rotary.tables(x.size(-2), x.device)
    return rope(x, tables.cos, tables.sin, interleaved=tables.interleaved)
