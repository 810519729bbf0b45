"""The three norms in naive PyTorch. All of them work on the last dimension."""

import torch
from torch import Tensor
from torch.nn import functional

from fusedformer.kernels.reference.activation import dropout


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    kind: str = "layer",
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `normalized(x) * (weight + weight_offset) + bias`, by default in the dtype of `x`."""
    out_dtype = out_dtype or x.dtype
    if weight is not None and weight_offset != 0.0:
        # In 16 bits, `1 + weight` would lose most of a small weight.
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + weight_offset

    # PyTorch's norms want all operands in one dtype.
    dtype = torch.promote_types(x.dtype, out_dtype)
    for parameter in (weight, bias):
        if parameter is not None:
            dtype = torch.promote_types(dtype, parameter.dtype)
    x = x.to(dtype)
    weight = None if weight is None else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)

    if kind == "layer":
        return functional.layer_norm(x, [x.size(-1)], weight, bias, eps).to(out_dtype)
    if kind == "rms":
        out = functional.rms_norm(x, [x.size(-1)], weight, eps)
    else:
        centered = x - x.mean(-1, keepdim=True)
        scaled = centered if weight is None else weight * centered
        out = scaled / (x.std(-1, keepdim=True) + eps)
    return (out if bias is None else out + bias).to(out_dtype)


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
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(norm(h), h)` for `h = residual + dropout(x + x_bias)`. `keep` fixes the dropout."""
    branch = x if x_bias is None else x + x_bias
    h = (residual + dropout(branch, dropout_p, keep)).to(residual.dtype)
    out = norm(h, weight, bias, eps, kind=kind, weight_offset=weight_offset, out_dtype=out_dtype)
    return out, h
