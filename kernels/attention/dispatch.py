"""What runs ahead of the attention op: dropout's draw, block masks, and rotating the keys.

These are ops of their own, so the compiler and checkpointing see the draw, and a compiled model
packs a mask once for all its layers.
"""

import torch
from torch import Tensor

from fusedformer.kernels.attention import cpu
from fusedformer.kernels.attention.autograd import attention_op
from fusedformer.kernels.attention.device.loads import padded_width
from fusedformer.kernels.attention.heuristics import SHORT
from fusedformer.kernels.attention.launch_block_mask import bias_block_mask, pack_mask
from fusedformer.kernels.attention.layout import heads_inside_rows
from fusedformer.kernels.attention.plain_inputs import with_plain_inputs
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.dropout import draw_keys
from fusedformer.kernels.common.varlen import token_places
from fusedformer.kernels.rope.api import rope
from fusedformer.kernels.rope.rotation import rotates_in_tile
from fusedformer.kernels.runtime.backend import uses_kernels


def solve(p: Problem, with_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output of a checked problem, and its log-sum-exp at least if that is asked for."""
    if not uses_kernels(p.q):
        out, lse = cpu.attend(with_plain_inputs(p), with_lse)
        if heads_inside_rows(p.q):
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
        return out, lse
    if p.cos is not None and p.sin is not None:
        p = _with_rotation(p, p.cos, p.sin)
    if p.mask is not None:
        p = _with_packed_mask(p, p.mask)
    if p.bias is not None and _may_be_a_mask(p.bias, p):
        p = p._replace(bias_block_mask=bias_block_mask(p.bias))
    if p.dropout_p:
        batch, heads, rows, _ = p.q.shape
        keys = draw_keys(batch * heads * rows, p.longest[1], p.q.device)
        p = p._replace(dropout_keys=keys)
    out, lse, _ = attention_op(*p)
    return out, lse


def _is_short(length: int) -> bool:
    """False for a symbolic length: the long path is right for all, and keeps the graph whole."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(length <= SHORT)
    return length <= SHORT


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _with_packed_mask(p: Problem, mask: Tensor) -> Problem:
    block_mask, bits = pack_mask(mask, p.average_masked_rows)
    return p._replace(mask=None, mask_bits=bits, block_mask=block_mask)


def _may_be_a_mask(bias: Tensor, p: Problem) -> bool:
    """A bias that is learnt is dense. Under a finite masked score, its -inf hides nothing."""
    return not (bias.requires_grad or p.average_masked_rows or _is_short(p.longest[1]))


def _with_rotation(p: Problem, cos: Tensor, sin: Tensor) -> Problem:
    """Rotate inside the kernels wherever a tile is loaded once or twice, else ahead of them."""
    packed = p.cu_seqlens_q is not None
    inside = rotates_in_tile(cos.shape[-1], padded_width(p.q.shape[3]), p.interleaved)
    if inside and not (_trains(cos) or _trains(sin)):
        if _is_short(p.longest[0]):
            return p
        if not packed:
            return p._replace(rotated_k=rope(p.k.detach(), cos, sin, interleaved=p.interleaved))

    q_positions, k_positions = _positions(p)
    return p._replace(
        q=rope(p.q, cos, sin, interleaved=p.interleaved, positions=q_positions),
        k=rope(p.k, cos, sin, interleaved=p.interleaved, positions=k_positions),
        cos=None,
        sin=None,
        interleaved=False,
    )


def _positions(p: Problem) -> tuple[Tensor, Tensor | None]:
    q_len = p.q.shape[2]
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
        positions = torch.arange(p.offset, p.offset + q_len, device=p.q.device)
        return (positions if p.offsets is None else positions + p.offsets[:, None]), None
    sequence, positions, used = token_places(p.cu_seqlens_q, q_len)
    if p.align == "bottom_right":
        k_lengths = p.cu_seqlens_k.diff() if p.kv_lengths is None else p.kv_lengths
        positions = positions + (k_lengths - p.cu_seqlens_q.diff())[sequence] * used
    return positions, token_places(p.cu_seqlens_k, p.k.shape[2])[1]
