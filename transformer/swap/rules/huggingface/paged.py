"""`generate_batch`: attention reads the pages of the KV cache where they lie.

Outside flash attention, Transformers would copy every cached key out of its page in each layer,
and tell the sequences apart with a dense mask.
"""

import copy
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fusedformer.kernels.attention.paging import SMALLEST_PAGE
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.transformer.swap.deferred import Deferred
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.masks import LazyMask, Visible
from fusedformer.transformer.swap.rules.huggingface.packing import Sequences


class PagedKeys(Deferred):
    """Keys or values `[1, Hkv, S, D]` that are still in `pages`, `[pages, page size, Hkv, D]`."""

    pages: Tensor
    block_table: Tensor

    @classmethod
    def at(cls, pages: Tensor, block_table: Tensor, read_index: Tensor) -> "PagedKeys":
        """The tokens that `read_index` names, which are those of `block_table`."""

        def gather() -> Tensor:
            return pages.flatten(0, 1)[read_index].transpose(0, 1)[None]

        keys = cls.of(gather, (1, pages.shape[2], len(read_index), pages.shape[3]), pages)
        keys.pages, keys.block_table = pages, block_table
        return keys

    @classmethod
    def are_whole(cls, k: Any, v: Any) -> TypeGuard["PagedKeys"]:
        """Whether both are as the cache returned them."""
        return type(k) is type(v) is cls and k.is_unchanged() and v.is_unchanged()


def with_paged_attention(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of one forward pass, with masks and a cache that lead to the paged kernel."""
    cache, masks = kwargs.get("cache"), kwargs.get("attention_mask")
    if masks is None or torch.compiler.is_compiling() or not compat.is_paged_cache(cache):
        return kwargs
    if hasattr(cache, "update_in_pages") or not uses_kernels(kwargs["cu_seq_lens_q"]):
        return kwargs
    sequences = {kind: Sequences(*each) for kind, each in compat.paged_sequences(kwargs).items()}
    window = compat.paged_window(cache)

    def lazy(kind: str, mask: Tensor) -> LazyMask:
        left = window - 1 if kind == "sliding_attention" and window > 1 else None
        visible = Visible((left, 0), sequences=sequences[kind])
        return LazyMask.showing(visible, lambda: mask, (1, *mask.shape[2:]), mask)

    if isinstance(masks, dict):
        masks = {kind: lazy(kind, mask) for kind, mask in masks.items()}
    else:
        masks = lazy(next(iter(sequences)), masks)
    view: Any = copy.copy(cache)
    view.update_in_pages = _Updater(cache, sequences.get("full_attention"))
    if compat.modules_update(cache):
        view.update = view.update_in_pages
    return {**kwargs, "cache": view, "attention_mask": masks}


class _Updater:
    """Stores a layer's new keys and values, and returns all that it attends to."""

    def __init__(self, cache: Any, sequences: Sequences | None) -> None:
        self._cache, self._sequences = cache, sequences
        self._tables: dict[int, Tensor] = {}

    def __call__(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        arguments = self._cache, key_states, value_states, layer_idx, kwargs
        found = compat.pages_of(self._cache, layer_idx)
        if found is None or self._sequences is None:
            return compat.update_paged_cache(*arguments)
        group, k_pages, v_pages = found
        reads, size = kwargs["read_index"], k_pages.shape[1]
        if not len(reads[group]) or size < SMALLEST_PAGE or size & (size - 1):
            return compat.update_paged_cache(*arguments)
        kwargs["read_index"] = {group: reads[group][:0]}  # So it only writes.
        compat.update_paged_cache(*arguments)
        kwargs["read_index"] = reads
        if group not in self._tables:
            self._tables[group] = _block_table(reads[group], self._sequences, size)
        k, v = (PagedKeys.at(x, self._tables[group], reads[group]) for x in (k_pages, v_pages))
        return k, v


def _block_table(read_index: Tensor, sequences: Sequences, page_size: int) -> Tensor:
    """The page of the first token of each page. Entries past a sequence's end are never read."""
    starts = torch.arange(0, sequences.max_seqlen_k, page_size, device=read_index.device)
    tokens = (sequences.cu_seqlens_k[:-1, None] + starts).clamp(max=len(read_index) - 1)
    return (read_index[tokens] // page_size).int()
