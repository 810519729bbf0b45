"""From a `Problem` to the arguments that all attention kernels share."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.kernels.attention.device.loads import ABSENT, tensor_ref
from fusedformer.kernels.attention.device.scores import Bias, ScoreParams
from fusedformer.kernels.attention.device.seqlen import BatchInfo, PageTable
from fusedformer.kernels.attention.heuristics import SHORT, variant_of
from fusedformer.kernels.attention.layout import aligned, with_aligned_rows
from fusedformer.kernels.attention.portable.varlen_fill import Packed, attention_varlen_fill
from fusedformer.kernels.attention.problem import MASKED_SCORE, Problem
from fusedformer.kernels.common.dropout import describe_dropout
from fusedformer.kernels.common.strided import broadcast, broadcast_strides
from fusedformer.kernels.rope.rotation import describe_angles
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch
from fusedformer.kernels.tiles import Tiles

# How much of the L2 cache the keys and values of the heads that run together may take.
_L2_SWIZZLE_BYTES = 16 << 20

# The stages that fit, for the few launches that overflowed shared memory: see `KernelCall.launch`.
_fitting_stages: dict[tuple[object, ...], int] = {}


class Grid(NamedTuple):
    """The programs that own tiles, and the arguments in `forward.SIZES` by which they find them."""

    programs: int
    sizes: tuple[int, ...]


def _flag(condition: bool) -> tl.constexpr:
    return tl.constexpr(bool(condition))


def _describe_bias(bias: Tensor | None, k_len: int) -> Bias | None:
    if bias is None:
        return None
    bias = with_aligned_rows(bias)
    batch, head, query, key = broadcast_strides(bias)
    return Bias(bias, batch, head, query, aligned(k_len), _flag(query != 0), _flag(key != 0))


def _describe_scores(p: Problem) -> ScoreParams:
    scale = p.q.shape[3] ** -0.5 if p.scale is None else p.scale
    k_len = p.longest[1]
    skips_tiles = k_len > SHORT
    return ScoreParams(
        scale=scale,
        scale_log2=scale * math.log2(math.e) if p.defers_scale else None,
        window_left=p.window_left,
        window_right=p.window_right,
        mask_bits=broadcast(p.mask_bits),
        mask_slots=broadcast(p.mask_slots),
        block_mask=broadcast(p.block_mask) if skips_tiles else None,
        masked_score=MASKED_SCORE if p.average_masked_rows else None,
        softcap=p.softcap,
        bias=_describe_bias(p.bias, k_len),
        bias_block_mask=broadcast(p.bias_block_mask) if skips_tiles else None,
        slopes=None if p.slopes is None else broadcast(p.slopes[..., None, None]),
        dropout=describe_dropout(p.dropout_keys, k_len, p.dropout_p),
    )


class KernelCall:
    """The kernel arguments of one problem, and the way to launch a kernel with them."""

    def __init__(self, problem: Problem) -> None:
        self.problem = p = problem
        self.device = p.q.device
        self.architecture = architecture(self.device)
        self.variant = variant_of(p)
        _, self.heads, self.q_rows, self.dim = p.q.shape
        _, self.kv_heads, self.k_rows, self.value_dim = p.v.shape
        self.max_seqlen_q, self.max_seqlen_k = p.longest
        self.group = self.heads // self.kv_heads if self.kv_heads else 1
        head_bytes = self.max_seqlen_k * (self.dim + self.value_dim) * p.k.element_size()
        self.l2_swizzle = max(_L2_SWIZZLE_BYTES // max(head_bytes, 1 << 16), 1) * self.group

        page_table = None
        if p.block_table is not None:
            pages, _, page_size, _ = p.k.shape
            page_table = PageTable(p.block_table, pages, tl.constexpr(int(page_size)))
            self.k_rows = p.block_table.shape[1] * page_size
        self.batch = BatchInfo(
            self.heads,
            self.group,
            p.offsets,
            p.kv_lengths,
            p.cu_seqlens_q,
            p.cu_seqlens_k,
            _flag(p.align == "bottom_right"),
            page_table,
        )
        self.scoring = _describe_scores(p)

        self.angles = None
        if p.cos is not None and p.sin is not None:
            self.angles = describe_angles(RopeTables(p.cos, p.sin, p.interleaved))

    def runs(self, walked: int) -> str:
        """How a kernel finds its tiles along an axis of length `walked`: see `next_run`."""
        if self.scoring.block_mask is not None or self.scoring.bias_block_mask is not None:
            return "block_mask"
        return "single" if walked <= SHORT or self.scoring.mask_bits is not None else "band"

    def grid_over_queries(self, block: int, pack: int = 1) -> Grid:
        """For tiles of `block` rows, with the queries of `pack` heads in each."""
        return self._grid(self.heads // pack, self.max_seqlen_q * pack, self.q_rows * pack, block)

    def grid_over_keys(self, block: int) -> Grid:
        return self._grid(self.kv_heads, self.max_seqlen_k, self.k_rows, block)

    def _grid(self, heads: int, longest: int, rows: int, block: int) -> Grid:
        """Tiles for the longest sequence in every sample, or slots if that is less: `own_work`."""
        samples = self.problem.samples
        tiles, searched = max(ceil_div(longest, block), 1), 0
        programs, slots = samples * tiles, rows // block + samples
        if self.problem.cu_seqlens_q is not None and slots < programs:
            programs, tiles, searched = slots, slots, samples
        sizes = (self.q_rows, self.k_rows, self.problem.offset, tiles, self.l2_swizzle, searched)
        return Grid(heads * programs, sizes)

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
                PRECISION="presplit" if self.variant.presplit else self.variant.precision,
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
        p = self.problem
        if p.cu_seqlens_q is None:
            return
        keyed = [Packed(tensor_ref(x), self.kv_heads, p.cu_seqlens_k) for x in by_key]
        launch(
            attention_varlen_fill,
            (min(ceil_div(max(self.q_rows, self.k_rows), 256), 64),),
            self.device,
            Packed(tensor_ref(by_query), self.heads, p.cu_seqlens_q, lse),
            *(keyed or [Packed(ABSENT.tensor, 0, None)] * 2),
            *(self.batch, p.samples, self.q_rows, self.k_rows, *p.longest),
            HEAD_DIM=self.dim,
            HEAD_DIM_V=self.value_dim,
            EQUAL_LENGTHS=p.align == "equal",
        )
