"""A KV cache as flash-attn keeps it: pages of any size, and appending in place in one launch."""

import torch
from torch import Tensor

from fusedformer.kernels.attention import checks
from fusedformer.kernels.attention.paging import SMALLEST_PAGE
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.strided import Strided, address, strided, wide
from fusedformer.kernels.runtime.arguments import (
    check_device,
    check_indices,
    check_supported,
    is_readable,
)
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.runtime.op import opaque

HEADS_PER_PROGRAM = 8


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    block_table: Tensor | None,
) -> Tensor:
    """Write `k` and `v`, `[B, H, L, D]`, after each sample's `kv_lengths`. Returns the new lengths.

    The caches are `[pages, H, page_size, D]`. Without a `block_table`, sample `b` owns page `b`.
    A token with no place in the cache raises on the CPU. On a GPU it is not written, and attention
    then gives NaN for its sample.
    """
    _check_operands(k_cache, v_cache, k, v, block_table)
    cached = Problem(k, k_cache, v_cache, block_table=block_table)
    room = cached.longest[1] - k.shape[2]
    kv_lengths = checks.check_per_sample("cache_seqlens", kv_lengths, cached, 0, room)
    if k.numel() == 0:
        return kv_lengths
    if uses_kernels(k):
        check_supported("the KV cache", k_cache)
        return _append(k_cache, v_cache, k, v, kv_lengths, block_table)
    _append_by_indexing(k_cache, v_cache, k, v, kv_lengths, block_table)
    return kv_lengths + k.shape[2]


def with_supported_pages(
    k_cache: Tensor, v_cache: Tensor, block_table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same paged cache, with each page cut into parts of a size that the kernels take."""
    _check_table(block_table, k_cache)
    size = int(k_cache.shape[2])
    part = size & -size  # The largest power of two that divides it.
    if part == size or part < SMALLEST_PAGE:
        return k_cache, v_cache, block_table
    k_cache, v_cache = (
        x.transpose(1, 2).reshape(-1, part, *x.shape[1::2]).transpose(1, 2)
        for x in (k_cache, v_cache)
    )
    parts = torch.arange(size // part, device=block_table.device)
    return k_cache, v_cache, torch.add(parts, block_table[..., None], alpha=size // part).flatten(1)


def _check_table(block_table: Tensor, cache: Tensor) -> None:
    check_indices("block_table", block_table)
    check_device("block_table", block_table, cache.device)
    if block_table.ndim != 2:
        raise ValueError(f"block_table must be [batch, pages], got {list(block_table.shape)}.")


def _check_operands(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, block_table: Tensor | None
) -> None:
    checks.check_shapes(Problem(k, k, v))
    if block_table is not None:
        _check_table(block_table, k_cache)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError("k_cache and v_cache must agree in batch size, length and heads.")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_device(name, new, k_cache.device)
        check_device(f"{name}_cache", cache, k_cache.device)
        if (new.dtype, new.shape[1::2]) != (cache.dtype, cache.shape[1::2]):
            raise ValueError(
                f"{name} must have its cache's dtype, heads and head dim, {cache.dtype} and "
                f"{list(cache.shape[1::2])}, got {new.dtype} and {list(new.shape[1::2])}."
            )
    samples = k_cache.shape[0] if block_table is None else block_table.shape[0]
    if samples != k.shape[0]:
        raise ValueError(f"the cache is for {samples} samples, but k and v hold {k.shape[0]}.")


def _append_by_indexing(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    block_table: Tensor | None,
) -> None:
    pages, _, page_size, _ = k_cache.shape
    position = kv_lengths.long()[:, None] + torch.arange(k.shape[2], device=k.device)
    if block_table is None:
        page = torch.arange(pages, device=k.device)[:, None]
    else:
        page = block_table.gather(1, position // page_size).long()
    if is_readable(page) and ((page < 0) | (page >= pages)).any():
        raise ValueError(f"new tokens must go to the cache's {pages} pages, got {page.tolist()}.")
    k_cache[page, :, position % page_size] = k.transpose(1, 2)
    v_cache[page, :, position % page_size] = v.transpose(1, 2)


def _allocate(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    block_table: Tensor | None,
) -> Tensor:
    return torch.empty_like(kv_lengths)


def _launch(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    block_table: Tensor | None,
) -> Tensor:
    new_lengths = torch.empty_like(kv_lengths)
    batch, heads, tokens, head_dim = k.shape
    pages, _, page_size, _ = k_cache.shape
    launch(
        kv_cache_append,
        (batch * tokens, ceil_div(heads, HEADS_PER_PROGRAM)),
        k.device,
        *map(strided, (k_cache, v_cache, k, v)),
        kv_lengths,
        new_lengths,
        block_table,
        *((0, 0) if block_table is None else block_table.stride()),
        page_size * (1 if block_table is None else block_table.shape[1]),
        pages,
        page_size,
        tokens,
        HEADS=heads,
        K_DIM=head_dim,
        V_DIM=v.shape[3],
        BLOCK_H=HEADS_PER_PROGRAM,
        BLOCK_D=power_of_two(max(head_dim, v.shape[3])),
    )
    return new_lengths


_append = opaque("kv_cache_append", _launch, _allocate, mutates=("k_cache", "v_cache"))


@triton.jit(do_not_specialize=["capacity", "pages", "tokens", "table_row_stride"])
def kv_cache_append(
    k_cache: Strided,
    v_cache: Strided,
    k: Strided,
    v: Strided,
    kv_lengths: tl.tensor,
    new_lengths: tl.tensor,
    block_table: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program copies a block of heads of one token."""
    sample, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    length = tl.load(kv_lengths + sample)
    fits = (length >= 0) & (length <= capacity - tokens)
    first = (token == 0) & (tl.program_id(1) == 0)
    tl.store(new_lengths + sample, tl.where(fits, length + tokens, -1), mask=first)

    position = length + token
    page = sample
    if block_table is not None:
        entry = wide(sample) * table_row_stride + wide(position // page_size) * table_column_stride
        page = tl.load(block_table + entry, mask=fits, other=-1)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    written = fits & (page >= 0) & (page < pages) & (head < HEADS)

    slot = position % page_size
    keys = tl.load(address(k, sample, head, token, dim), mask=written & (dim < K_DIM))
    tl.store(address(k_cache, page, head, slot, dim), keys, mask=written & (dim < K_DIM))
    values = tl.load(address(v, sample, head, token, dim), mask=written & (dim < V_DIM))
    tl.store(address(v_cache, page, head, slot, dim), values, mask=written & (dim < V_DIM))
