"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attention.checks import autocast
from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.runtime.backend import expects_kernels, unsupported
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import builtin_sdpa, in_forward_ad


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, with its meaning, on the fused kernels.

    Off the GPU it is PyTorch's function. On it, PyTorch gets the calls for which it has the faster
    kernel, and, with one warning, inputs that ours cannot take, such as float64.
    """
    return _sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, "auto")


def routed_sdpa(
    backend: Backend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` with a choice of `backend`."""
    return _sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, backend)


@planned
def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    backend: Backend,
) -> Tensor:
    dims = (q.size(-1), v.size(-1))
    if kernels_serve(q, k, v, mask, head_dim=max(dims) if all(dims) else 0):
        return _fused(q, k, v, mask, dropout_p, causal, scale, enable_gqa, backend)
    if expects_kernels(q) and in_forward_ad() and unsupported(q) is None:
        # PyTorch's fused kernels have no tangents either, so this takes our formula.
        return _fused(q, k, v, mask, dropout_p, causal, scale, enable_gqa, backend)
    if _is_causal_bias(mask) and F.scaled_dot_product_attention is not builtin_sdpa():
        # It acts only for the function of that name, and would be read as a tensor by any other.
        arguments = (q, k, v, mask, dropout_p, causal, scale, enable_gqa)
        handle: Callable[..., Tensor] = cast(Any, mask).__torch_function__
        return handle(F.scaled_dot_product_attention, (), arguments)
    # Not the name in `torch.nn.functional`, under which this very function may be installed.
    return builtin_sdpa()(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=enable_gqa)


def _is_causal_bias(mask: Tensor | None) -> bool:
    """`torch.nn.attention.bias`'s stand-in for a causal mask, whose import takes seconds."""
    return type(mask).__name__ == "CausalBias"


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    backend: Backend,
) -> Tensor:
    q, k, v = autocast(q, k, v)
    rank = max(q.ndim, k.ndim, v.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        raise ValueError(
            f"query, key and value need at least {2 + enable_gqa} dimensions, got "
            f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    offset = 0
    if _is_causal_bias(mask):
        lower_right = getattr(mask, "variant").name == "LOWER_RIGHT"  # noqa: B009
        mask, causal, offset = None, True, (k.shape[-2] - q.shape[-2]) * lower_right
    if mask is not None and mask.ndim > rank:
        raise ValueError(
            f"attn_mask must broadcast to the scores, which have {rank} dimensions, got shape "
            f"{list(mask.shape)}."
        )

    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = q.shape[:-3]
    if rank > 4 or not k.shape[:-3] == v.shape[:-3] == batch:
        batch = _broadcast_batch(q, k, v)
        q, k, v = (_flatten(x, batch) for x in (q, k, v))
        if mask is not None and rank > 4:
            mask = _with_rank(mask, rank)
            shared = all(size == 1 for size in mask.shape[:-3])
            mask = _flatten(mask, mask.shape[:-3] if shared else batch)
    is_bias = mask is not None and mask.is_floating_point()
    out = routed_attention(
        q,
        k,
        v,
        backend=backend,
        mask=None if is_bias else mask,
        bias=mask if is_bias else None,
        causal=causal,
        q_offset=offset,
        scale=scale,
        dropout_p=dropout_p,
    )
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _broadcast_batch(q: Tensor, k: Tensor, v: Tensor) -> torch.Size:
    shapes = [x.shape[:-3] for x in (q, k, v)]
    for sizes in zip(*shapes, strict=True):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others):
            raise ValueError(
                "the batch dimensions of query, key and value must broadcast, got "
                f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
            )
    return torch.Size(torch.broadcast_shapes(*shapes))


def _flatten(x: Tensor, batch: torch.Size) -> Tensor:
    """Broadcast the dimensions before the last three to `batch`, and make them one."""
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give k and v the same heads, which divide q's. A single head is shared, not copied."""
    counts = [x.shape[-3] for x in (q, k, v)]
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if grouped or counts[0] != 1 else max(counts)
    for count in counts[1:]:
        if count != 1 and count != heads and not (grouped and count and heads % count == 0):
            raise ValueError(
                f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads. They "
                "must broadcast or, with enable_gqa=True, the last two must divide the first."
            )
    if counts[1] != counts[2]:
        common = math.lcm(counts[1], counts[2])
        k, v = _with_heads(k, common), _with_heads(v, common)
    return _with_heads(q, heads), k, v


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    if x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], dim=-3)
