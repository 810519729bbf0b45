"""The size of the terms in attention's results, for the floor of the accuracy rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.reference.attention import logits, probabilities


def attention_terms(
    inputs: Mapping[str, Tensor], gradients: Sequence[Tensor], **options: Any
) -> dict[str, Tensor]:
    """An `accuracy.Terms` for inputs `q`, `k`, `v` and any tensor options, given the others.

    These are attention's formulas on absolute values.
    """
    options |= inputs
    q, k, v = (options.pop(name) for name in "qkv")
    factors = options.pop("dropout_factors", 1 / max(1 - options.get("dropout_p", 0.0), 1e-3))
    all_weights = probabilities(logits(q, k, **options))
    weights = all_weights[..., : k.shape[2]]
    group = q.shape[1] // max(k.shape[1], 1)
    q, d_out = q.abs(), gradients[0].abs()
    k, v = (x.nan_to_num(0.0, 0.0, 0.0).abs().repeat_interleave(group, 1) for x in (k, v))
    scale = abs(options.get("scale") or q.shape[3] ** -0.5)
    d_weights = d_out @ v.mT * factors
    if len(gradients) > 1:
        d_weights = d_weights + gradients[1].abs()[..., None]
    d_scores = weights * d_weights

    def by_key_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, group)).sum(2)

    terms = {
        "out": weights * factors @ v,
        "out1": scale * (weights * (q @ k.mT)).sum(-1),
        "dq": scale * d_scores @ k,
        "dk": by_key_head(scale * d_scores.mT @ q),
        "dv": by_key_head((weights * factors).mT @ d_out),
        "dsinks": (all_weights[..., -1:] * d_scores.sum(-1, keepdim=True)).sum((0, 2, 3)),
    }
    if isinstance(bias := options.get("bias"), torch.Tensor):
        terms["dbias"] = d_scores.sum_to_size(bias.shape)
    return terms
