"""`layer_norm`, `rms_norm` and `add_norm`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import draw_keys
from fusedformer.kernels.norm.autograd import add_norm_op, norm_op
from fusedformer.kernels.reference import norm as reference
from fusedformer.kernels.runtime.arguments import (
    check_floating,
    check_operand,
    check_supported,
    dropout_rate,
)
from fusedformer.kernels.runtime.backend import DTYPES, uses_kernels
from fusedformer.kernels.runtime.fallback import obstacle, warn_fallback
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import has_cuda_autocast_rule

KINDS = ("layer", "unbiased_std", "rms")
_NO_FLOAT64 = "the kernels return float32, float16 or bfloat16, not float64"


@planned
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    unbiased_std: bool = False,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm` in one kernel.

    Args:
        input: `[..., *normalized_shape]`.
        normalized_shape: The trailing dimensions to normalize over.
        weight: `normalized_shape`, in any floating dtype.
        bias: `normalized_shape`, in any floating dtype.
        eps: Added to the variance, or to the standard deviation if `unbiased_std`.
        unbiased_std: Divide by `input.std(-1) + eps`, as the Annotated Transformer does.
        weight_offset: Scale by `weight + weight_offset`, summed in fp32.
        out_dtype: The result's dtype. By default the one that PyTorch returns.
    """
    kind = "unbiased_std" if unbiased_std else "layer"
    return _norm(input, normalized_shape, weight, bias, eps, kind, weight_offset, out_dtype)


@planned
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm` in one kernel. The arguments are as for `layer_norm`.

    `eps=None` is the machine epsilon of the dtype that the sum runs in, as in PyTorch.
    """
    if eps is None:
        check_floating("input", input)
        eps = torch.finfo(torch.float64 if input.dtype == torch.float64 else torch.float32).eps
    return _norm(input, normalized_shape, weight, None, eps, "rms", weight_offset, out_dtype)


@planned
def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    kind: str = "layer",
    x_bias: Tensor | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(norm(h), h)` for `h = residual + dropout(x)`, in one kernel.

    Args:
        x: `[..., width]`, a sublayer's output.
        residual: The same shape, in any floating dtype. `h` has this dtype.
        weight: `[width]`.
        bias: `[width]`.
        eps: As for `layer_norm`.
        dropout_p: The probability of dropping an element of `x`. Pass 0 in evaluation.
        kind: `"layer"`, `"unbiased_std"` or `"rms"`.
        x_bias: `[width]`, added to `x` before the dropout. Handing over the bias of the layer that
            made `x` saves the pass over memory that its gradient would take.
        weight_offset: Scale by `weight + weight_offset`, summed in fp32.
        out_dtype: The dtype of `norm(h)`. By default the one that PyTorch's norm of `h` has.
    """
    check_floating("x", x)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension to normalize over, got a scalar.")
    if kind not in KINDS:
        raise ValueError(f"kind must be 'layer', 'unbiased_std' or 'rms', got {kind!r}.")
    shape, device = x.shape[-1:], x.device
    check_operand("residual", residual, x.shape, device)
    if x_bias is not None:
        check_operand("x_bias", x_bias, shape, device)
    dropout_p = dropout_rate(dropout_p)
    _check_affine(weight, bias, eps, weight_offset, shape, device)
    out_dtype = _result_dtype(residual, kind, out_dtype)
    if uses_kernels(x) and x.numel():
        check_supported("x", x)
        check_supported("residual", residual)
        if out_dtype not in DTYPES:
            raise TypeError(f"{_NO_FLOAT64}. Pass out_dtype=torch.float32.")
        width = shape[0]
        keys = draw_keys(x.numel() // width, width, device) if dropout_p > 0.0 else None
        options = (kind, out_dtype, float(eps), float(weight_offset))
        out, _, h = add_norm_op(residual, weight, bias, *options, x, x_bias, keys, dropout_p)
        return out, h
    return reference.add_norm(
        x,
        residual,
        weight,
        bias,
        eps,
        dropout_p=dropout_p,
        kind=kind,
        x_bias=x_bias,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
    )


def _norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kind: str,
    weight_offset: float,
    out_dtype: torch.dtype | None,
) -> Tensor:
    check_floating("input", x)
    shape = (
        (normalized_shape,)
        if isinstance(normalized_shape, (int, torch.SymInt))
        else tuple(normalized_shape)
    )
    rank = len(shape)
    # A nested tensor has sizes but no shape.
    trailing = tuple(map(x.size, range(-rank, 0))) if x.is_nested else x.shape[-rank:]
    if rank == 0 or trailing != shape:
        raise ValueError(
            f"normalized_shape must be the last dimensions of the input, {list(x.shape)}, "
            f"got {list(shape)}."
        )
    _check_affine(weight, bias, eps, weight_offset, shape, x.device)
    if rank > 1:
        weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
        flat = x.flatten(-rank)
        out = _norm(flat, math.prod(shape), weight, bias, eps, kind, weight_offset, out_dtype)
        return torch.unflatten(out, -1, shape)
    out_dtype = _result_dtype(x, kind, out_dtype)
    if uses_kernels(x) and x.numel():
        reason = obstacle(x, weight, bias) or (None if out_dtype in DTYPES else _NO_FLOAT64)
        if reason is None:
            return norm_op(x, weight, bias, kind, out_dtype, float(eps), float(weight_offset))[0]
        warn_fallback(reason)
    return reference.norm(
        x, weight, bias, eps, kind=kind, weight_offset=weight_offset, out_dtype=out_dtype
    )


def _check_affine(
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    shape: tuple[int, ...],
    device: torch.device,
) -> None:
    if weight is not None:
        check_operand("weight", weight, shape, device)
    elif weight_offset != 0.0:
        raise ValueError(f"weight_offset={weight_offset} needs a weight. Pass one, or no offset.")
    if bias is not None:
        check_operand("bias", bias, shape, device)
    if not eps >= 0.0:
        raise ValueError(f"eps must be zero or positive, got {eps}. The usual value is 1e-5.")


def _result_dtype(x: Tensor, kind: str, requested: torch.dtype | None) -> torch.dtype:
    """Return the dtype asked for, or else the one that PyTorch's own norm of `x` has."""
    if requested is not None:
        if requested not in DTYPES and requested != torch.float64:
            raise TypeError(
                f"out_dtype must be float32, bfloat16, float16 or float64, got {requested!r}."
            )
        return requested
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        # CUDA autocast has always run layer_norm in fp32, and rms_norm only in newer PyTorch.
        if kind != "rms" or has_cuda_autocast_rule("aten::rms_norm"):
            return torch.promote_types(x.dtype, torch.float32)
    return x.dtype
