"""The host side of both passes: TMA descriptors, work buffers, register budgets and launches."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention import splits
from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.loads import operand
from fusedformer.kernels.attention.device.softmax import SoftmaxStats
from fusedformer.kernels.attention.hopper import backward_buffers
from fusedformer.kernels.attention.hopper.backward import attention_hopper_backward
from fusedformer.kernels.attention.hopper.forward import attention_hopper_forward
from fusedformer.kernels.attention.hopper.language import TensorDescriptor, gl
from fusedformer.kernels.attention.hopper.tma import tma_accepts
from fusedformer.kernels.attention.kernel_call import KernelCall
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
    shape, width = list(tensor.shape), int(tensor.shape[3])
    # An axis of size 1 may have any stride in PyTorch, but not in TMA.
    strides = [
        step if size > 1 else width for size, step in zip(shape, tensor.stride(), strict=True)
    ]
    return TensorDescriptor(tensor, shape, strides, [1, 1, rows, width], _layout(128, 16, 4))


def _words(vector: Tensor, count: int) -> Any:
    return TensorDescriptor.from_tensor(vector, [count], _layout(0, 32, 1))


def _is_uneven(call: KernelCall) -> bool:
    """Whether work tiles differ in length, so that programs should claim them as they go."""
    return call.variant.banded or call.problem.mask_bits is not None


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
        *(*tensors, call.scoring, *sizes, work_tiles),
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
        (*inputs, _blocks(out), columns, stats, work_counter, call.batch),
        call.heads,
        (call.q_rows, call.k_rows, call.problem.offset, count, call.l2_swizzle),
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
    key_tiles = ceil_div(call.k_rows, tiles.columns)
    head_splits, _ = splits.of_queries(call, call.problem.samples * call.kv_heads * key_tiles)
    # Shared memory has no room to stage fp32 parts, so these are rounded before they are summed.
    dk_parts, dv_parts = (splits.empty_parts(x, head_splits, x.dtype) for x in (dk, dv))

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
            *(_blocks(dk_parts), _blocks(dv_parts), work_counter),
            call.batch._replace(group=call.group // head_splits),
        ),
        call.kv_heads * head_splits,
        (call.q_rows, call.k_rows, call.problem.offset, key_tiles, l2_swizzle * head_splits),
        _Registers(168, 240, 24 if call.problem.mask_bits is None else 32),
        HEAD_SPLITS=head_splits,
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
    splits.sum_parts(dk_parts, dk)
    splits.sum_parts(dv_parts, dv)
