"""From a `Problem` to the arguments that all attention kernels share."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.loads import ABSENT, Operand, padded_width, tensor_ref
from fusedformer.kernels.attention.device.scores import MaskOrBias, ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, Varlen
from fusedformer.kernels.attention.heuristics import SHORT, Variant, length_class
from fusedformer.kernels.attention.portable.varlen_fill import Packed, attention_varlen_fill
from fusedformer.kernels.attention.problem import MASKED_SCORE, Problem
from fusedformer.kernels.common.dropout import describe_dropout
from fusedformer.kernels.common.strided import Strided
from fusedformer.kernels.rope.rotation import describe_angles
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.tiles import Tiles

# How much of the L2 cache the keys and values of the heads that run together may take.
_L2_SWIZZLE_BYTES = 16 << 20

_FLAGS = (tl.constexpr(False), tl.constexpr(True))

# The stages that fit, for the few launches that overflowed shared memory: see `KernelCall.launch`.
_fitting_stages: dict[tuple[object, ...], int] = {}


def broadcast_strides(tensor: Tensor) -> list[int]:
    """The strides of `tensor`, with 0 on the axes of size 1."""
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def _mask_or_bias(tensor: Tensor | None, k_len: int) -> MaskOrBias | None:
    if tensor is None:
        return None
    batch, head, query, key = broadcast_strides(tensor)
    return MaskOrBias(tensor, batch, head, query, key, k_len, _FLAGS[query != 0])


def broadcast(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, *broadcast_strides(tensor))


def _precision(q: Tensor) -> str:
    if q.dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"


class KernelCall:
    """The kernel arguments of one problem, and the way to launch a kernel with them."""

    def __init__(self, problem: Problem) -> None:
        self.problem = p = problem
        self.device = p.q.device
        self.architecture = architecture(self.device)
        _, self.heads, self.q_rows, self.dim = p.q.shape
        _, self.kv_heads, self.k_rows, self.value_dim = p.v.shape
        self.max_seqlen_q, self.max_seqlen_k = p.longest
        self.group = self.heads // self.kv_heads if self.kv_heads else 1

        varlen = None
        if p.cu_seqlens_q is not None:
            varlen = Varlen(p.cu_seqlens_q, p.cu_seqlens_k, int(p.align == "bottom_right"))
        self.batch = BatchInfo(self.heads, self.group, p.offsets, p.kv_lengths, varlen)

        scale = self.dim**-0.5 if p.scale is None else p.scale
        self.scoring = scoring = ScoreParams(
            scale,
            scale * math.log2(math.e) if p.defers_scale else None,
            p.window_left,
            p.window_right,
            _mask_or_bias(p.mask, self.k_rows),
            broadcast(p.block_mask),
            MASKED_SCORE if p.average_masked_rows else None,
            p.softcap,
            _mask_or_bias(p.bias, self.k_rows),
            broadcast(p.bias_block_mask),
            None if p.slopes is None else broadcast(p.slopes[..., None, None]),
            describe_dropout(p.dropout_keys, self.max_seqlen_k, p.dropout_p),
        )

        self.angles = None
        if p.cos is not None and p.sin is not None:
            self.angles = describe_angles(RopeTables(p.cos, p.sin, p.interleaved))
        self.q = Operand(tensor_ref(p.q), self.angles)
        self.k = (
            Operand(tensor_ref(p.k), self.angles) if p.rotated_k is None else operand(p.rotated_k)
        )
        self.v = operand(p.v)

        mask_bytes = 0
        for mask_or_bias in (scoring.mask, scoring.bias):
            if mask_or_bias is not None and mask_or_bias.query:
                mask_bytes += mask_or_bias.ptr.element_size()
        self.variant = Variant(
            _precision(p.q),
            padded_width(max(self.dim, self.value_dim)),
            length_class(self.max_seqlen_q),
            length_class(self.max_seqlen_k),
            p.banded,
            mask_bytes,
            bool(scoring.dropout or scoring.softcap or scoring.slopes),
            self.angles is not None,
        )

    def runs(self, walked: int) -> str:
        """How a kernel finds its tiles along an axis of length `walked`: see `next_run`."""
        if self.problem.block_mask is not None or self.problem.bias_block_mask is not None:
            return "block_mask"
        return "single" if walked <= SHORT or self.problem.mask is not None else "band"

    def sizes(self, tiles: int) -> tuple[int, int, int, int, int]:
        """The arguments named in `forward.SIZES`."""
        head_bytes = self.max_seqlen_k * (self.dim + self.value_dim) * self.problem.k.element_size()
        l2_swizzle = max(_L2_SWIZZLE_BYTES // max(head_bytes, 1 << 16), 1) * self.group
        return self.q_rows, self.k_rows, self.problem.offset, tiles, l2_swizzle

    def launch(
        self, kernel: Any, grid: tuple[int, ...], tiles: Tiles, *args: Any, **constants: Any
    ) -> None:
        """Launch `kernel`, with fewer stages than `tiles` has if they overflow shared memory.

        The heuristics only estimate shared memory, and each Triton release lays it out differently.
        Fewer stages give the same bits from the same grid.
        """
        key = (kernel.__name__, self.architecture, self.variant, self.problem.features, tiles)
        stages = _fitting_stages.get(key, tiles.stages)
        try:
            launch(
                kernel,
                grid,
                self.device,
                *args,
                HEAD_DIM=self.dim,
                HEAD_DIM_V=self.value_dim,
                BLOCK_M=tiles.rows,
                BLOCK_N=tiles.columns,
                PRECISION=self.variant.precision,
                warps=tiles.warps,
                stages=stages,
                **constants,
            )
        except triton.OutOfResources:
            if stages == 1:
                raise
            _fitting_stages[key] = stages - 1
            self.launch(kernel, grid, tiles, *args, **constants)

    def varlen_fill(self, by_query: Tensor, *by_key: Tensor, lse: Tensor | None = None) -> None:
        """Complete a packed output, or dQ, dK and dV: see `varlen_fill.py`."""
        varlen = self.batch.varlen
        if varlen is None:
            return
        keyed = [Packed(tensor_ref(x), self.kv_heads, varlen.cu_seqlens_k) for x in by_key]
        launch(
            attention_varlen_fill,
            (min(ceil_div(max(self.q_rows, self.k_rows), 256), 64),),
            self.device,
            Packed(tensor_ref(by_query), self.heads, varlen.cu_seqlens_q, lse),
            *(keyed or [Packed(ABSENT.tensor, 0, None)] * 2),
            varlen,
            self.problem.samples,
            self.q_rows,
            self.k_rows,
            self.max_seqlen_q,
            self.max_seqlen_k,
            HEAD_DIM=self.dim,
            HEAD_DIM_V=self.value_dim,
            EQUAL_LENGTHS=self.problem.align == "equal",
        )


def operand(tensor: Tensor) -> Operand:
    """`tensor` as a kernel argument that is not rotated."""
    return Operand(tensor_ref(tensor), None)


def empty_like_heads(like: Tensor, width: int) -> Tensor:
    """An uninitialised `[B, H, L, width]`, with heads inside rows if `like` is laid out so."""
    order = (0, 2, 1, 3) if heads_inside_rows(like) else (0, 1, 2, 3)
    return torch.empty_permuted(
        (*like.shape[:3], width), order, dtype=like.dtype, device=like.device
    )


def heads_inside_rows(tensor: Tensor) -> bool:
    """Whether `tensor` is a `[B, L, H, D]` that was transposed, as projections give."""
    return tensor.stride(1) < tensor.stride(2)
