"""From the arguments of the public functions to a checked `Problem`.

No option has a default here, so one that a public function fails to pass on is an error.
"""

from typing import Any

from torch import Tensor

from fusedformer.kernels.attention import checks
from fusedformer.kernels.attention.checks import Alignment, BlindRows, Window
from fusedformer.kernels.attention.device.seqlen import POSITION_LIMIT
from fusedformer.kernels.attention.masks import PreparedMask
from fusedformer.kernels.attention.paging import check_block_table, check_paged_call
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.rope.tables import RopeTables, check_tables
from fusedformer.kernels.runtime.arguments import check_device, dropout_rate


def padded_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | PreparedMask | None,
    bias: Tensor | None,
    q_offset: int | Tensor | None,
    blind_rows: BlindRows,
    rope: RopeTables | None,
    block_table: Tensor | None,
    **shared: Any,
) -> Problem:
    """The arguments of `attention`."""
    layout = "[batch, heads, length, head_dim]"
    kv_layout = layout if block_table is None else "[pages, heads, page_size, head_dim]"
    p = Problem(*checks.check_inputs(q, k, v, layout, kv_layout))
    p = _with_shared_options(p._replace(block_table=check_block_table(block_table, p)), **shared)
    p = _with_offset(p, q_offset, rope)
    p = _with_mask(p._replace(bias=checks.check_bias(bias, p)), mask, blind_rows)
    q_len, k_len = p.longest
    p = _with_rope(p, rope, p.offset + q_len, k_len)
    check_paged_call(p)
    return p


def varlen_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    align: Alignment | None,
    rope: RopeTables | None,
    kv_lengths: Tensor | None,
    block_table: Tensor | None,
    **shared: Any,
) -> Problem:
    """The arguments of `varlen_attention`."""
    paged = block_table is not None
    layout = "[tokens, heads, head_dim]"
    kv_layout = "[pages, page_size, heads, head_dim]" if paged else layout
    q, k, v = checks.check_inputs(q, k, v, layout, kv_layout)
    max_seqlen_q, max_seqlen_k = map(checks.check_max_seqlen, (max_seqlen_q, max_seqlen_k))
    cu_seqlens_q = checks.check_cu_seqlens(
        "cu_seqlens_q", cu_seqlens_q, q.device, q.shape[0], max_seqlen_q
    )
    if cu_seqlens_k is not None or not paged or kv_lengths is None:
        tokens = None if paged else k.shape[0]
        cu_seqlens_k = checks.check_cu_seqlens(
            "cu_seqlens_k", cu_seqlens_k, q.device, tokens, max_seqlen_k
        )
        checks.check_sequence_counts(cu_seqlens_q, cu_seqlens_k)
        if paged and kv_lengths is None:
            kv_lengths = cu_seqlens_k.diff()
    if not paged:
        k, v = k[None], v[None]
    p = Problem(
        q[None].transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=None if paged else cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )
    p = p._replace(block_table=check_block_table(block_table, p))
    p = _with_shared_options(p, kv_lengths=kv_lengths, **shared)
    p = _with_rope(p._replace(align=checks.check_alignment(align, p)), rope, *p.longest)
    check_paged_call(p)
    return p


def _with_shared_options(
    p: Problem,
    *,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
    kv_lengths: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    deterministic: bool,
) -> Problem:
    checks.check_shapes(p)
    window_left, window_right = checks.check_band(causal, window)
    return p._replace(
        window_left=window_left,
        window_right=window_right,
        scale=checks.check_scale(scale),
        softcap=checks.check_softcap(softcap),
        dropout_p=dropout_rate(dropout_p),
        kv_lengths=checks.check_kv_lengths(kv_lengths, p),
        slopes=checks.check_slopes(alibi_slopes, p),
        sinks=checks.check_sinks(sinks, p),
        deterministic=bool(deterministic),
    )


def _with_mask(p: Problem, mask: Tensor | PreparedMask | None, blind_rows: BlindRows) -> Problem:
    checks.check_blind_rows(blind_rows, p.banded or p.kv_lengths is not None)
    if mask is None:
        return p
    if isinstance(mask, PreparedMask):
        checks.check_prepared_for(blind_rows, mask.blind_rows)
    else:
        mask = checks.check_mask(mask)
    data = mask if isinstance(mask, Tensor) else mask.data
    check_device("mask", data, p.q.device)
    checks.check_broadcasts("mask", tuple(mask.shape), p)
    p = p._replace(average_masked_rows=blind_rows == "mean")
    if isinstance(mask, Tensor) or mask.block_mask is None:
        return p._replace(mask=data)
    return p._replace(mask_bits=data, mask_slots=mask.slots, block_mask=mask.block_mask)


def _with_offset(p: Problem, q_offset: int | Tensor | None, rope: RopeTables | None) -> Problem:
    q_len, k_len = p.longest
    if isinstance(q_offset, Tensor):
        lowest, highest = 1 - POSITION_LIMIT, POSITION_LIMIT - 1
        if rope is not None:
            lowest, highest = 0, rope[0].shape[-2] - q_len
        return p._replace(offsets=checks.check_per_sample("q_offset", q_offset, p, lowest, highest))
    if q_offset is not None:
        checks.check_offset(q_offset, rope is not None)
        return p._replace(offset=q_offset)
    if p.banded and q_len != k_len:
        raise ValueError(
            f"causal or window with {q_len} queries and {k_len} keys needs q_offset: pass "
            "q_offset=0 to align the first query with the first key (top-left, as PyTorch does), "
            f"or q_offset={k_len - q_len} to align the last ones (bottom-right, as FlashAttention "
            "does)."
        )
    return p


def _with_rope(p: Problem, rope: RopeTables | None, *lengths: int) -> Problem:
    if rope is None:
        return p
    if not isinstance(rope, RopeTables):
        raise TypeError(f"rope must be RopeTables(cos, sin), got {type(rope).__name__}.")
    cos, sin, interleaved = rope
    batch, _, _, head_dim = p.q.shape
    for length in lengths:
        check_tables(cos, sin, batch=batch, head_dim=head_dim, length=length, device=p.q.device)
    return p._replace(cos=cos, sin=sin, interleaved=interleaved)
