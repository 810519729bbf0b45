"""flash-attn 2's functions: its signatures, layouts, defaults and bottom-right alignment."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention import api
from fusedformer.kernels.attention.kv_cache import append_to_cache, with_supported_pages
from fusedformer.kernels.attention.paging import SMALLEST_PAGE
from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.kernels.runtime.arguments import check_floating, check_indices
from fusedformer.kernels.runtime.plans.cache import planned

Result = Tensor | tuple[Tensor, ...]
WindowSize = tuple[int, int]
UNBOUNDED = (-1, -1)


@planned
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention over `[batch, length, heads, head_dim]`."""
    q, k, v = _heads_first(q=q, k=k, v=v)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    options["q_offset"] = k.shape[2] - q.shape[2]
    if not return_attn_probs:
        return api.attention(q, k, v, **options).transpose(1, 2)
    out, lse = api.attention_with_lse(q, k, v, **options)
    return out.transpose(1, 2), lse, out.new_empty(0)


@planned
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Attention within sequences that are laid end to end, as `[tokens, heads, head_dim]`."""
    sequences = cu_seqlens_q, cu_seqlens_k, _as_int(max_seqlen_q), _as_int(max_seqlen_k)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    if block_table is not None:
        k, v = _heads_first(k=k, v=v)
        k, v, block_table = with_supported_pages(k, v, block_table)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    options |= {"align": "bottom_right", "block_table": block_table}
    if not return_attn_probs:
        return api.varlen_attention(q, k, v, *sequences, **options)
    out, lse = api.varlen_attention_with_lse(q, k, v, *sequences, **options)
    return out, lse, out.new_empty(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` on `[batch, length, 3, heads, head_dim]`."""
    q, k, v = _unpack("qkv", qkv, 3)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with keys and values as `[batch, length, 2, heads, head_dim]`."""
    k, v = _unpack("kv", kv, 2)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, head_dim]`."""
    q, k, v = _unpack("qkv", qkv, 3)
    inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(*inputs, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with keys and values as `[tokens, 2, heads, head_dim]`."""
    k, v = _unpack("kv", kv, 2)
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(*inputs, dropout_p, *scores, deterministic, return_attn_probs)


@planned
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = UNBOUNDED,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Rotate `k`, append it and `v` to the KV cache in place, and attend over the cache.

    There is no gradient. `num_splits` is only a hint for speed, and split-KV here makes its own
    choice.
    """
    q, k_cache, v_cache = map(_detached, _heads_first(q=q, k_cache=k_cache, v_cache=v_cache))
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad.")
    if cache_batch_idx is not None:  # A row of the cache is one page.
        check_indices("cache_batch_idx", cache_batch_idx)
        block_table = cache_batch_idx[:, None]
    elif block_table is not None:
        check_indices("block_table", block_table)
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[-1])
    lengths = _per_sample(capacity if cache_seqlens is None else cache_seqlens, q)

    rotary = rotary_cos is not None or rotary_sin is not None
    if k is not None or v is not None or rotary:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("appending and rotating need all of k, v and cache_seqlens.")
        k, v = map(_detached, _heads_first(k=k, v=v))
        if rotary:
            ordered = causal or options["window"] is not None
            q, k = _rotated(q, k, rotary_cos, rotary_sin, rotary_interleaved, lengths, ordered)
        lengths = append_to_cache(k_cache, v_cache, k, v, lengths, block_table)

    if cache_leftpad is not None:
        check_indices("cache_leftpad", cache_leftpad)
        keys = torch.arange(capacity, device=q.device)
        options["mask"] = keys >= cache_leftpad[:, None, None, None]
    if cache_batch_idx is not None and capacity % SMALLEST_PAGE:
        k_cache, v_cache, block_table = k_cache[cache_batch_idx], v_cache[cache_batch_idx], None
    if block_table is not None:
        k_cache, v_cache, block_table = with_supported_pages(k_cache, v_cache, block_table)
    options |= {"kv_lengths": lengths, "q_offset": lengths - q.shape[2], "block_table": block_table}
    if not return_softmax_lse:
        return api.attention(q, k_cache, v_cache, **options).transpose(1, 2)
    out, lse = api.attention_with_lse(q, k_cache, v_cache, **options)
    return out.transpose(1, 2), lse


def _score_options(
    scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    left, right = (None if side < 0 else side for side in window_size)
    return {
        "scale": scale,
        "causal": causal,
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _training_options(dropout_p: float, deterministic: bool, probabilities: bool) -> dict[str, Any]:
    if probabilities and dropout_p > 0:
        raise ValueError(
            "return_attn_probs with dropout asks for the attention matrix, which is never formed. "
            "With dropout_p=0 it returns the log-sum-exp and an empty matrix, as in flash-attn."
        )
    return {"dropout_p": dropout_p, "deterministic": deterministic}


def _heads_first(**tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        check_floating(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} must be [batch, length, heads, head_dim], got shape {list(x.shape)}."
            )
    return [x.transpose(1, 2) for x in tensors.values()]


def _detached(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _unpack(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    check_floating(name, packed)
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise ValueError(
            f"{name} must be [..., {count}, heads, head_dim], got shape {list(packed.shape)}."
        )
    return packed.unbind(-3)


def _as_int(max_seqlen: int | Tensor) -> int:
    """flash-attn also takes the tensor that `lengths.max()` returns."""
    return int(max_seqlen) if isinstance(max_seqlen, Tensor) else max_seqlen


def _per_sample(lengths: int | Tensor, q: Tensor) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    return torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)


def _rotated(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    starts: Tensor,
    ordered: bool,
) -> tuple[Tensor, Tensor]:
    """Keys take the positions from `starts` on. So do `ordered` queries; others all take it."""
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin go together, but only one was given.")
    q_len, k_len = q.shape[2], k.shape[2]
    k_positions = _positions(starts, k_len)
    if q_len == k_len and (ordered or q_len == 1):
        return rope_qk(q, k, cos, sin, interleaved=interleaved, positions=k_positions)
    q_positions = _positions(starts, q_len) if ordered else starts[:, None].expand(-1, q_len)
    return (
        rope(q, cos, sin, interleaved=interleaved, positions=q_positions),
        rope(k, cos, sin, interleaved=interleaved, positions=k_positions),
    )


def _positions(starts: Tensor, count: int) -> Tensor:
    if count == 1:  # Decoding: spare two launches.
        return starts[:, None]
    return starts[:, None] + torch.arange(count, device=starts.device)
