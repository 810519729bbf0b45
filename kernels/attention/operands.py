"""The operands of the portable kernels' products: as they are, or split beforehand in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.loads import ABSENT, Operand, operand, padded_width
from fusedformer.kernels.attention.device.seqlen import BatchInfo
from fusedformer.kernels.attention.kernel_call import KernelCall
from fusedformer.kernels.attention.portable.presplit import attention_presplit
from fusedformer.kernels.runtime.language import tl
from fusedformer.kernels.runtime.launch import ceil_div, launch

_ROWS = 32


class Operands(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    d_out: Operand  # Absent in the forward pass.


def operands_of(call: KernelCall, d_out: Tensor | None = None) -> Operands:
    p, page_table = call.problem, call.batch.page_table
    k = operand(p.k, call.angles, page_table) if p.rotated_k is None else operand(p.rotated_k)
    given = Operands(operand(p.q, call.angles), k, operand(p.v, None, page_table), operand(d_out))
    if not call.variant.presplit:
        return given
    parts = Operands(*(_empty_parts(x) for x in (p.q, p.k, p.v, d_out)))
    # Packed sequences are split as the one batch element that they are.
    batch = call.batch if p.cu_seqlens_q is None else BatchInfo(call.heads, call.group)
    tiles = ceil_div(max(call.q_rows, call.k_rows), _ROWS)
    launch(
        attention_presplit,
        (p.q.shape[0] * call.heads * tiles,),
        call.device,
        *(*given, *parts, batch, call.q_rows, call.k_rows, p.offset, tiles),
        HEAD_DIM=call.dim,
        HEAD_DIM_V=call.value_dim,
        BLOCK_M=_ROWS,
    )
    return parts


def _empty_parts(tensor: Tensor | None) -> Operand:
    if tensor is None:
        return ABSENT
    shape = (*tensor.shape[:3], 3 * padded_width(tensor.shape[3]))
    parts = tensor.new_empty(shape, dtype=torch.bfloat16)
    return operand(parts)._replace(PRESPLIT=tl.constexpr(True))
