"""Fusions across neighbouring modules. Each calls the modules instead if anyone could tell."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import obstacle
from fusedformer.transformer.fused.form import plain_dropout
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.fused.stream import dropout_rate
from fusedformer.transformer.swap.norm import SwappedNorm, fusable_norm


def can_fuse(x: Tensor, *others: Tensor) -> bool:
    """Whether the kernels take these. If not, the modules that get called will say why."""
    return uses_kernels(x) and obstacle(x, *others) is None


def add_then_norm(
    x: Tensor,
    residual: Tensor,
    dropout: nn.Module,
    norm: nn.Module,
    linear: nn.Module | None = None,
) -> tuple[Tensor, Tensor]:
    """`(norm(h), h)` for `h = residual + dropout(linear(x))`; `linear` is optional."""
    call = fusable_norm(norm) if can_fuse(residual, x) else None
    if call is None or not plain_dropout(dropout):
        h = residual + dropout(x if linear is None else linear(x))
        return norm(h), h
    x, x_bias = (x, None) if linear is None else Linears().without_bias(x, linear)
    if not (can_fuse(x) and x.shape == residual.shape and _adds_into(x, residual)):
        h = residual + dropout(x if x_bias is None else x + x_bias.to(x.dtype))
        return norm(h), h
    dtype = norm.result_dtype(residual, call) if isinstance(norm, SwappedNorm) else None
    return add_norm(
        x, residual, call.weight, call.bias, call.eps, dropout_p=dropout_rate(dropout),
        kind=call.kind, x_bias=x_bias, out_dtype=dtype,
    )  # fmt: skip


def _adds_into(x: Tensor, residual: Tensor) -> bool:
    return torch.promote_types(x.dtype, residual.dtype) == residual.dtype


def linear_relu_dropout(x: Tensor, linear: nn.Module, dropout: nn.Module) -> Tensor:
    """`dropout(relu(linear(x)))`."""
    hidden, bias = Linears().without_bias(x, linear) if can_fuse(x) else (linear(x), None)
    if can_fuse(hidden) and plain_dropout(dropout):
        return bias_relu_dropout(hidden, bias, dropout_rate(dropout))
    out: Tensor = dropout(F.relu(hidden if bias is None else hidden + bias.to(hidden.dtype)))
    return out
