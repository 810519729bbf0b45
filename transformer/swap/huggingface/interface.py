"""Our entry in Transformers' attention interface. Importing this module registers it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels, warn_fallback
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.code import globals_read, methods_of, undecorated

# Bool masks, and none at all where `is_causal` says everything.
NAME = "fusedformer"
# The masks of `eager`, for families whose code has only ever seen those.
ADDITIVE_NAME = "fusedformer_additive"

# Tensors that models pass along to every layer, and that do not bear on attention or have already
# gone into the mask.
_BYSTANDERS = frozenset(
    (
        *("position_ids", "cache_position", "seq_idx", "token_type_ids", "max_length_q"),
        *("max_length_k", "labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
        *("encoder_hidden_states", "encoder_attention_mask"),
    )
)
_UNDERSTOOD = frozenset(("s_aux", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k"))


def eager_functions(cls: type) -> list[Callable[..., Any]]:
    """The `eager_attention_forward` that `cls` hands to the interface: its own definition."""
    return list(
        {
            value: None
            for method in methods_of(cls).values()
            for function in undecorated(method)
            for name, value in globals_read(function).items()
            if name.endswith("eager_attention_forward")
        }
    )


class SwappedAttention(nn.Module):
    """Tells `fused_attention` how the module ran before. Unpickling one registers our name."""

    _ran_eager: bool
    _eager: Callable[..., tuple[Tensor, Tensor | None]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_swap_base" in vars(cls) and cls.__bases__[0] is SwappedAttention:
            cls._eager = staticmethod(eager_functions(cls)[0])


def fused_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention on `[B, H, L, D]` inputs. Returns `[B, L, H, D]`, and the weights if asked for."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if getattr(getattr(module, "config", None), "_attn_implementation", None) == ADDITIVE_NAME:
        causal = False
    mask = attention_mask
    reason = _needs_eager(kwargs)
    if not isinstance(module, SwappedAttention):  # Selected by name, without `swap`.
        if reason is not None:
            raise ValueError(
                f"{reason}. Load the model with 'eager' attention and call swap on it."
            )
        return attend(module, query, key, value, mask, causal, False, kwargs), None

    if reason is None:
        sharded = uses_kernels(query) and splits_heads(query, key, value)
        head_dim = max(query.shape[-1], value.shape[-1])
        if sharded or kernels_serve(query, key, value, mask, head_dim=head_dim):
            return attend(module, query, key, value, mask, causal, module._ran_eager, kwargs), None
        beyond_sdpa = any(
            kwargs.get(name) is not None for name in ("softcap", "s_aux", "cu_seq_lens_q")
        )
        if not (module._ran_eager or beyond_sdpa):
            return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    elif uses_kernels(query):
        warn_fallback(reason)
    mask = _dense_mask(query, key, mask, causal, kwargs)
    if mask is not None and mask.dtype == torch.bool:
        lowest = torch.finfo(query.dtype).min
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, lowest)
    return module._eager(module, query, key, value, mask, **kwargs)


def _needs_eager(kwargs: dict[str, Any]) -> str | None:
    # Some models keep `output_attentions` to themselves, and collect the weights with hooks.
    collected = output_capturing._active_collector.get() or ()
    if kwargs.get("output_attentions") or any("attentions" in name for name in collected):
        return "output_attentions=True needs the attention weights, which the kernel never forms"
    for name, given in kwargs.items():
        if isinstance(given, Tensor) and name not in _UNDERSTOOD and name not in _BYSTANDERS:
            return f"attention was given the tensor `{name}`, which the kernel does not know"
    return None


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    like_eager: bool,
    kwargs: dict[str, Any],
) -> Tensor:
    """Translate one call of the interface into one of `attention`. Returns `[B, L, H, D]`."""
    if not q.dtype == k.dtype == v.dtype:
        dtype = autocast_dtype(q) or v.dtype
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.shape[0] == 1 != k.shape[0]:  # Learned queries are shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    options: dict[str, Any] = {
        "scale": kwargs.get("scaling"),
        "dropout_p": kwargs.get("dropout", 0.0) if module.training else 0.0,
        "softcap": kwargs.get("softcap"),
    }
    bias, sinks = kwargs.get("position_bias"), kwargs.get("s_aux")
    length, source = q.shape[2], k.shape[2]
    window = kwargs.get("sliding_window") if mask is None else None  # A mask has it built in.
    if window is not None and (window < source or window < length):
        options["window"] = (window - 1, window - 1)

    if kwargs.get("cu_seq_lens_q") is not None:
        if mask is None and bias is None and not splits_heads(q, k, v):
            return _attend_packed(q, k, v, causal, kwargs, {**options, "sinks": sinks})
        mask = _dense_mask(q, k, mask, causal, kwargs)
        options.pop("window", None)
    if mask is None:
        # Top-left, as in the prefill of a static cache. A single query comes after all keys.
        options["causal"] = bool(causal and length > 1)
        options["q_offset"] = source - 1 if length == 1 and "window" in options else 0
    if bias is not None and bias.stride(-1) != 1:
        bias = bias.contiguous()  # T5 keeps heads innermost; every sample would pay for that.
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else mask + bias
    # A padding token may see nothing. Eager, and sdpa with a bias, hide with a finite value, so
    # it attends evenly to everything; and with left padding, the loss reads it.
    finite_fill = length > 1 and sinks is None and (like_eager if bias is None else causal)

    def run(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, sinks: Any
    ) -> Tensor:
        extra = {**options, "sinks": None if sinks is None else sinks.flatten()}
        if mask is None or not finite_fill:
            return attention(q, k, v, mask=mask, bias=bias, **extra)
        mask = mask[:, :, :1] if mask.stride(2) == 0 else mask
        blind = ~mask.any(dim=-1, keepdim=True)
        if like_eager:  # Its gradients too, while the other rows still skip tiles.
            lowest = blind.to(torch.float32) * torch.finfo(torch.float32).min
            bias = lowest if bias is None else bias + lowest
            return attention(q, k, v, mask=mask | blind, bias=bias, **extra)
        out = attention(q, k, v, mask=mask, bias=bias, **extra)
        mean = v.mean(dim=2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        return torch.addcmul(out, mean.to(out.dtype), blind.to(out.dtype))

    if splits_heads(q, k, v):
        out = on_shards(run, q, k, v, mask, bias, None if sinks is None else sinks.view(-1, 1, 1))
    else:
        out = run(q, k, v, mask, bias, sinks)
    return out.transpose(1, 2).contiguous()


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, kwargs: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    tokens = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    bounds, longest = [], []
    for side, x in (("q", q), ("k", k)):
        bounds.append(_boundaries(kwargs, side).to(x.device, torch.int32))
        given = kwargs.get(f"max_length_{side}")
        # Reading a tensor would wait for the device, and an upper bound will do.
        longest.append(given if isinstance(given, int) else x.shape[0] * x.shape[2])
    out = varlen_attention(
        tokens[0], tokens[1], tokens[2], bounds[0], bounds[1], longest[0], longest[1],
        causal=bool(causal), align="bottom_right", **options,
    )  # fmt: skip
    return out.view(q.shape[0], q.shape[2], *out.shape[1:])


def _boundaries(kwargs: dict[str, Any], side: str) -> Tensor:
    bounds = kwargs.get(f"cu_seq_lens_{side}")
    if not isinstance(bounds, Tensor):
        raise ValueError(
            f"packed sequences need cu_seq_lens_q and cu_seq_lens_k as tensors; "
            f"cu_seq_lens_{side} is {bounds!r}."
        )
    return bounds


def _dense_mask(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, kwargs: dict[str, Any]
) -> Tensor | None:
    """`mask`, with whatever the other arguments imply written into it."""
    packed = kwargs.get("cu_seq_lens_q") is not None
    window = kwargs.get("sliding_window")
    if not packed and (mask is not None or not (causal or window)):
        return mask
    visible = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=q.device)
    if packed:
        (q_sequence, q_position), (k_sequence, k_position) = (
            _locate(x, _boundaries(kwargs, side)) for side, x in (("q", q), ("k", k))
        )
        visible = q_sequence.mT == k_sequence
    else:
        length, source = q.shape[2], k.shape[2]
        k_position = torch.arange(source, device=q.device)[None]
        q_position = torch.arange(length, device=q.device)[None] + (length == 1) * (source - 1)
    if mask is not None:
        if mask.dtype == torch.bool:
            return mask & visible
        return torch.where(visible, mask, torch.finfo(mask.dtype).min)
    if causal:
        visible = visible & (k_position <= q_position.mT)
    if window:
        visible = visible & ((k_position - q_position.mT).abs() < window)
    return visible


def _locate(x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position counted from that one's end, as `[B, 1, 1, L]`."""
    bounds = bounds.to(x.device, torch.int64)
    tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], 1, 1, -1)
    sequence = torch.searchsorted(bounds, tokens, right=True)
    return sequence, tokens - bounds[sequence.clamp(max=bounds.numel() - 1)]


def _bool_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """The masks of `sdpa`, but plain key padding is one row for each sample, expanded."""
    only_padding = (
        kwargs.get("mask_function") is masking_utils.bidirectional_mask_function
        and not kwargs.get("allow_is_causal_skip", True)
        and "q_length" in kwargs
    )
    if not only_padding:
        return masking_utils.sdpa_mask(*args, **kwargs)
    row = masking_utils.sdpa_mask(*args, **{**kwargs, "q_length": 1})
    return None if row is None else row.expand(-1, -1, kwargs["q_length"], -1)


# Without a mask function under the same name, every mask would silently be None.
for _name, _masks in ((NAME, _bool_mask), (ADDITIVE_NAME, masking_utils.eager_mask)):
    AttentionInterface.register(_name, fused_attention)
    AttentionMaskInterface.register(_name, _masks)
