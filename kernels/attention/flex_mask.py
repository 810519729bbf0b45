"""From FlexAttention's `BlockMask` to a sparse mask of ours: see `device/block_mask.py`."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.block_mask import (
    ALTERED,
    BLOCK_WORDS,
    MASK_BLOCK_SIZE,
    VISIBLE,
)
from fusedformer.kernels.attention.launch_block_mask import count_blocks, join_blocks, pack_blocks
from fusedformer.kernels.attention.layout import aligned

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_HIDDEN, _PARTIAL, _FULL = range(3)  # What Flex says of a block.
_BLOCKS_AT_ONCE = 1024  # 4M pairs, so that a `mask_mod`'s temporaries stay within tens of MB.


def is_block_mask(mask: object) -> bool:
    from torch.nn.attention.flex_attention import BlockMask  # Its import takes seconds.

    return isinstance(mask, BlockMask)


def dense_block_mask(mask: "BlockMask") -> Tensor:
    """The bools `[B, H, Lq, Lk]`, for devices where no kernels run."""
    states = _flex_states(mask)
    needed = _bounds_in_our_blocks(states, mask)[1] > _HIDDEN
    blocks = needed.new_zeros((*needed.shape, MASK_BLOCK_SIZE, MASK_BLOCK_SIZE))
    for chunk in _chunks(needed.nonzero()):
        blocks[chunk.unbind(1)] = _evaluate(mask, states, chunk)
    return join_blocks(blocks, *mask.seq_lengths)


def pack_block_mask(mask: "BlockMask") -> tuple[Tensor, Tensor, Tensor]:
    """The block mask, the bits and the slots. Slot 0 hides a whole block, and slot 1 shows one."""
    states = _flex_states(mask)
    lowest, highest = _bounds_in_our_blocks(states, mask)
    needed = highest > _HIDDEN
    mixed = needed & (lowest < _FULL)
    if mask.seq_lengths[1] % MASK_BLOCK_SIZE:
        mixed[..., -1] = needed[..., -1]  # Its bits must hide the keys past the end.
    places = mixed.nonzero()

    bits = states.new_zeros((2 + len(places), BLOCK_WORDS), dtype=torch.int32)
    bits[1] = -1
    slots = _in_aligned_rows(needed, torch.int32)
    block_mask = _in_aligned_rows(torch.where(needed, VISIBLE.value, ALTERED.value), torch.int8)
    slots[mixed] = torch.arange(2, len(bits), dtype=torch.int32, device=bits.device)
    for chunk in _chunks(places):
        index = chunk.unbind(1)
        block_mask[index], bits[slots[index]] = pack_blocks(_evaluate(mask, states, chunk))
    return block_mask, bits[None, None, None], slots


def _chunks(places: Tensor) -> list[Tensor]:
    return [places[at : at + _BLOCKS_AT_ONCE] for at in range(0, len(places), _BLOCKS_AT_ONCE)]


def _in_aligned_rows(values: Tensor, dtype: torch.dtype) -> Tensor:
    columns = values.shape[3]
    padded = values.new_empty((*values.shape[:3], aligned(columns)), dtype=dtype)
    return padded[..., :columns].copy_(values)


def _flex_states(mask: "BlockMask") -> Tensor:
    """The state of each of Flex's blocks: `[B, H, query blocks, key blocks]`."""
    if mask.kv_indices.ndim != 4:
        raise ValueError(f"a BlockMask must be [batch, heads, queries, keys], got {mask.shape}.")
    columns = math.ceil(mask.seq_lengths[1] / mask.BLOCK_SIZE[1])
    # One spare column takes the unused entries of each row's list.
    states = mask.kv_indices.new_zeros((*mask.kv_num_blocks.shape, columns + 1), dtype=torch.int8)
    for state, counts, indices in (
        (_PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (_FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
            states.scatter_(3, indices.long().where(used, columns).clamp(0, columns), state)
    return states[..., :columns]


def _bounds_in_our_blocks(states: Tensor, mask: "BlockMask") -> tuple[Tensor, Tensor]:
    """The lowest and highest state under each of our blocks, whatever the size of Flex's."""
    lowest = highest = states
    for axis, size, length in zip((2, 3), mask.BLOCK_SIZE, mask.seq_lengths, strict=True):
        step = math.gcd(size, MASK_BLOCK_SIZE)
        starts = torch.arange(0, count_blocks(length) * MASK_BLOCK_SIZE, step, device=states.device)
        index, by_block = starts.clamp(max=length - 1) // size, (-1, MASK_BLOCK_SIZE // step)
        lowest = torch.unflatten(lowest.index_select(axis, index), axis, by_block).amin(axis + 1)
        highest = torch.unflatten(highest.index_select(axis, index), axis, by_block).amax(axis + 1)
    return lowest, highest


def _evaluate(mask: "BlockMask", states: Tensor, places: Tensor) -> Tensor:
    """The bools `[blocks, 64, 64]` of the blocks at `places`, `[blocks, 4]`."""
    batch, head, row, column = places.unbind(1)
    lanes = torch.arange(MASK_BLOCK_SIZE, device=places.device)
    q_len, k_len = mask.seq_lengths
    queries = (row[:, None] * MASK_BLOCK_SIZE + lanes).clamp(max=q_len - 1)
    keys = column[:, None] * MASK_BLOCK_SIZE + lanes
    exists, keys = keys < k_len, keys.clamp(max=k_len - 1)

    over_keys = torch.vmap(mask.mask_mod, (None, None, None, 0))
    over_pairs = torch.vmap(over_keys, (None, None, 0, None))
    allowed = torch.vmap(over_pairs)(batch, head, queries, keys).bool()
    # As in Flex, `mask_mod` has a say only in the blocks that are listed as partial.
    state = states[
        batch[:, None, None],
        head[:, None, None],
        queries[:, :, None] // mask.BLOCK_SIZE[0],
        keys[:, None, :] // mask.BLOCK_SIZE[1],
    ]
    visible: Tensor = (state == _FULL) | ((state == _PARTIAL) & allowed)
    return visible & exists[:, None, :]
