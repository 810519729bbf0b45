"""Splitting fp32 operands into their bfloat16 `Parts` once, for kernels that load them often.

The attention loops then feed the tensor cores straight from their pipelined loads.
"""

from fusedformer.kernels.attention.device.loads import Operand, load_keys, load_queries, store_parts
from fusedformer.kernels.attention.device.matmul import split
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit(do_not_specialize=["q_rows", "k_rows", "offset", "tiles"])
def attention_presplit(
    q: Operand,
    k: Operand,
    v: Operand,
    d_out: Operand,
    q_parts: Operand,
    k_parts: Operand,
    v_parts: Operand,
    d_out_parts: Operand,
    batch: BatchInfo,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The same rows of the same head of each operand that has them. `d_out` may be absent."""
    sample_head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_M
    sample, head = sample_head // batch.heads, sample_head % batch.heads
    sequence = locate(batch, sample, q_rows, k_rows, offset)
    lanes = tl.arange(0, BLOCK_M)
    if first < sequence.q_len:
        valid = first + lanes < sequence.q_len
        parts = split(load_queries(q, sequence, head, first, lanes, HEAD_DIM))
        store_parts(q_parts.tensor, sample, head, first, lanes, valid, parts)
        if d_out.tensor is not None:
            parts = split(load_queries(d_out, sequence, head, first, lanes, HEAD_DIM_V))
            store_parts(d_out_parts.tensor, sample, head, first, lanes, valid, parts)
    if first < sequence.k_len and head < batch.heads // batch.group:
        valid = first + lanes < sequence.k_len
        parts = split(load_keys(k, sequence, head, first, lanes, HEAD_DIM))
        store_parts(k_parts.tensor, sample, head, first, lanes, valid, parts)
        parts = split(load_keys(v, sequence, head, first, lanes, HEAD_DIM_V))
        store_parts(v_parts.tensor, sample, head, first, lanes, valid, parts)
