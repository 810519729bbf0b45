"""The host side of both passes: TMA descriptors, work buffers, register budgets and launches."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.block_mask import CELL_SIZE
from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.softmax import Statistics
from fusedformer.kernels.attention.hopper import queries
from fusedformer.kernels.attention.hopper.backward import attention_hopper_backward
from fusedformer.kernels.attention.hopper.forward import attention_hopper_forward
from fusedformer.kernels.attention.hopper.language import TensorDescriptor, gl
from fusedformer.kernels.attention.hopper.mask_bits import THREADS, attention_hopper_mask_bits
from fusedformer.kernels.attention.hopper.selection import tma_accepts
from fusedformer.kernels.attention.plan import Plan, broadcast_strides, plain
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.runtime.backend import multiprocessors
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.tiles import Tiles

_PART = 64
_COHORT_BYTES = 24 << 20  # What the heads that run together in the backward pass may take of L2.


class _Registers(NamedTuple):
    """For each thread. All warpgroups start alike, and the first consumer gets what is left."""

    start: int
    consumer: int
    producer: int


@functools.cache
def _layout(swizzle: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, bits, rank)


def _blocks(tensor: Tensor, rows: int = _PART) -> Any:
    """The descriptor by which TMA moves `rows` rows of one head of a `[B, H, L, D]`."""
    shape, width = list(tensor.shape), tensor.shape[3]
    # An axis of size 1 may have any stride in PyTorch, but not in TMA.
    strides = [
        step if size > 1 else width for size, step in zip(shape, tensor.stride(), strict=True)
    ]
    return TensorDescriptor(tensor, shape, strides, [1, 1, rows, width], _layout(128, 16, 4))


def _words(vector: Tensor, count: int) -> Any:
    return TensorDescriptor.from_tensor(vector, [count], _layout(0, 32, 1))


def _is_uneven(plan: Plan) -> bool:
    """Whether jobs differ in length, so that programs should claim them as they go."""
    return plan.variant.banded or plan.problem.mask is not None


def _mask_bits(plan: Plan, transposed: bool) -> Strided | None:
    """The mask as bits, broadcast along the axes that the mask is."""
    summary = plan.problem.mask_summary
    if summary is None:
        return None
    cells = (*summary.shape[:3], ceil_div(plan.k_rows, CELL_SIZE))
    words = summary.new_empty((*cells, THREADS.value), dtype=torch.int32)
    bits = Strided(words, *broadcast_strides(words)[:4])
    rules = plan.rules._replace(behind=None, ahead=None, dropout=None)
    launch(
        attention_hopper_mask_bits,
        (math.prod(cells),),
        plan.device,
        *(
            bits,
            rules.mask_summary,
            plan.batch,
            rules,
            cells[1],
            plan.q_rows,
            plan.k_rows,
            cells[2],
        ),
        TRANSPOSED=transposed,
    )
    return bits


def _launch_persistent(
    kernel: Any,
    plan: Plan,
    tensors: tuple[Any, ...],
    heads: int,
    sizes: tuple[int, int, int, int, int],
    registers: _Registers,
    **constants: Any,
) -> None:
    """One program for each multiprocessor."""
    jobs = plan.problem.samples * heads * sizes[3]
    launch(
        kernel,
        (min(jobs, multiprocessors(plan.device)),),
        plan.device,
        *(*tensors, plan.batch, plan.rules._replace(mask=None), *sizes, jobs),
        REGISTERS=registers.consumer,
        PRODUCER_REGISTERS=registers.producer,
        maxnreg=registers.start,
        **constants,
    )


def forward(plan: Plan, tiles: Tiles, out: Tensor, statistics: Statistics) -> None:
    """Fill `out` and the statistics, exactly as the portable kernel lays them out."""
    q, k, v = plan.problem[:3]
    count, consumers = ceil_div(plan.q_rows, tiles.rows), tiles.rows // _PART
    claimed = q.new_zeros(1, dtype=torch.int32) if _is_uneven(plan) else None
    inputs = (_blocks(q), _blocks(k, tiles.columns), _blocks(v, tiles.columns))
    keys = plan.problem.dropout_keys
    columns = None if keys is None else _words(keys, tiles.columns)
    _launch_persistent(
        attention_hopper_forward,
        plan,
        (*inputs, _blocks(out), columns, statistics, _mask_bits(plan, False), claimed),
        plan.heads,
        plan.sizes(count),
        _Registers(168, 232, 40) if consumers == 2 else _Registers(128, 160, 32),
        CONSUMERS=consumers,
        STAGES=tiles.stages,
    )


def backward(
    plan: Plan,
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
    count = plan.problem.samples * plan.heads * ceil_div(plan.q_rows, tiles.rows)
    per_query = queries.field_count(plan.rules.dropout is not None)
    fields = out.new_empty(count * tiles.rows * per_query, dtype=torch.int32)
    rows, columns = queries.BLOCK_SHAPE
    sums = out.new_empty((count * 2 * rows, columns), dtype=torch.float32)
    claimed = fields.new_empty(1) if _is_uneven(plan) else None
    # Every tile of keys reads q and d_out, and adds to dQ's sums: 8 bytes for each element.
    cohort = max(_COHORT_BYTES // (8 * plan.group * plan.q_rows * plan.dim), 1)

    launch(
        queries.attention_hopper_prepare,
        (count,),
        plan.device,
        *(plain(out), plain(d_out), buffers, fields, sums, claimed),
        *(plan.batch, plan.rules, plan.q_rows),
        ROWS=tiles.rows,
        warps=8,
    )
    _launch_persistent(
        attention_hopper_backward,
        plan,
        (
            *map(_blocks, (*plan.problem[:3], d_out)),
            _words(fields, per_query * _PART),
            TensorDescriptor.from_tensor(sums, [rows, columns], _layout(128, 32, 2)),
            *(_blocks(dk), _blocks(dv), _mask_bits(plan, True), claimed),
        ),
        plan.kv_heads,
        (*plan.sizes(ceil_div(plan.k_rows, tiles.columns))[:4], cohort),
        _Registers(168, 240, 24 if plan.problem.mask is None else 32),
        PARTS=tiles.rows // _PART,
        STAGES=tiles.stages,
    )
    launch(
        queries.attention_hopper_finish,
        (count,),
        plan.device,
        *(sums, plain(dq), plan.batch, plan.rules.scale, plan.q_rows),
        ROWS=tiles.rows,
        warps=8,
    )
