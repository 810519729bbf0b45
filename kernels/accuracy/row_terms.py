"""The size of the terms that each result of a row op sums: the floor of the accuracy rule.

Each function fits `accuracy.compare(terms=...)` once its options are bound. Inputs are named as the
public functions name them, except that the input of every norm is `x`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedformer.kernels.reference.activation import dropout
from fusedformer.kernels.reference.norm import norm


def _over_rows(terms: Tensor) -> Tensor:
    return terms.reshape(-1, terms.shape[-1]).sum(0)


def norm_terms(
    inputs: Mapping[str, Tensor],
    gradients: Sequence[Tensor],
    *,
    kind: str = "layer",
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> dict[str, Tensor]:
    """For the norms, and for `add_norm` if there is a `residual`."""
    h, size = inputs["x"], inputs["x"].abs()
    if "residual" in inputs:
        x_bias = inputs.get("x_bias", h.new_zeros(()))
        h = inputs["residual"] + dropout(h + x_bias, dropout_p, keep)
        size = inputs["residual"].abs() + dropout(size + x_bias.abs(), dropout_p, keep)
    gain = (inputs["weight"] + weight_offset).abs() if "weight" in inputs else h.new_ones(())
    if kind == "unbiased_std":
        scale = 1 / (h.std(-1, keepdim=True) + eps)
    else:
        square = h.square().mean(-1) if kind == "rms" else h.var(-1, correction=0)
        scale = (square[..., None] + eps).rsqrt()
    # The terms of the normalized value: the input and its mean.
    wide = (size if kind == "rms" else size + h.mean(-1, keepdim=True).abs()) * scale
    xhat, dy = norm(h, eps=eps, kind=kind).abs(), gradients[0].abs()
    g = dy * gain
    dh = scale * (g + g.mean(-1, keepdim=True) + xhat * (g * wide).mean(-1, keepdim=True))
    if len(gradients) > 1:
        dh = dh + gradients[1].abs()
    dx = dropout(dh, dropout_p, keep)
    return {
        "out": wide * gain + (inputs["bias"].abs() if "bias" in inputs else 0.0),
        "out1": size,
        "dx": dx,
        "dresidual": dh,
        "dweight": _over_rows(dy * wide),
        "dbias": _over_rows(dy),
        "dx_bias": _over_rows(dx),
    }


def rope_terms(inputs: Mapping[str, Tensor], gradients: Sequence[Tensor]) -> dict[str, Tensor]:
    """For `rope` and `rope_qk` with tables within [-1, 1]: each result is a sum of two products."""
    names = ["x"] if "x" in inputs else ["q", "k"]
    terms = {}
    for name, out, gradient in zip(names, ("out", "out1"), gradients, strict=False):
        terms[out], terms[f"d{name}"] = 2**0.5 * inputs[name].abs(), 2**0.5 * gradient.abs()
    return terms


def activation_terms(
    inputs: Mapping[str, Tensor],
    gradients: Sequence[Tensor],
    *,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> dict[str, Tensor]:
    """For `bias_relu_dropout`."""
    passed = inputs["x"] + inputs.get("bias", 0.0) > 0.0
    return {"dbias": _over_rows(dropout(gradients[0].abs() * passed, dropout_p, keep))}


def loss_terms(
    inputs: Mapping[str, Tensor],
    gradients: Sequence[Tensor],
    *,
    ignored: int = -100,
    reduction: str = "mean",
) -> dict[str, Tensor]:
    """For both losses. A logit's gradient is a probability less a target of at most 1."""
    hidden, weight = inputs["hidden"].reshape(-1, inputs["weight"].shape[1]), inputs["weight"]
    target = inputs["target"].reshape(-1, 1).long()
    counted = (target != ignored).to(hidden.dtype)
    share = counted / counted.sum().clamp_min(1.0) if reduction == "mean" else counted
    logits = functional.linear(hidden, weight, inputs.get("bias"))
    rows = share * (logits.nan_to_num(0.0, 0.0, 0.0).abs().amax(1, keepdim=True) + 1.0)
    terms = logits.softmax(1).scatter_add_(1, target * counted.long(), torch.ones_like(counted))
    terms *= share * gradients[0].abs().reshape(-1, 1)
    return {
        "out": rows if reduction == "none" else rows.sum(),
        "dhidden": terms @ weight.abs(),
        "dweight": terms.t() @ hidden.abs(),
        "dbias": terms.sum(0),
    }
