"""Sharing out the axis that programs walk, when a grid alone would leave the GPU idle.

Each split writes a part of the result, and another kernel combines the parts in a fixed order.
"""

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.loads import operand
from fusedformer.kernels.attention.device.seqlen import BatchInfo
from fusedformer.kernels.attention.kernel_call import KernelCall
from fusedformer.kernels.attention.portable.sum_splits import attention_sum_splits
from fusedformer.kernels.runtime.backend import multiprocessors
from fusedformer.kernels.runtime.launch import ceil_div, launch

# Rows that a split walks at least. With fewer, combining the parts costs more than it gains.
_LEAST_ROWS = 512
_LEAST_KEYS_WHEN_DECODING = 256

_DECODING_PROGRAMS_PER_SM = 3  # As many as fit at once: a second, thinner wave wastes bandwidth.
_WAVES = 2
_SUMMED_ROWS = 32


def of_cache(call: KernelCall, programs: int) -> int:
    """Split-KV for decoding, which needs many programs to keep the memory busy."""
    room = _DECODING_PROGRAMS_PER_SM * multiprocessors(call.device) // max(programs, 1)
    return max(min(room, call.max_seqlen_k // _LEAST_KEYS_WHEN_DECODING), 1)


def of_keys(call: KernelCall, programs: int) -> int:
    """Split-KV for the output and dQ. Their parts are as large as q, so one wave is the aim."""
    room = multiprocessors(call.device) // max(programs, 1)
    return max(min(room, call.max_seqlen_k // _LEAST_ROWS), 1)


def of_queries(call: KernelCall, programs: int) -> tuple[int, int]:
    """For dK and dV: the splits of a group's heads, which divide it, and of each head's queries."""
    most = max(call.group * call.max_seqlen_q // _LEAST_ROWS, 1)
    wanted = ceil_div(_WAVES * multiprocessors(call.device), max(programs, 1))
    divisors = [n for n in range(1, call.group + 1) if call.group % n == 0 and n <= most]
    head_splits = next((n for n in divisors if n >= wanted), divisors[-1])
    return head_splits, min(ceil_div(wanted, head_splits), most // head_splits)


def empty_parts(gradient: Tensor, splits: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Where kernels write `gradient`: a tensor with `splits` heads for each of its own."""
    if splits == 1:
        return gradient
    batch, heads, rows, width = gradient.shape
    return gradient.new_empty((batch, heads * splits, rows, width), dtype=dtype)


def sum_parts(parts: Tensor, gradient: Tensor) -> None:
    """Fill `gradient` from its `empty_parts`."""
    if parts is gradient or 0 in gradient.shape:
        return
    batch, heads, rows, width = gradient.shape
    launch(
        attention_sum_splits,
        (batch * heads * ceil_div(rows, _SUMMED_ROWS),),
        gradient.device,
        *(operand(parts), operand(gradient), BatchInfo(heads, 1), rows, parts.shape[1] // heads),
        WIDTH=width,
        BLOCK_M=_SUMMED_ROWS,
    )
