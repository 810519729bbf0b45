"""Checks of attention's arguments. Each returns its argument in the form that `Problem` holds."""

import math
from typing import Literal

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.seqlen import POSITION_LIMIT
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.runtime.arguments import (
    check_device,
    check_floating,
    check_indices,
    check_operand,
    check_supported,
    is_readable,
)
from fusedformer.kernels.runtime.backend import MAX_HEAD_DIM, autocast_dtype, uses_kernels

Window = tuple[int | None, int | None]
Alignment = Literal["top_left", "bottom_right"]
BlindRows = Literal["zeros", "mean"]


def check_inputs(
    q: Tensor, k: Tensor, v: Tensor, q_layout: str, kv_layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Check what holds for any layout, and follow autocast."""
    for name, x, layout in (("q", q, q_layout), ("k", k, kv_layout), ("v", v, kv_layout)):
        check_floating(name, x)
        check_device(name, x, q.device)
        if x.ndim != layout.count(",") + 1:
            raise ValueError(
                f"{name} must be {layout}, got shape {list(x.shape)}. Reshape it, or call "
                "scaled_dot_product_attention, which takes any rank."
            )
    q, k, v = autocast(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them, or call under torch.autocast."
        )
    if uses_kernels(q):
        check_supported("attention", q)
    return q, k, v


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = autocast_dtype(q)
    if dtype is not None:
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    return q, k, v


def check_shapes(p: Problem) -> None:
    q, k, v = p.q, p.k, p.v
    batch, heads, q_len, dim = q.shape
    kv_batch, kv_heads, k_len, key_dim = k.shape
    if p.block_table is not None:
        k_len *= p.block_table.shape[1]
    expected = None
    if k.shape[:3] != v.shape[:3]:
        expected = "k and v must agree in batch size, heads and length"
    elif (batch != kv_batch and p.block_table is None) or dim != key_dim:
        expected = "q and k must agree in batch size and head dim"
    elif heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        expected = "the heads of q must be a multiple of those of k and v"
    elif not (1 <= dim <= MAX_HEAD_DIM and 1 <= v.shape[3] <= MAX_HEAD_DIM):
        expected = f"head dims must be 1 to {MAX_HEAD_DIM}; beyond that, use PyTorch's attention"
    elif q_len >= POSITION_LIMIT or k_len >= POSITION_LIMIT:
        expected = f"lengths must be below {POSITION_LIMIT}; split the sequence"
    if expected is not None:
        raise ValueError(
            f"{expected}. As [batch, heads, length, head_dim], got q {list(q.shape)}, "
            f"k {list(k.shape)} and v {list(v.shape)}."
        )


def check_mask(mask: object) -> Tensor:
    """A bool tensor, made four-dimensional."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            "mask must be a bool tensor, True where a key is visible, got "
            f"{getattr(mask, 'dtype', type(mask).__name__)}. Use `mask != 0` for ones and zeros, "
            "pass an additive mask as `bias=`, and a BlockMask through `prepare_mask`."
        )
    return _four_dimensional("mask", mask)


def check_bias(bias: Tensor | None, p: Problem) -> Tensor | None:
    if bias is None:
        return None
    check_floating("bias", bias)
    check_device("bias", bias, p.q.device)
    bias = _four_dimensional("bias", bias)
    check_broadcasts("bias", tuple(bias.shape), p)
    return bias


def _four_dimensional(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim > 4:
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys], got {list(tensor.shape)}."
        )
    return tensor if tensor.ndim == 4 else tensor[(None,) * (4 - tensor.ndim)]


def check_broadcasts(name: str, shape: tuple[int, ...], p: Problem) -> None:
    full = (*p.q.shape[:2], *p.longest)
    if any(own != size and own != 1 for own, size in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys] = {list(full)}, got "
            f"{list(shape)}. For [batch, keys], pass {name}[:, None, None]."
        )


def check_blind_rows(blind_rows: str, other_restrictions: bool = False) -> None:
    if blind_rows != "zeros" and (blind_rows != "mean" or other_restrictions):
        raise ValueError(
            "blind_rows must be 'zeros', or 'mean' without causal, window and kv_lengths, got "
            f"{blind_rows!r}. Put those restrictions into `mask`."
        )


def check_prepared_for(blind_rows: str, prepared_for: str) -> None:
    if blind_rows not in ("zeros", prepared_for):
        raise ValueError(
            f"blind_rows={blind_rows!r} needs a mask that was prepared for it, got one for "
            f"{prepared_for!r}. Call prepare_mask(mask, blind_rows='mean')."
        )


def check_band(causal: bool, window: Window | None) -> Window:
    """How many keys a query sees to the left and to the right."""
    if window is None:
        return None, 0 if causal else None
    if not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(x is None or (isinstance(x, int | torch.SymInt) and x >= 0) for x in window)
    ):
        raise ValueError(
            f"window must be (left, right), each a count of keys or None for unbounded, got "
            f"{window!r}. A causal window of n keys is (n - 1, 0)."
        )
    window_left, window_right = (
        None if side is None else min(side, 2 * POSITION_LIMIT) for side in window
    )
    return window_left, 0 if causal else window_right


def check_scale(scale: float | None) -> float | None:
    if scale is None:
        return None
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number, or None for head_dim**-0.5, got {scale}.")
    return float(scale)


def check_softcap(softcap: float | None) -> float | None:
    if softcap is None:
        return None
    if not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, got {softcap}.")
    return float(softcap)


def check_slopes(slopes: Tensor | None, p: Problem) -> Tensor | None:
    if slopes is None:
        return None
    check_floating("alibi_slopes", slopes)
    shape = (p.samples, p.q.shape[1]) if slopes.ndim > 1 else (p.q.shape[1],)
    check_operand("alibi_slopes", slopes, shape, p.q.device)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes get no gradient, but these require one. Detach them, or build the "
            "distances from them and pass that as `bias=`."
        )
    return slopes if slopes.ndim > 1 else slopes[None]


def check_sinks(sinks: Tensor | None, p: Problem) -> Tensor | None:
    if sinks is None:
        return None
    check_operand("sinks", sinks, (p.q.shape[1],), p.q.device)
    return sinks.contiguous()


def check_offset(offset: int, rotated: bool) -> None:
    if not isinstance(offset, int | torch.SymInt) or not -POSITION_LIMIT < offset < POSITION_LIMIT:
        raise ValueError(
            f"q_offset must be an int within +-{POSITION_LIMIT}, or a tensor, got {offset!r}."
        )
    if rotated and offset < 0:
        raise ValueError(
            f"q_offset must not be negative with rope=, whose tables start at 0, got {offset}. "
            "Rotate q and k beforehand."
        )


def check_per_sample(name: str, values: Tensor, p: Problem, lowest: int, highest: int) -> Tensor:
    """One integer per sample. Their range is checked here only if that needs no device sync."""
    check_indices(name, values)
    check_device(name, values, p.q.device)
    if values.shape != (p.samples,):
        raise ValueError(
            f"{name} must have one entry per sample, [{p.samples}], got {list(values.shape)}."
        )
    if on_host(values) and not all(lowest <= value <= highest for value in values.tolist()):
        raise ValueError(f"{name} must lie between {lowest} and {highest}, got {values.tolist()}.")
    return values.contiguous()


def check_kv_lengths(kv_lengths: Tensor | None, p: Problem) -> Tensor | None:
    if kv_lengths is None:
        return None
    kv_lengths = check_per_sample("kv_lengths", kv_lengths, p, 0, p.longest[1])
    if p.cu_seqlens_k is not None and on_host(kv_lengths):
        stored = p.cu_seqlens_k.diff()
        if (kv_lengths > stored).any():
            raise ValueError(
                f"kv_lengths must not exceed the lengths in cu_seqlens_k, {stored}, got "
                f"{kv_lengths}."
            )
    return kv_lengths


def check_cu_seqlens(
    name: str, cu_seqlens: Tensor | None, device: torch.device, tokens: int | None, longest: int
) -> Tensor:
    """`tokens` is how many the packed tensor holds, unless it is paged."""
    check_indices(name, cu_seqlens)
    assert cu_seqlens is not None
    check_device(name, cu_seqlens, device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(
            f"{name} must list where each sequence starts and where the last one ends, as in "
            f"[0, 4, 9], got shape {list(cu_seqlens.shape)}."
        )
    if on_host(cu_seqlens):
        lengths = cu_seqlens.diff()
        if cu_seqlens[0] < 0 or lengths.min() < 0:
            raise ValueError(f"{name} must not be negative or decrease, got {cu_seqlens}.")
        if tokens is not None and cu_seqlens[-1] > tokens:
            raise ValueError(f"{name} must stay within the {tokens} tokens, got {cu_seqlens}.")
        if lengths.max() > longest:
            raise ValueError(
                f"{name} holds a sequence of {int(lengths.max())} tokens, but its max_seqlen is "
                f"{longest}. Pass the longest length."
            )
    return cu_seqlens.contiguous()


def check_max_seqlen(longest: int) -> int:
    if not isinstance(longest, int | torch.SymInt) or not 0 <= longest < POSITION_LIMIT:
        raise ValueError(f"max_seqlen must be a Python int from 0 up, got {longest!r}.")
    return longest


def check_sequence_counts(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, got "
            f"{cu_seqlens_q.shape[0] - 1} and {cu_seqlens_k.shape[0] - 1}."
        )


def check_alignment(align: str | None, p: Problem) -> str | None:
    """`align`, or `"equal"` if it matters but the sequences' lengths must make it moot."""
    if align not in (None, "top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', got {align!r}.")
    if align is not None or not p.banded:
        return align
    if _lengths_may_differ(p):
        raise ValueError(
            "causal or window with different query and key lengths needs an alignment: pass "
            "align='top_left' (as PyTorch does) or align='bottom_right' (as FlashAttention does)."
        )
    return "equal"


def _lengths_may_differ(p: Problem) -> bool:
    """As far as the host can tell. On the device, `varlen_fill.py` checks the rest."""
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None or p.kv_lengths is not None:
        return True
    if p.q.shape[2] != p.k.shape[2] or p.max_seqlen_q != p.max_seqlen_k:
        return True
    if not on_host(p.cu_seqlens_q):
        return False
    return not torch.equal(p.cu_seqlens_q.diff().long(), p.cu_seqlens_k.diff().long())


def on_host(values: Tensor) -> bool:
    """In the interpreter CPU tensors play device tensors, whose values the host never reads."""
    return is_readable(values) and not uses_kernels(values)
