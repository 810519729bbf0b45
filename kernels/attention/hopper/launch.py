"""The host side of both passes: TMA descriptors, work buffers, register budgets and launches."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.block_mask import MASK_BLOCK_SIZE
from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.softmax import SoftmaxStats
from fusedformer.kernels.attention.hopper import backward_buffers
from fusedformer.kernels.attention.hopper.backward import attention_hopper_backward
from fusedformer.kernels.attention.hopper.forward import attention_hopper_forward
from fusedformer.kernels.attention.hopper.language import TensorDescriptor, gl
from fusedformer.kernels.attention.hopper.mask_bits import THREADS, attention_hopper_mask_bits
from fusedformer.kernels.attention.hopper.tma import tma_accepts
from fusedformer.kernels.attention.kernel_call import KernelCall, broadcast_strides, operand
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.backend import multiprocessors
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.tiles import Tiles

_WGMMA_M = 64
# How much of the L2 cache the heads that run together in the backward pass may take.
_L2_SWIZZLE_BYTES = 24 << 20


class _Registers(NamedTuple):
    """For each thread. All warpgroups start alike, and the first consumer gets what is left."""

    start: int
    consumer: int
    producer: int


@functools.cache
def _layout(swizzle: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, bits, rank)


def _blocks(tensor: Tensor, rows: int = _WGMMA_M) -> Any:
    """The descriptor by which TMA moves `rows` rows of one head of a `[B, H, L, D]`."""
    shape, width = list(tensor.shape), tensor.shape[3]
    # An axis of size 1 may have any stride in PyTorch, but not in TMA.
    strides = [
        step if size > 1 else width for size, step in zip(shape, tensor.stride(), strict=True)
    ]
    return TensorDescriptor(tensor, shape, strides, [1, 1, rows, width], _layout(128, 16, 4))


def _words(vector: Tensor, count: int) -> Any:
    return TensorDescriptor.from_tensor(vector, [count], _layout(0, 32, 1))


def _is_uneven(call: KernelCall) -> bool:
    """Whether work tiles differ in length, so that programs should claim them as they go."""
    return call.variant.banded or call.problem.mask is not None


def _mask_bits(call: KernelCall, transposed: bool) -> Strided | None:
    """The mask as bits, broadcast along the axes that the mask is."""
    block_mask = call.problem.block_mask
    if block_mask is None:
        return None
    blocks = (*block_mask.shape[:3], ceil_div(call.k_rows, MASK_BLOCK_SIZE))
    words = block_mask.new_empty((*blocks, THREADS.value), dtype=torch.int32)
    bits = Strided(words, *broadcast_strides(words)[:4])
    scoring = call.scoring._replace(window_left=None, window_right=None, dropout=None)
    launch(
        attention_hopper_mask_bits,
        (math.prod(blocks),),
        call.device,
        *(
            bits,
            scoring.block_mask,
            call.batch,
            scoring,
            blocks[1],
            call.q_rows,
            call.k_rows,
            blocks[2],
        ),
        TRANSPOSED=transposed,
    )
    return bits


def _launch_persistent(
    kernel: Any,
    call: KernelCall,
    tensors: tuple[Any, ...],
    heads: int,
    sizes: tuple[int, int, int, int, int],
    registers: _Registers,
    **constants: Any,
) -> None:
    """One program for each multiprocessor."""
    work_tiles = call.problem.samples * heads * sizes[3]
    launch(
        kernel,
        (min(work_tiles, multiprocessors(call.device)),),
        call.device,
        *(*tensors, call.batch, call.scoring._replace(mask=None), *sizes, work_tiles),
        REGISTERS=registers.consumer,
        PRODUCER_REGISTERS=registers.producer,
        maxnreg=registers.start,
        **constants,
    )


def forward(call: KernelCall, tiles: Tiles, out: Tensor, stats: SoftmaxStats) -> None:
    """Fill `out` and the statistics, exactly as the portable kernel lays them out."""
    q, k, v = call.problem[:3]
    count, consumers = ceil_div(call.q_rows, tiles.rows), tiles.rows // _WGMMA_M
    work_counter = q.new_zeros(1, dtype=torch.int32) if _is_uneven(call) else None
    inputs = (_blocks(q), _blocks(k, tiles.columns), _blocks(v, tiles.columns))
    keys = call.problem.dropout_keys
    columns = None if keys is None else _words(keys, tiles.columns)
    _launch_persistent(
        attention_hopper_forward,
        call,
        (*inputs, _blocks(out), columns, stats, _mask_bits(call, False), work_counter),
        call.heads,
        call.sizes(count),
        _Registers(168, 232, 40) if consumers == 2 else _Registers(128, 160, 32),
        CONSUMERS=consumers,
        STAGES=tiles.stages,
    )


def backward(
    call: KernelCall,
    tiles: Tiles,
    out: Tensor,
    d_out: Tensor,
    buffers: RowBuffers,
    gradients: list[Tensor],
) -> None:
    """Fill dQ, dK and dV, which `gradients` starts with, and `buffers.delta` if it is there."""
    dq, dk, dv = gradients[:3]
    if not tma_accepts(d_out):
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    count = call.problem.samples * call.heads * ceil_div(call.q_rows, tiles.rows)
    per_query = backward_buffers.field_count(call.scoring.dropout is not None)
    fields = out.new_empty(count * tiles.rows * per_query, dtype=torch.int32)
    rows, columns = backward_buffers.BLOCK_SHAPE
    sums = out.new_empty((count * 2 * rows, columns), dtype=torch.float32)
    work_counter = fields.new_empty(1) if _is_uneven(call) else None
    # Every tile of keys reads q and d_out, and adds to dQ's sums: 8 bytes for each element.
    l2_swizzle = max(_L2_SWIZZLE_BYTES // (8 * call.group * call.q_rows * call.dim), 1)

    launch(
        backward_buffers.attention_hopper_preprocess,
        (count,),
        call.device,
        *(operand(out), operand(d_out), buffers, fields, sums, work_counter),
        *(call.batch, call.scoring, call.q_rows),
        BLOCK_M=tiles.rows,
        warps=8,
    )
    _launch_persistent(
        attention_hopper_backward,
        call,
        (
            *map(_blocks, (*call.problem[:3], d_out)),
            _words(fields, per_query * _WGMMA_M),
            TensorDescriptor.from_tensor(sums, [rows, columns], _layout(128, 32, 2)),
            *(_blocks(dk), _blocks(dv), _mask_bits(call, True), work_counter),
        ),
        call.kv_heads,
        (*call.sizes(ceil_div(call.k_rows, tiles.columns))[:4], l2_swizzle),
        _Registers(168, 240, 24 if call.problem.mask is None else 32),
        PARTS=tiles.rows // _WGMMA_M,
        STAGES=tiles.stages,
    )
    launch(
        backward_buffers.attention_hopper_postprocess,
        (count,),
        call.device,
        *(sums, operand(dq), call.batch, call.scoring.scale, call.q_rows),
        BLOCK_M=tiles.rows,
        warps=8,
    )
