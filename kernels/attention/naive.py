"""A `Problem` by the naive formula, which second derivatives go through."""

from typing import Any

from torch import Tensor

from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.dropout import dropout_factors
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.rope.tables import RopeTables


def naive(p: Problem, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output of `p`, and its log-sum-exp at least if that is asked for."""
    options = _shared_options(p)
    if p.cu_seqlens_q is not None and p.cu_seqlens_k is not None:
        return _varlen(p, p.cu_seqlens_q, p.cu_seqlens_k, options)
    options |= {
        "mask": p.mask,
        "bias": p.bias,
        "q_offset": p.offset if p.offsets is None else p.offsets,
        "blind_rows": "mean" if p.average_masked_rows else "zeros",
    }
    if with_lse:
        return reference.attention_with_lse(p.q, p.k, p.v, **options)
    return reference.attention(p.q, p.k, p.v, **options), None


def _shared_options(p: Problem) -> dict[str, Any]:
    options: dict[str, Any] = {
        "scale": p.scale,
        "window": (p.window_left, p.window_right),
        "softcap": p.softcap,
        "kv_lengths": p.kv_lengths,
        "alibi_slopes": p.slopes,
        "sinks": p.sinks,
        "dropout_p": p.dropout_p,
    }
    if p.cos is not None and p.sin is not None:
        options["rope"] = RopeTables(p.cos, p.sin, p.interleaved)
    if p.dropout_keys is not None:
        factors = dropout_factors(p.dropout_keys, p.longest[1], p.dropout_p)
        options["dropout_factors"] = factors.unflatten(0, p.q.shape[:3])
    return options


def _varlen(
    p: Problem, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    q, k, v = (x[0].transpose(0, 1) for x in (p.q, p.k, p.v))
    if p.dropout_keys is not None:
        options["dropout_factors"] = options["dropout_factors"][0].transpose(0, 1)
    out, lse = reference.varlen_attention_with_lse(
        q, k, v, cu_seqlens_q, cu_seqlens_k, *p.longest, align=p.align, **options
    )
    return out.transpose(0, 1)[None], lse[None]
