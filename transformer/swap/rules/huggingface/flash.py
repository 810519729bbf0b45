"""Transformers' flash attention: its own code, with our kernels in place of the library's.

So unpadding, packing by `position_ids`, windows and block tables keep the meaning they have there.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from fusedformer.kernels.attention import flash
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.transformer.fused.guard import Guard
from fusedformer.transformer.swap.rebind import rebound_function
from fusedformer.transformer.swap.rules.huggingface import compat


@functools.cache
def on_our_kernels(entry: FunctionType) -> Callable[..., Any]:
    """One of Transformers' functions on the way to the flash-attention library."""
    return rebound_function(compat.home_of(entry), entry.__name__, _substitute)


def _substitute(function: FunctionType, name: str, value: Any, guard: Guard) -> Any:
    if name == "_flash_attention_forward" and compat.stock_name(value) == name:
        return on_our_kernels(value)
    if name == "lazy_import_flash_attention":

        def load(*args: Any) -> Any:
            (padded, packed, cached, *others), prepare = value(*args)
            ours = _ours(padded, "func"), _ours(packed, "varlen_func")
            return (*ours, _ours(cached, "with_kvcache"), *others), prepare

        return load
    if name == "lazy_import_paged_flash_attention":

        def load_paged(*args: Any) -> Any:
            packed, cached = value(*args)
            return _ours(packed, "varlen_func"), _ours(cached, "with_kvcache")

        return load_paged
    return value


def _ours(theirs: Any, kind: str) -> Any:
    if theirs is None:
        return None

    def call(q: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kernels_serve(q, head_dim=q.shape[-1]):
            if not compat.is_flash_function(theirs):
                warn_fallback(f"flash_attn_{kind} is not the library's own")
                return theirs(q, *args, **kwargs)
            try:
                return _attend(kind, q, *args, **kwargs)
            except (ValueError, TypeError):
                warn_fallback(f"the kernels do not take these arguments of flash_attn_{kind}")
        return theirs(q, *args, **kwargs)

    call.__wrapped__ = theirs  # type: ignore[attr-defined]  # Transformers reads its signature.
    return call


def _attend(kind: str, *args: Any, **kwargs: Any) -> Any:
    """Versions 3 and 4 have another name for the block table, and take sinks."""
    function = getattr(flash, f"flash_attn_{kind}")
    if "page_table" in kwargs:
        kwargs["block_table"] = kwargs.pop("page_table")
    sinks = kwargs.pop("s_aux", kwargs.pop("learnable_sink", None))
    if sinks is None:
        return function(*args, **kwargs).contiguous()
    with_lse = "return_softmax_lse" if kind == "with_kvcache" else "return_attn_probs"
    out, lse, *_ = function(*args, **kwargs, **{with_lse: True})
    return (out * (lse.mT - sinks).sigmoid()[..., None]).to(out.dtype).contiguous()
