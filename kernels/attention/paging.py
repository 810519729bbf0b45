"""Checks of a paged KV cache."""

import torch
from torch import Tensor

from fusedformer.kernels.attention.checks import on_host
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.runtime.arguments import check_device, check_indices

SMALLEST_PAGE = 16


def check_block_table(block_table: Tensor | None, p: Problem) -> Tensor | None:
    if block_table is None:
        return None
    check_indices("block_table", block_table)
    check_device("block_table", block_table, p.q.device)
    if block_table.ndim != 2 or block_table.shape[0] != p.samples:
        raise ValueError(
            f"block_table must have a row of page indices for each of the {p.samples} samples, got "
            f"shape {list(block_table.shape)}."
        )
    page_size = p.k.shape[2]
    if page_size < SMALLEST_PAGE or page_size != 1 << (int(page_size).bit_length() - 1):
        raise ValueError(
            f"the page size must be a power of two from {SMALLEST_PAGE} up, got {page_size}. As "
            f"[pages, heads, page_size, head_dim], k is {list(p.k.shape)}."
        )
    return block_table.contiguous()


def check_paged_call(p: Problem) -> None:
    """A paged cache is for inference, and holds keys that are already rotated."""
    if p.block_table is None:
        return
    differentiable = (p.q, p.k, p.v, p.bias, p.sinks)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in differentiable):
        raise ValueError(
            "attention with block_table has no backward pass, but an input requires a gradient. "
            "Call it under torch.no_grad(), or detach the inputs."
        )
    if p.dropout_p:
        raise ValueError(f"dropout_p must be 0 with block_table, got {p.dropout_p}.")
    if p.cos is not None:
        raise ValueError(
            "rope= cannot be combined with block_table. Rotate new tokens with rope_qk before "
            "they enter the cache."
        )
    if on_host(p.block_table):
        _check_pages(p, p.block_table)


def _check_pages(p: Problem, block_table: Tensor) -> None:
    pages, _, page_size, _ = p.k.shape
    capacity = block_table.shape[1] * page_size
    lengths = torch.tensor([capacity]) if p.kv_lengths is None else p.kv_lengths
    if (lengths > capacity).any():
        raise ValueError(
            f"block_table has pages for {capacity} keys, but the lengths are {lengths}."
        )
    used = block_table[
        (torch.arange(0, capacity, page_size) < lengths[:, None]).expand_as(block_table)
    ]
    strays = used[(used < 0) | (used >= pages)]
    if strays.numel():
        raise ValueError(
            f"block_table must name pages from 0 to {pages - 1} up to each sequence's length, got "
            f"{strays.unique().tolist()}."
        )
