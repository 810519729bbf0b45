"""What runs ahead of the attention op: dropout's draw, block masks, and rotating the keys.

These are ops of their own, so the compiler and checkpointing see the draw, and a compiled model
summarises a mask once for all its layers.
"""

import torch
from torch import Tensor

from fusedformer.kernels.attention.autograd import attention_op
from fusedformer.kernels.attention.device.block_mask import build_block_mask
from fusedformer.kernels.attention.device.loads import padded_width
from fusedformer.kernels.attention.heuristics import SHORT
from fusedformer.kernels.attention.kernel_call import heads_inside_rows
from fusedformer.kernels.attention.naive import naive
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.dropout import draw_keys
from fusedformer.kernels.common.varlen import token_places
from fusedformer.kernels.rope.api import rope
from fusedformer.kernels.rope.rotation import rotates_in_tile
from fusedformer.kernels.runtime.backend import uses_kernels


def solve(p: Problem, with_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output of a checked problem, and its log-sum-exp at least if that is asked for."""
    if not uses_kernels(p.q):
        out, lse = naive(p, with_lse)
        if heads_inside_rows(p.q):
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
        return out, lse
    if p.cos is not None and p.sin is not None:
        p = _with_rotation(p, p.cos, p.sin)
    if p.mask is not None or p.bias is not None:
        p = _with_block_masks(p)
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


def _compact(mask_or_bias: Tensor) -> Tensor:
    """Undo `expand`, so that each value is summarised once."""
    for axis in range(4):
        if mask_or_bias.stride(axis) == 0 and mask_or_bias.shape[axis] > 1:
            mask_or_bias = mask_or_bias.narrow(axis, 0, 1)
    return mask_or_bias


def _with_block_masks(p: Problem) -> Problem:
    k_len = p.k.shape[2]
    if _is_short(k_len):
        return p
    if p.mask is not None:
        p = p._replace(block_mask=build_block_mask(_compact(p.mask), k_len, p.average_masked_rows))
    # A bias that is learnt is dense. Any other may well be a float mask.
    if p.bias is not None and not p.bias.requires_grad:
        p = p._replace(bias_block_mask=build_block_mask(_compact(p.bias), k_len, False))
    return p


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
