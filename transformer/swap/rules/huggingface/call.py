"""From the arguments of a Transformers attention function to the kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import varlen_attention
from fusedformer.kernels.attention.masks import PreparedMask
from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.deferred import real
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.masks import LazyMask, MaskedRows, Visible
from fusedformer.transformer.swap.rules.huggingface.packing import (
    Sequences,
    given_sequences,
    packed_mask,
)
from fusedformer.transformer.swap.rules.huggingface.paged import PagedKeys

# Tensors that models pass to every layer. They are understood, do not bear on attention, or have
# already gone into the mask.
_KNOWN_TENSORS = frozenset(
    (
        *("s_aux", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q"),
        *("max_length_k", "position_ids", "cache_position", "seq_idx", "token_type_ids", "labels"),
        *("shift_labels", "num_items_in_batch", "logits_to_keep", "encoder_hidden_states"),
        *("encoder_attention_mask", "logits_indices", "logits_processor_args"),
    )
)
# Nearly always there are no other arguments, and then none has to be looked at.
_USUAL = _KNOWN_TENSORS | {"dropout", "scaling", "use_cache", "sliding_window", "is_causal"}
_ALL, _CAUSAL = Visible(), Visible(window=(None, 0))
Result = tuple[Tensor, Tensor | None]


class Scores(NamedTuple):
    """What is done to the scores, besides masking them."""

    scale: float | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None


class _NotServed(Exception):  # noqa: N818 - an outcome, not an error
    """The kernels cannot take these tensors, and a warning has said why."""


def attend(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    causal: bool,
    scores: Scores,
    kwargs: dict[str, Any],
) -> Tensor | None:
    """`[B, H, L, D]` to `[B, L, H, D]`, or None with a warning if the kernels cannot serve.

    Args:
        causal: What a `mask` of None means.
        kwargs: The attention function's further arguments.
    """
    if not (_USUAL.issuperset(kwargs) or knows_tensors(kwargs)):
        return None
    rows = None
    visible = _visible(q, k, mask, causal, scores, kwargs)
    if visible is None:
        visible, scores = _with_dense_mask(dense_mask(q, k, mask, causal, kwargs), scores)
    elif mask is not None and _hides_finitely(mask, scores):
        rows = mask.masked_rows()
    try:
        # Inside a plan, this would be a guard that comes too late to be acted on.
        out = _run(backend, q, k, v, visible, scores).contiguous()
        if rows is not None:
            out = _with_masked_rows(out, backend, q, k, v, rows, mask.additive, scores)
    except _NotServed:
        return None
    except (ValueError, TypeError):
        warn_fallback("the kernels do not take the arguments of this attention")
        return None
    return out


def knows_tensors(kwargs: dict[str, Any]) -> bool:
    """Whether every tensor among an attention function's arguments is known. If not, it warns."""
    for name, given in kwargs.items():
        if isinstance(given, Tensor) and name not in _KNOWN_TENSORS:
            warn_fallback(
                f"attention was given the tensor `{name}`, which the kernel does not know"
            )
            return False
    return True


def is_packed(kwargs: dict[str, Any]) -> bool:
    """Whether `cu_seq_lens` say more than the mask. Under `generate_batch` they do not."""
    return kwargs.get("cu_seq_lens_q") is not None and "read_index" not in kwargs


def dense_mask(q: Tensor, k: Tensor, mask: Any, causal: bool, kwargs: dict[str, Any]) -> Any:
    """`mask` as an ordinary tensor or None, with `cu_seq_lens` written into it."""
    if not is_packed(kwargs):
        return real(mask)
    return packed_mask(q, k, real(mask), causal, given_sequences(q, k, kwargs))


def _visible(
    q: Tensor, k: Any, mask: Any, causal: bool, scores: Scores, kwargs: dict[str, Any]
) -> Visible | None:
    """None if it takes a dense mask to say."""
    visible: Visible | None
    if mask is None:
        if not is_packed(kwargs):
            # A single query comes after all keys. More are top-left, as a static cache needs.
            return _CAUSAL if causal and q.shape[2] > 1 else _ALL
        visible = (_CAUSAL if causal else _ALL)._replace(sequences=given_sequences(q, k, kwargs))
    elif type(mask) is LazyMask and mask.is_unchanged():
        batch, _, k_len, _ = k.shape
        if mask.sizes != (batch, q.shape[2], k_len) or type(q) is not Tensor:
            return None
        if _hides_finitely(mask, scores) and compat.is_tracing():
            return None
        visible = mask.within(given_sequences(q, k, kwargs)) if is_packed(kwargs) else mask.visible
    else:
        return None
    if visible is None or visible.sequences is None:
        return visible
    return visible if scores.bias is None and type(q) is Tensor else None


def _hides_finitely(mask: LazyMask, scores: Scores) -> bool:
    """Whether a fully masked row still attends, because hidden scores are only very low."""
    is_finite = mask.additive is not None or scores.bias is not None
    return is_finite and scores.sinks is None and mask.masked_rows is not None


def _with_dense_mask(mask: Tensor | PreparedMask, scores: Scores) -> tuple[Visible, Scores]:
    if isinstance(mask, PreparedMask):
        return Visible(mask=mask), scores
    if mask.dtype == torch.bool:
        return Visible(mask=mask, finite=scores.bias is not None), scores
    return _ALL, scores._replace(bias=mask if scores.bias is None else mask + scores.bias)


def _with_masked_rows(
    out: Tensor,
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masked: MaskedRows,
    additive: torch.dtype | None,
    scores: Scores,
) -> Tensor:
    """Attend again from the rows that see nothing, with every score lowered as the mask would.

    They need their values and gradients: the last token of left padding predicts a real one.
    """
    rows, where = masked
    dtype = additive or k.dtype
    lowest = q.new_full((1, 1, 1, 1), torch.finfo(dtype).min, dtype=dtype)
    if additive is not None and scores.bias is not None:
        lowest = lowest + scores.bias.expand(-1, -1, q.shape[2], -1)[:, :, rows]
    again = _run(backend, q[:, :, rows], k, v, _ALL, scores._replace(bias=lowest))
    return out.index_copy(1, rows, torch.where(where, again, out[:, rows]))


def _run(backend: Backend, q: Any, k: Any, v: Any, visible: Visible, scores: Scores) -> Tensor:
    window, q_offset, mask, sequences, finite = visible
    block_table = None
    if type(k) is not Tensor or type(v) is not Tensor:
        if sequences is not None and PagedKeys.are_whole(k, v):
            k, v, block_table = k.pages, v.pages, k.block_table
        k, v = real(k), real(v)
    if sequences is not None:
        return _attend_packed(q, k, v, block_table, sequences, window, scores)
    if type(q) is Tensor or not splits_heads(q, k, v):
        return _attend(q, k, v, mask, window, q_offset, finite, *scores, backend)

    def on_one(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, sinks: Any) -> Tensor:
        local = scores._replace(bias=bias, sinks=sinks)
        return _attend(q, k, v, mask, window, q_offset, finite, *local, backend).transpose(1, 2)

    assert not isinstance(mask, PreparedMask)  # Sharded queries take the dense mask.
    sinks = None if scores.sinks is None else scores.sinks.view(-1, 1, 1)
    out = on_shards(on_one, *_alike(q, k, v), mask, scores.bias, sinks)
    return out.transpose(1, 2)


# Everything that follows from shapes and dtypes is inside these two, where a plan skips it.


@planned
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    window: Any,
    q_offset: int | Tensor,
    finite: bool,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    backend: Backend,
) -> Tensor:
    _require_kernels(q, k, v, mask, bias)
    if bias is not None and bias.stride(-1) != 1:
        bias = bias.contiguous()  # T5 keeps heads innermost; every sample would pay for that.
    if q.shape[0] == 1 != k.shape[0]:  # Learned queries are shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    out = routed_attention(
        *_alike(q, k, v), backend=backend, mask=mask, window=window, q_offset=q_offset, scale=scale,
        dropout_p=dropout_p, softcap=softcap, bias=bias, blind_rows="mean" if finite else "zeros",
        sinks=None if sinks is None else sinks.flatten(),
    )  # fmt: skip
    return out.transpose(1, 2)


@planned
def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor | None,
    sequences: Sequences,
    window: Any,
    scores: Scores,
) -> Tensor:
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = sequences
    scale, dropout_p, softcap, _, sinks = scores
    _require_kernels(q, k, v)
    q, k, v = _alike(q, k, v)
    if block_table is None:
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
    bounds = (x.to(q.device, torch.int32) for x in (cu_seqlens_q, cu_seqlens_k))
    out = varlen_attention(
        q.transpose(1, 2).flatten(0, 1), k, v, next(bounds), next(bounds), max_seqlen_q,
        max_seqlen_k, align="bottom_right", window=window, block_table=block_table, scale=scale,
        dropout_p=dropout_p, softcap=softcap, sinks=None if sinks is None else sinks.flatten(),
    )  # fmt: skip
    return out.view(q.shape[0], q.shape[2], *out.shape[1:])


def _require_kernels(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> None:
    if not kernels_serve(q, k, v, *others, head_dim=max(q.shape[-1], v.shape[-1])):
        raise _NotServed


def _alike(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    dtype = autocast_dtype(q) or v.dtype
    return q.to(dtype), k.to(dtype), v.to(dtype)
