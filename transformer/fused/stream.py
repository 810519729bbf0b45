"""The residual stream of a pre-norm Transformer, kept one addition behind.

Leaving each sublayer's bias, dropout and residual addition undone lets the next norm do all three
in its own pass over memory, also across the boundary between layers.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.kernels.norm.api import add_norm, layer_norm
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.transformer.models.encoder_decoder import LayerNorm
from fusedformer.transformer.modules.projection import has_hooks
from fusedformer.transformer.swap.norm import NormCall, fusable_norm


def dropout_rate(dropout: nn.Module) -> float:
    """The share that an `nn.Dropout` would drop if it were called now."""
    return cast(nn.Dropout, dropout).p if dropout.training else 0.0


class Stream(NamedTuple):
    """Stands for `residual + dropout(update + bias, dropout_p)`."""

    residual: Tensor
    update: Tensor | None = None
    bias: Tensor | None = None
    dropout_p: float = 0.0


def settle(stream: Stream) -> Tensor:
    """The stream's value, where no norm follows."""
    residual, update, bias, dropout_p = stream
    if update is None:
        return residual
    if bias is not None:
        update = update + bias.to(update.dtype)
    return residual + F.dropout(update, dropout_p)


def normalize(stream: Stream, norm: nn.Module, *, for_gemm: bool = True) -> tuple[Tensor, Tensor]:
    """Return `(norm(x), x)` for the stream's value `x`, in one kernel.

    With `for_gemm` the first is written in autocast's dtype, to which a GEMM would cast it anyway.
    """
    residual, update, update_bias, dropout_p = stream
    if update is not None and residual.dtype != torch.float32:  # `add_norm` would not promote it.
        residual = residual.to(torch.promote_types(residual.dtype, update.dtype))
    call = fusable_norm(norm) or _own_norm(norm)
    if call is None or call.kind == "rms":
        x = settle(stream)
        return norm(x), x
    weight, bias, eps, kind = call
    unbiased = kind == "unbiased_std"
    dtype = autocast_dtype(residual) if for_gemm and residual.dtype != torch.float64 else None
    if dtype is None and unbiased and weight is not None:  # Its formula knows nothing of autocast.
        dtype = torch.promote_types(residual.dtype, weight.dtype)
    if update is None:
        width = residual.size(-1)
        x = layer_norm(residual, width, weight, bias, eps, unbiased_std=unbiased, out_dtype=dtype)
        return x, residual
    return add_norm(
        update,
        residual,
        weight,
        bias,
        eps,
        dropout_p=dropout_p,
        kind=kind,
        x_bias=update_bias,
        out_dtype=dtype,
    )


def _own_norm(norm: nn.Module) -> NormCall | None:
    """The arguments of either reference model's norm, in a model that has not been swapped."""
    if type(norm) is LayerNorm and not has_hooks(norm):
        return NormCall(norm.a, norm.b, norm.eps, "unbiased_std")
    if type(norm) is nn.LayerNorm and not has_hooks(norm) and len(norm.normalized_shape) == 1:
        return NormCall(norm.weight, norm.bias, norm.eps, "layer")
    return None
