"""Packed masks and paged caches as the ordinary tensors that PyTorch's ops take."""

import torch
from torch import Tensor

from fusedformer.kernels.attention.launch_block_mask import unpack_mask
from fusedformer.kernels.attention.problem import Problem


def with_plain_inputs(p: Problem) -> Problem:
    """`p` with a bool `mask`, and with k and v that are not paged."""
    if p.mask_bits is not None:
        p = p._replace(mask=unpack_mask(p.mask_bits, p.mask_slots, *p.longest))
    if p.block_table is not None:
        p = _unpaged(p, p.block_table)
    return p._replace(mask_bits=None, mask_slots=None, block_mask=None)


def _unpaged(p: Problem, block_table: Tensor) -> Problem:
    keys, page_size = p.longest[1], p.k.shape[2]
    table = block_table[:, : (keys + page_size - 1) // page_size]
    k, v = (_gather(cache, table) for cache in (p.k, p.v))
    if p.cu_seqlens_q is None:
        return p._replace(k=k, v=v, block_table=None)
    # Packed end to end, each sequence with room for the longest.
    room = k.shape[2]
    starts = torch.arange(p.samples + 1, device=table.device) * room
    k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (k, v))
    return p._replace(k=k, v=v, cu_seqlens_k=starts, max_seqlen_k=room, block_table=None)


def _gather(cache: Tensor, table: Tensor) -> Tensor:
    """`[samples, heads, keys, dim]`. A page that is out of range reads as NaN."""
    exists = (table >= 0) & (table < cache.shape[0])
    rows = cache[table.where(exists, 0)].masked_fill(~exists[..., None, None, None], torch.nan)
    return rows.transpose(1, 2).flatten(2, 3)
