"""`attention`, `attention_with_lse` and `varlen_attention`."""

from typing import Literal, TypedDict, Unpack

from torch import Tensor

from fusedformer.kernels.attention import checks
from fusedformer.kernels.attention.checks import Window
from fusedformer.kernels.attention.device.seqlen import POSITION_LIMIT
from fusedformer.kernels.attention.dispatch import solve
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.dropout import check_probability
from fusedformer.kernels.rope.tables import RopeTables, check_tables


class AttentionOptions(TypedDict, total=False):
    """The keyword arguments of `attention`."""

    mask: Tensor | None
    causal: bool
    scale: float | None
    dropout_p: float
    rope: RopeTables | None
    q_offset: int | Tensor | None
    kv_lengths: Tensor | None
    window: Window | None
    softcap: float | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    blind_rows: Literal["zeros", "mean"]


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, of shape `[B, H, Lq, Dv]`, without the score matrix.

    A key is visible only if `mask`, `causal`, `window` and `kv_lengths` all allow it.

    Args:
        q: `[B, H, Lq, D]`, with any strides.
        k: `[B, Hkv, Lk, D]`. Query head `h` reads key head `h // (H // Hkv)`.
        v: `[B, Hkv, Lk, Dv]`.
        mask: Bool, True where visible; broadcasts to `[B, H, Lq, Lk]`.
        causal: Hide the keys after each query's position.
        scale: By default `D**-0.5`.
        dropout_p: Dropout on the probabilities, whatever the training mode.
        rope: Rotate `q` and `k` at their positions first.
        q_offset: Query `i` is at position `q_offset + i`, key `j` at `j`. An int or `[B]`.
        kv_lengths: `[B]`. Keys and values past it are never read.
        window: `(left, right)` in keys, the query's own not counted; `None` is unbounded.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before the bias.
        bias: Added to the scores; broadcasts like `mask`, and may hold -inf.
        alibi_slopes: `[H]` or `[B, H]`. Adds `-slope * |query position - key position|`.
        sinks: `[H]`. One more logit in each softmax, with no value.
        blind_rows: What a row that sees nothing returns. `"mean"` is the mean of `v`, which
            filling the scores that `mask` hides with -1e9 gives.
    """
    return solve(_padded_problem(q, k, v, **options))[0]


def attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """The output of `attention`, and its fp32 log-sum-exp `[B, H, Lq]`. Both are differentiable."""
    out, lse = solve(_padded_problem(q, k, v, **options), with_lse=True)
    assert lse is not None
    return out, lse


def _padded_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    q_offset: int | Tensor | None = None,
    kv_lengths: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blind_rows: Literal["zeros", "mean"] = "zeros",
) -> Problem:
    q, k, v = checks.check_inputs(q, k, v, "[batch, heads, length, head_dim]")
    checks.check_shapes(q, k, v)
    q_len, k_len = q.shape[2], k.shape[2]
    p = _problem(
        q, k, v, q.shape[0], causal, scale, dropout_p, window, softcap, alibi_slopes, sinks
    )
    banded = p.window_left is not None or p.window_right is not None

    if isinstance(q_offset, Tensor):
        lowest, highest = 1 - POSITION_LIMIT, POSITION_LIMIT - 1
        if rope is not None:
            lowest, highest = 0, rope[0].shape[-2] - q_len
        p = p._replace(offsets=checks.check_per_sample("q_offset", q_offset, q, lowest, highest))
    elif q_offset is not None:
        checks.check_offset(q_offset, rope is not None)
        p = p._replace(offset=q_offset)
    elif banded and q_len != k_len:
        raise ValueError(
            f"causal or window with {q_len} queries and {k_len} keys needs q_offset: pass "
            "q_offset=0 to align the first query with the first key (top-left, as PyTorch does), "
            f"or q_offset={k_len - q_len} to align the last ones (bottom-right, as FlashAttention "
            "does)."
        )
    if kv_lengths is not None:
        p = p._replace(kv_lengths=checks.check_per_sample("kv_lengths", kv_lengths, q, 0, k_len))
    if mask is not None or bias is not None:
        p = p._replace(
            mask=checks.check_mask_or_bias("mask", mask, q, k),
            bias=checks.check_mask_or_bias("bias", bias, q, k),
        )
    if blind_rows != "zeros":
        if blind_rows != "mean" or banded or not (bias is None and kv_lengths is None):
            raise ValueError(
                "blind_rows must be 'zeros', or 'mean' without causal, window, kv_lengths and "
                f"bias, got {blind_rows!r}. Put those restrictions into `mask`."
            )
        p = p._replace(average_masked_rows=mask is not None)
    if rope is not None:
        p = _with_tables(p, rope, (p.offset + q_len, k_len))
    return p


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    align: Literal["top_left", "bottom_right"] | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention within each of several sequences that are laid end to end.

    Args:
        q: `[query tokens, H, D]`. The output is `[query tokens, H, Dv]`.
        k: `[key tokens, Hkv, D]`.
        v: `[key tokens, Hkv, Dv]`.
        cu_seqlens_q: Sequence `i` owns the tokens from entry `i` up to entry `i + 1`. Tokens that
            no sequence owns get zeros, in the output and in the gradients.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: At least the longest sequence's queries.
        max_seqlen_k: At least its keys.
        align: Whether the first or the last query and key of a sequence share a position. Needed
            with `causal` or `window` if their counts differ.

    The other options are those of `attention`, with positions counted in each sequence.
    """
    q, k, v = checks.check_inputs(q, k, v, "[tokens, heads, head_dim]")
    q_ends = checks.check_cu_seqlens("cu_seqlens_q", cu_seqlens_q, q, max_seqlen_q)
    k_ends = checks.check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, k, max_seqlen_k)
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    checks.check_shapes(q, k, v)
    samples = q_ends.shape[0] - 1
    p = _problem(q, k, v, samples, causal, scale, dropout_p, window, softcap, alibi_slopes, sinks)
    banded = p.window_left is not None or p.window_right is not None
    if banded and align is None and (q.shape[2] != k.shape[2] or max_seqlen_q != max_seqlen_k):
        raise ValueError(checks.UNALIGNED_SEQUENCES)
    p = p._replace(
        cu_seqlens_q=q_ends,
        cu_seqlens_k=k_ends,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        align=checks.check_alignment(align, banded, q_ends, k_ends),
    )
    if rope is not None:
        p = _with_tables(p, rope, p.longest)
    return solve(p)[0].transpose(1, 2).squeeze(0)


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    samples: int,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> Problem:
    """The options that padded and packed sequences share."""
    check_probability(dropout_p)
    window_left, window_right = checks.check_band(causal, window)
    scale, softcap = checks.check_numbers(scale, softcap)
    return Problem(
        q,
        k,
        v,
        sinks=checks.check_sinks(sinks, q),
        slopes=checks.check_slopes(alibi_slopes, samples, q),
        window_left=window_left,
        window_right=window_right,
        scale=scale,
        softcap=softcap,
        dropout_p=float(dropout_p),
    )


def _with_tables(p: Problem, rope: RopeTables, lengths: tuple[int, int]) -> Problem:
    if not isinstance(rope, RopeTables):
        raise TypeError(f"rope must be RopeTables(cos, sin), got {type(rope).__name__}.")
    cos, sin, interleaved = rope
    for length in lengths:
        check_tables(
            cos, sin, batch=p.q.shape[0], head_dim=p.q.shape[3], length=length, device=p.q.device
        )
    return p._replace(cos=cos, sin=sin, interleaved=interleaved)
