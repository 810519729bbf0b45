"""From a dense mask or bias to what `device/block_mask.py` describes, and from bits back."""

from typing import Any, cast

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.block_mask import (
    BLOCK_WORDS,
    MASK_BLOCK_SIZE,
    THREADS,
    bit_of,
    thread_of,
)
from fusedformer.kernels.attention.layout import ALIGNMENT, aligned, compact, has_aligned_rows
from fusedformer.kernels.attention.portable.block_mask import attention_block_mask
from fusedformer.kernels.common.strided import Strided, broadcast_strides, strided
from fusedformer.kernels.runtime.launch import launch
from fusedformer.kernels.runtime.op import opaque


def count_blocks(length: int) -> int:
    return (length + MASK_BLOCK_SIZE - 1) // MASK_BLOCK_SIZE


def _stored_blocks(length: int) -> int:
    """Whole pairs. So one block means a broadcast axis, and no graph or plan splits at 64."""
    return 1 if length == 1 else count_blocks(length + MASK_BLOCK_SIZE) // 2 * 2


def _allocate(source: Tensor, average_masked_rows: bool) -> list[Tensor]:
    """The block mask, in aligned rows so that no length changes the compiled code, and any bits."""
    batch, heads, q_len, k_len = source.shape
    strips, columns = (batch, heads, _stored_blocks(q_len)), _stored_blocks(k_len)
    results = [source.new_empty((*strips, 1 if k_len == 1 else aligned(columns)), dtype=torch.int8)]
    if source.dtype == torch.bool:
        results.append(source.new_empty((*strips, columns, BLOCK_WORDS), dtype=torch.int32))
    return results


def _run(source: Tensor, average_masked_rows: bool) -> list[Tensor]:
    results = _allocate(source, average_masked_rows)
    block_mask, *bits = results
    batch, heads, q_len, k_len = source.shape
    rows, columns = _stored_blocks(q_len), _stored_blocks(k_len)
    unit = ALIGNMENT if has_aligned_rows(source) else 1
    *strides, key_stride = broadcast_strides(source)
    # A row or column that is broadcast fills its blocks, which then serve the whole axis.
    q_len, k_len = (MASK_BLOCK_SIZE if length == 1 else length for length in (q_len, k_len))
    launch(
        attention_block_mask,
        (batch * heads * rows * (1 if average_masked_rows else columns),),
        source.device,
        source,
        strided(block_mask),
        Strided(bits[0], *bits[0].stride()[:4]) if bits else None,
        *(stride // unit for stride in strides),
        *(key_stride, heads, q_len, k_len // unit, rows, columns),
        UNIT=unit,
        AVERAGE_MASKED_ROWS=average_masked_rows,
    )
    return results


_op = opaque("attention_block_mask", _run, _allocate)


def pack_mask(mask: Tensor, average_masked_rows: bool = False) -> tuple[Tensor, Tensor]:
    """The block mask and the bits of a four-dimensional bool `mask`."""
    block_mask, bits = _op(compact(mask), average_masked_rows)
    return block_mask, bits


def pack_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The flags `[n]` and the bits `[n, words]` of `n` separate blocks of bools."""
    block_mask, bits = _op(blocks.flatten(0, 1)[None, None], False)
    return block_mask[0, 0, : len(blocks), 0], bits[0, 0, : len(blocks), 0]


def bias_block_mask(bias: Tensor) -> Tensor:
    return _op(compact(bias), False)[0]


def unpack_mask(bits: Tensor, slots: Tensor | None, q_len: int, k_len: int) -> Tensor:
    """A bool mask that broadcasts to `[B, H, q_len, k_len]`, from its bits."""
    words = bits[..., : THREADS.value]
    if slots is not None:
        words = words[0, 0, 0, slots]
    lanes = torch.arange(MASK_BLOCK_SIZE, device=bits.device, dtype=torch.int32)
    rows, columns = lanes[:, None], lanes[None, :]
    # `fn` is the plain Python function, which takes PyTorch's tensors as well.
    thread, bit = (cast(Any, helper).fn for helper in (thread_of, bit_of))
    blocks = words[..., thread(rows, columns // 2 % 4)] >> bit(rows, columns) & 1
    return join_blocks(blocks.bool(), q_len, k_len)


def join_blocks(blocks: Tensor, q_len: int, k_len: int) -> Tensor:
    """From `[B, H, rows, columns, 64, 64]`. One block for a longer axis was broadcast along it."""
    mask = blocks.transpose(3, 4).flatten(4, 5).flatten(2, 3)
    for axis, length in ((2, q_len), (3, k_len)):
        mask = mask.narrow(axis, 0, length if length <= mask.shape[axis] else 1)
    return mask
