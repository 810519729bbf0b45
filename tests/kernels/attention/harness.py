"""Run attention against the oracle, with the kernels' own dropout mask."""

import functools

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from fusedformer.kernels import accuracy, tiles
from fusedformer.kernels.accuracy.attention_terms import attention_terms
from fusedformer.kernels.attention import api
from fusedformer.kernels.common.dropout import draw_keys, dropout_factors
from fusedformer.kernels.common.varlen import token_places
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.rope.tables import tables_at
from fusedformer.kernels.runtime.launch import record_launches

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
DIFFERENTIABLE = ("bias", "sinks")


def qkv(device, shape, k_len=None, *, dtype=torch.float32, kv_heads=None, value_dim=None):
    batch, heads, q_len, dim = shape
    keys = (batch, kv_heads or heads, q_len if k_len is None else k_len)
    shapes = [shape, (*keys, dim), (*keys, value_dim or dim)]
    return [(torch.randn(size) + 0.3).to(device, dtype).requires_grad_() for size in shapes]


def tables(device, length, dim, interleaved=False):
    return tables_at(torch.arange(length, device=device), dim, 100.0, interleaved)


def small_tiles(rows=16, columns=32):
    """Make a few dozen tokens cross several tile edges in the kernels for long sequences."""
    names = ("forward", "decode", "backward_queries", "backward_keys", "backward_bias")
    return tiles.forced({f"attention_{name}": tiles.Tiles(rows, columns, 4, 2) for name in names})


def next_dropout_factors(device, rows, k_len, p):
    """The factors of the next fused call, `[*rows, k_len]`."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        keys = draw_keys(rows.numel(), k_len, device)
    return dropout_factors(keys, k_len, p).unflatten(0, rows)


def fp32_yardstick(q, k, *, causal=False, scale=None, **others):
    """On a GPU, SDPA's efficient backend where it takes the input: it uses tensor cores too."""
    if others or not q.is_cuda or q.dtype != torch.float32 or q.shape[1:3] != k.shape[1:3]:
        return None

    def efficient(q, k, v):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    return efficient


def verdicts(q, k, v, *, lse=False, fused=None, **options):
    """Judge the kernels, or `fused` in their place, on the outputs and all gradients."""
    inputs = {"q": q, "k": k, "v": v}
    inputs |= {n: options.pop(n) for n in DIFFERENTIABLE if options.get(n) is not None}
    exact = dict(options)
    if p := options.get("dropout_p"):
        exact["dropout_factors"] = next_dropout_factors(q.device, q.shape[:3], k.shape[2], p)
    name = "attention_with_lse" if lse else "attention"
    with record_launches() as launches:
        results = accuracy.compare(
            fused or functools.partial(getattr(ff, name), **options),
            functools.partial(getattr(reference, name), **exact),
            inputs,
            terms=functools.partial(attention_terms, **exact),
            yardstick=None if lse or len(inputs) > 3 else fp32_yardstick(q, k, **options),
            dtype=q.dtype,
        )
    names = {launch.name for launch in launches}
    assert "attention_forward" in names
    assert "attention_backward_keys" in names or not any(x.requires_grad for x in inputs.values())
    return results


def check(q, k, v, **options):
    accuracy.require(verdicts(q, k, v, **options))


def visible_keys(device, q_len, k_len, **options):
    """The mask that the kernel applied: with q = 0 and V = identity, the output shows it."""
    q, k = (torch.zeros(1, 1, length, 16, device=device) for length in (q_len, k_len))
    with record_launches() as launches:
        out = ff.attention(q, k, torch.eye(k_len, device=device)[None, None], **options)
    assert launches
    return (out[0, 0] > 0).cpu()


def boundaries(device, lengths):
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)


def packed_qkv(device, q_tokens, k_tokens, dtype=torch.float32):
    """Two query heads that share one key head."""
    padded = qkv(device, (1, 2, q_tokens, 16), k_tokens, dtype=dtype, kv_heads=1)
    return [x[0].transpose(0, 1).detach().contiguous().requires_grad_() for x in padded]


def check_packed(
    device, q_lengths, k_lengths, *, dtype=torch.float32, spare=0, lse=False, **options
):
    q, k, v = packed_qkv(device, sum(q_lengths) + spare, sum(k_lengths) + spare, dtype)
    inputs = {"q": q, "k": k, "v": v}
    if "sinks" in options:
        inputs["sinks"] = options.pop("sinks")
    options |= {
        "cu_seqlens_q": boundaries(device, q_lengths),
        "cu_seqlens_k": boundaries(device, k_lengths),
        "max_seqlen_q": max(q_lengths),
        "max_seqlen_k": max(k_lengths),
    }
    exact = dict(options)
    if p := options.get("dropout_p"):
        factors = next_dropout_factors(device, torch.Size((2, len(q))), max(k_lengths), p)
        exact["dropout_factors"] = factors.transpose(0, 1)

    name = "varlen_attention_with_lse" if lse else "varlen_attention"

    def terms(inputs, gradients):
        """Those of the same attention, written with a block-diagonal mask."""
        owners = [
            token_places(options[f"cu_seqlens_{name}"], len(inputs[name]))[0] for name in "qk"
        ]
        dense = {n: x.transpose(0, 1)[None] if x.ndim == 3 else x for n, x in inputs.items()}
        incoming = [gradients[0].transpose(0, 1)[None], *(g[None] for g in gradients[1:])]
        return attention_terms(dense, incoming, mask=owners[0][:, None] == owners[1])

    with record_launches() as launches:
        results = accuracy.compare(
            functools.partial(getattr(api, name), **options),
            functools.partial(getattr(reference, name), **exact),
            inputs,
            terms=terms,
            dtype=dtype,
        )
    assert {"attention_forward", "attention_backward_keys"} <= {x.name for x in launches}
    accuracy.require(results)
