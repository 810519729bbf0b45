"""The residual stream of a Transformer, kept one addition behind.

Leaving each sublayer's bias, dropout and residual addition undone lets the next norm do all three
in its own pass over memory, also across the boundary between layers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.fallback import obstacle
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.transformer.fused.norm import norm_of, normalize
from fusedformer.transformer.modules import recompute


def dropout_rate(dropout: Any) -> float:
    """The share that an `nn.Dropout` would drop if it were called now."""
    return dropout.p if dropout.training else 0.0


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

    def normalize(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """`(module(total), total)`, in one kernel unless anyone could tell."""
        return add_then_norm(module, *self)

    def normalize_for_linear(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """The same in the reference models, where only linear layers read the norm's result.

        It is written in autocast's dtype, to which they would cast it.
        """
        return add_then_norm(module, *self, reference=True)


def add_then_norm(
    module: nn.Module,
    skip: Tensor,
    update: Tensor | None,
    update_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    reference: bool = False,
) -> tuple[Tensor, Tensor]:
    """`Residual(...).normalize(module)`, without the host time of making one."""
    norm = norm_of(module, reference)
    if norm is not None and _may_fuse(skip, update):
        if update is not None and skip.dtype != update.dtype:  # `add_norm` would not promote it.
            skip = skip.to(torch.promote_types(skip.dtype, update.dtype))
        _, kind, shape, weight, bias, eps, offset, _ = norm
        dtype = (autocast_dtype(skip) if reference else None) or norm.result_dtype(skip)
        found = _add_norm(
            skip, update, update_bias, dropout_p, weight, bias, kind, shape, eps, offset, dtype
        )
        if found is not None:
            if not reference and recompute.is_large(found[0]):
                norm.offer(*found)
            return found
    total = Residual(skip, update, update_bias, dropout_p).total()
    return module(total), total


def _may_fuse(skip: Tensor, update: Tensor | None) -> bool:
    if (type(skip) is not Tensor or skip.is_nested) and not can_fuse(skip):
        return False
    return update is None or (not update.is_nested and update.shape == skip.shape)


@planned
def _add_norm(
    skip: Tensor,
    update: Tensor | None,
    update_bias: Tensor | None,
    dropout_p: float,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    shape: tuple[int, ...] | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor] | None:
    """None unless the kernel takes these. The plan makes the checks free."""
    if not can_fuse(skip, update, weight, bias) or shape not in (None, skip.shape[-1:]):
        return None
    if update is None:
        return normalize(skip, weight, bias, kind, shape, eps, offset, dtype), skip
    if update.device != skip.device or obstacle(update):
        return None
    return add_norm(
        update,
        skip,
        weight,
        bias,
        eps,
        dropout_p=dropout_p,
        kind=kind,
        x_bias=update_bias,
        weight_offset=offset,
        out_dtype=dtype,
    )
