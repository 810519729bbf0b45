"""A stand-in for flash-attn 2, written from its documentation, in plain PyTorch."""

import importlib.util
import itertools
import sys

import torch

calls = []


def install(monkeypatch):
    """Make a fresh copy of this file importable as `flash_attn`, and return it."""
    spec = importlib.util.spec_from_file_location("flash_attn", __file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    return module


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    calls.append("flash_attn_func")
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    weights = scores.masked_fill(hidden, -1e30).softmax(-1) * ~hidden
    out = torch.einsum("bhqk,bkhd->bqhd", torch.dropout(weights, dropout_p, True), v)
    return (out, scores.logsumexp(-1), weights) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
):
    return flash_attn_func(*qkv.unbind(2), dropout_p, softmax_scale, causal, window_size, softcap)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    cache_seqlens=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """Only for a paged cache, and one new token in each sample."""
    outs, options = [], (0.0, softmax_scale, causal, window_size)
    for sample, length in enumerate(cache_seqlens.tolist()):
        tokens = torch.arange(length + 1, device=q.device)
        pages, slots = block_table[sample, tokens // k_cache.shape[1]], tokens % k_cache.shape[1]
        k_cache[pages[-1], slots[-1]], v_cache[pages[-1], slots[-1]] = k[sample, 0], v[sample, 0]
        cached = (cache[pages, slots][None] for cache in (k_cache, v_cache))
        outs.append(flash_attn_func(q[sample, None], *cached, *options))
    return torch.cat(outs)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
):
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    spans = (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
    return torch.cat(
        [
            flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0]
            for (a, b), (c, d) in zip(*spans, strict=True)
        ]
    )
