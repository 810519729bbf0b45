"""The residual stream of a Transformer, kept one addition behind.

Leaving each sublayer's bias, dropout and residual addition undone lets the next norm do all three
in its own pass over memory, also across the boundary between layers.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.fallback import obstacle
from fusedformer.transformer.fused.norm import Norm, norm_of


def dropout_rate(dropout: nn.Module) -> float:
    """The share that an `nn.Dropout` would drop if it were called now."""
    return cast(nn.Dropout, dropout).p if dropout.training else 0.0


def can_fuse(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels take these. If not, the modules that get called will say why."""
    return uses_kernels(x) and obstacle(x, *others) is None


class Residual(NamedTuple):
    """Stands for `skip + dropout(update + bias, dropout_p)`."""

    skip: Tensor
    update: Tensor | None = None
    bias: Tensor | None = None
    dropout_p: float = 0.0

    def total(self) -> Tensor:
        """The sum, where no norm follows."""
        skip, update, bias, dropout_p = self
        if update is None:
            return skip
        if bias is not None:
            update = update + bias.to(update.dtype)
        return skip + (F.dropout(update, dropout_p) if dropout_p else update)

    def normalize(self, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """`(norm(total), total)`, in one kernel unless anyone could tell."""
        return self._normalize(norm, norm_of(norm), None)

    def normalize_for_linear(self, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """The same in the reference models, where only linear layers read the norm's result.

        It is written in autocast's dtype, to which they would cast it.
        """
        return self._normalize(norm, norm_of(norm, reference=True), autocast_dtype(self.skip))

    def _normalize(
        self, module: nn.Module, norm: Norm | None, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor]:
        skip, update, bias, dropout_p = self
        if norm is None or not self._fits(norm):
            total = self.total()
            return module(total), total
        if update is None:
            return norm.run(skip, dtype or norm.result_dtype(skip)), skip
        if skip.dtype != update.dtype:  # `add_norm` would not promote it.
            skip = skip.to(torch.promote_types(skip.dtype, update.dtype))
        return add_norm(
            update,
            skip,
            norm.weight,
            norm.bias,
            norm.eps,
            dropout_p=dropout_p,
            kind=norm.kind,
            x_bias=bias,
            weight_offset=norm.weight_offset,
            out_dtype=dtype or norm.result_dtype(skip),
        )

    def _fits(self, norm: Norm) -> bool:
        shape = self.skip.shape
        return (
            can_fuse(self.skip, self.update, norm.weight, norm.bias)
            and (norm.shape is None or norm.shape == shape[-1:])
            and (self.update is None or self.update.shape == shape)
        )
