"""A `Problem` as a call of PyTorch's `scaled_dot_product_attention`."""

import torch
from torch import Tensor

from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.reference.attention import logits
from fusedformer.kernels.runtime.torch_compat import builtin_sdpa

# What PyTorch's function has an argument for, and what has to become a mask.
_NATIVE = ("scale", "dropout_p", "offset")
_AS_MASK = ("mask", "bias", "window_left", "window_right", "offsets", "kv_lengths", "slopes")


def accepts(p: Problem) -> bool:
    """Whether `attend` gives the result of `p`."""
    # PyTorch's kernels hide a score before they scale it.
    return p.features <= {*_NATIVE, *_AS_MASK} and (p.scale is None or p.scale > 0.0)


def _restrictions(p: Problem) -> list[str]:
    return [name for name in _AS_MASK if getattr(p, name) is not None]


def is_causal(p: Problem) -> bool:
    """Whether `is_causal=True` says all that `p` hides."""
    return p.window_right == 0 and _restrictions(p) == ["window_right"] and p.offset == 0


def needs_mask(p: Problem) -> bool:
    return bool(_restrictions(p)) and not is_causal(p)


def builds_square_mask(p: Problem) -> bool:
    """Whether `attend` would make a mask with a value for each query and key."""
    return needs_mask(p) and not _has_one_mask(p) and _has_rows(p)


def _has_one_mask(p: Problem) -> bool:
    return _restrictions(p) in (["mask"], ["bias"])


def _has_rows(p: Problem) -> bool:
    by_query = any(x is not None and x.shape[2] > 1 for x in (p.mask, p.bias))
    return by_query or p.banded or p.slopes is not None


def _attn_mask(p: Problem) -> Tensor | None:
    """All that `p` hides or adds, as one operand."""
    if not needs_mask(p):
        return None
    if _has_one_mask(p):
        mask = p.bias if p.mask is None else p.mask
    else:
        # Heads without features score 0, which leaves just what the formula hides and adds.
        rows = p.q.shape[2] if _has_rows(p) else 1
        mask = logits(
            p.q.new_empty((1, 1, rows, 0)),
            p.q.new_empty((1, 1, p.k.shape[2], 0)),
            scale=1.0,
            mask=p.mask,
            bias=p.bias,
            window=(p.window_left, p.window_right),
            q_offset=p.offset if p.offsets is None else p.offsets,
            kv_lengths=p.kv_lengths,
            alibi_slopes=p.slopes,
        )
    assert mask is not None
    if mask.dtype in (torch.bool, p.q.dtype):
        return mask
    # Only the CPU's kernel takes an fp32 mask for 16-bit inputs.
    return mask.to(torch.promote_types(p.q.dtype, torch.float32) if p.q.is_cpu else p.q.dtype)


def attend(p: Problem) -> Tensor:
    """The output of a problem that it `accepts`."""
    q, k, v = p.q, p.k, p.v
    if p.kv_lengths is not None:
        # A hidden key is still multiplied, and what lies past the end of a cache may be NaN.
        unused = torch.arange(k.shape[2], device=k.device) >= p.kv_lengths[:, None]
        k, v = (x.masked_fill(unused[:, None, :, None], 0.0) for x in (k, v))
    # Branching makes a plain bool of a comparison of symbolic sizes.
    grouped = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    causal = {"is_causal": True} if is_causal(p) else {}
    return builtin_sdpa()(q, k, v, _attn_mask(p), p.dropout_p, scale=p.scale, **causal, **grouped)
