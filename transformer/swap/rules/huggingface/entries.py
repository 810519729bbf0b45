"""Transformers' attention functions on our kernels, each with the meaning that it has there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, report_route, warn_fallback
from fusedformer.kernels.runtime.torch_compat import forward_hooks
from fusedformer.transformer.swap.deferred import Deferred, real
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.call import (
    Result,
    Scores,
    attend,
    dense_mask,
    knows_tensors,
)
from fusedformer.transformer.swap.rules.huggingface.eager import Eager
from fusedformer.transformer.swap.rules.libraries import prepared_block_mask

Entry = Callable[..., Result]


def as_sdpa(sdpa: Entry, backend: Backend) -> Entry:
    """`sdpa`, which applies neither a soft cap nor sinks."""
    refuses_softcap = compat.refuses_softcap(sdpa)

    def entry(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
    ) -> Result:
        get = kwargs.get
        causal = attention_mask is None and is_causal(module, kwargs)
        if _on_kernels(query) and not (refuses_softcap and get("softcap") is not None):
            scores = Scores(get("scaling"), get("dropout", 0.0), None, get("position_bias"))
            out = attend(backend, query, key, value, attention_mask, causal, scores, kwargs)
            if out is not None:
                return out, None
        mask = dense_mask(query, key, attention_mask, causal, kwargs)
        return sdpa(module, query, real(key), real(value), mask, **kwargs)

    return entry


def is_causal(module: Any, kwargs: dict[str, Any]) -> bool:
    """What a mask of None means to `sdpa`."""
    given = kwargs.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """A bool mask in the form that `eager` takes."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)


def as_eager(
    form_of: Callable[[Any], Eager | str],
    backend: Backend,
    eager: Entry,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Result:
    """A family's own function, as it was read."""
    mask = attention_mask

    def original() -> Result:
        dense = dense_mask(query, key, mask, False, kwargs)
        dense = additive(dense, query) if mask is None else dense
        return eager(module, query, key, value, dense, *args, **kwargs)

    if not _on_kernels(query):
        return original()
    form = form_of(module)
    reason = form if isinstance(form, str) else _needs_eager(form, eager, mask, args, kwargs)
    if isinstance(form, str) or reason is not None:
        warn_fallback(str(reason))
        return original()
    given = {name: kwargs.get(name, default) for name, default in form.defaults.items()}
    dropout_p = given.get("dropout", 0.0) if module.training else 0.0
    scores = Scores(
        given.get("scaling"),
        dropout_p,
        given.get("softcap"),
        given.get("position_bias"),
        form.sinks,
    )
    out = attend(backend, query, key, value, mask, False, scores, kwargs)
    if out is None:
        return original()
    return out, _on_demand(original, (out.shape[0], *query.shape[1:3], key.shape[2]), out)


def _on_demand(original: Callable[[], Any], shape: tuple[int, ...], out: Tensor) -> Tensor | None:
    """The second result of `original`, at which code above the module may yet look."""
    if torch.compiler.is_compiling() or type(out) is not Tensor:
        return None
    return Deferred.of(lambda: original()[1], shape, out)


def _needs_eager(
    form: Eager, eager: object, mask: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    if kwargs.get("output_attentions") or compat.collects_attentions(form.module):
        return "output_attentions=True needs the attention weights, which the kernel never forms"
    if not all(map(compat.is_collecting_hook, forward_hooks(form.module))):
        return "a hook on eager attention may read its weights, which the kernel never forms"
    unscaled = (
        kwargs.get("scaling", form.defaults.get("scaling")) is None and not form.scales_itself
    )
    is_bool = mask is not None and not mask.is_floating_point()
    has_others = bool(args) or any(name in kwargs for name in form.others)
    if form.function is not eager or has_others or unscaled or is_bool:
        return "eager attention was given arguments that it was not read with"
    return None


def as_flex(
    flex: Entry,
    backend: Backend,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    **kwargs: Any,
) -> Result:
    """`flex_attention`: only the mask restricts, and one that is a tensor is added."""

    def original() -> Result:
        return flex(module, query, key, value, attention_mask, **kwargs)

    if not _on_kernels(query) or kwargs.get("dropout", 0.0) > 0:  # It refuses dropout.
        return original()
    mask = attention_mask
    if isinstance(mask, Tensor):
        mask = mask[:, :1, :, : key.shape[2]]
        mask = mask if mask.is_floating_point() else mask.to(query.dtype)
    elif mask is not None:
        if compat.is_tracing() or type(query) is not Tensor:
            report_route("pytorch", "a BlockMask is not read in compiled, captured or sharded code")
            return original()
        mask = prepared_block_mask(mask, query)
    get = kwargs.get
    scores = Scores(get("scaling"), 0.0, get("softcap"), get("position_bias"), get("s_aux"))
    unpacked = {name: x for name, x in kwargs.items() if name != "cu_seq_lens_q"}
    out = attend(backend, query, key, value, mask, False, scores, unpacked)
    if out is None:
        return original()
    # Off the CPU, its second result is the log-sum-exp.
    return out, None if query.is_cpu else _on_demand(original, query.shape[:3], out)


def as_paged(
    paged: Entry,
    backend: Backend,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    **kwargs: Any,
) -> Result:
    """`paged|eager`, and `paged|sdpa` of 5.17. Only the first applies sinks."""
    cache, is_eager = kwargs.get("cache"), "eager" in paged.__name__
    dropout_p = 0.0 if is_eager else kwargs.get("dropout", 0.0)
    sinks = getattr(module, "sinks", None) if is_eager else None
    serves = (
        _on_kernels(query)
        and isinstance(attention_mask, Tensor)
        and attention_mask.is_floating_point()
        and (cache is None or compat.is_paged_cache(cache))
        and "read_index" in kwargs
        and knows_tensors(kwargs)
        and kernels_serve(query, key, value, head_dim=max(query.shape[-1], value.shape[-1]))
    )
    if serves:
        if cache is not None:
            update = getattr(cache, "update_in_pages", None)
            arguments = key, value, module.layer_idx, kwargs
            key, value = (
                update(*arguments) if update else compat.update_paged_cache(cache, *arguments)
            )
            kwargs["cache"] = compat.updated_cache(key, value)
        scores = Scores(kwargs.get("scaling"), dropout_p, sinks=sinks)
        out = attend(backend, query, key, value, attention_mask, False, scores, kwargs)
        if out is not None:
            return out, None
    return paged(module, query, real(key), real(value), real(attention_mask), **kwargs)


def _on_kernels(query: object) -> bool:
    return isinstance(query, Tensor) and uses_kernels(query)
