"""`attn_implementation="fusedformer"`, for models that are loaded and not swapped."""

import importlib
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.call import Result, Scores, attend, dense_mask
from fusedformer.transformer.swap.rules.huggingface.entries import additive, is_causal
from fusedformer.transformer.swap.rules.huggingface.masks import make_mask

NAME = "fusedformer"


def register() -> None:
    """Let Transformers load models with `attn_implementation="fusedformer"`.

    That changes attention only, and needs no `swap`. Call it in each process that uses the name.

    Raises:
        ImportError: If transformers is not installed.
    """
    transformers = importlib.import_module("transformers")
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, mask)


def mask(**given: Any) -> Any:
    """The mask of `sdpa` for families that take one, and else that of `eager`, which all take."""
    home = compat.masking_utils()
    takes_bool = compat.family_takes_sdpa(type(given.get("config")).__module__)
    stock = home.sdpa_mask if takes_bool else home.eager_mask
    # `generate` may compile the steps of a static cache, after it has made their masks.
    if given["q_length"] == 1 and not given.get("allow_is_causal_skip", True):
        return stock(**given)
    return make_mask(stock, **given)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Result:
    """Applies all that it is given: scaling, dropout, a soft cap, a position bias and sinks."""
    get, family = kwargs.get, type(module).__module__
    takes_sdpa = compat.family_takes_sdpa(family)
    causal = attention_mask is None and takes_sdpa and is_causal(module, kwargs)
    scores = Scores(
        get("scaling"), get("dropout", 0.0), get("softcap"), get("position_bias"), get("s_aux")
    )
    wants_weights = get("output_attentions")
    if uses_kernels(query):
        if wants_weights:
            warn_fallback("output_attentions=True needs the weights, which the kernel never forms")
        elif (
            out := attend("auto", query, key, value, attention_mask, causal, scores, kwargs)
        ) is not None:
            return out, None
    dense = dense_mask(query, key, attention_mask, causal, kwargs)
    if takes_sdpa and not wants_weights and scores.softcap is None and scores.sinks is None:
        return compat.sdpa_entry()(module, query, key, value, dense, **kwargs)
    if dense is None and causal and query.shape[2] > 1:
        dense = query.new_ones((query.shape[2], key.shape[2]), dtype=torch.bool).tril()[None, None]
    eager = compat.eager_of(family)
    return eager(module, query, key, value, additive(dense, query), **kwargs)
