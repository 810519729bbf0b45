"""The public attention functions: signatures and their documentation."""

from torch import Tensor

from fusedformer.kernels.attention.checks import Alignment, BlindRows, Window
from fusedformer.kernels.attention.dispatch import solve
from fusedformer.kernels.attention.masks import PreparedMask
from fusedformer.kernels.attention.normalize import padded_problem, varlen_problem
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.plans.cache import planned


@planned
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | PreparedMask | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    q_offset: int | Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blind_rows: BlindRows = "zeros",
    deterministic: bool = False,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, of shape `[B, H, Lq, Dv]`, without the score matrix.

    A key is visible only if `mask`, `causal`, `window` and `kv_lengths` all allow it.

    Args:
        q: `[B, H, Lq, D]`, with any strides.
        k: `[B, Hkv, Lk, D]`. Query head `h` reads key head `h // (H // Hkv)`.
        v: `[B, Hkv, Lk, Dv]`.
        mask: Bool, True where visible; broadcasts to `[B, H, Lq, Lk]`. Or a `prepare_mask` result.
        causal: Hide the keys after each query's position.
        scale: By default `D**-0.5`.
        dropout_p: Dropout on the probabilities, whatever the training mode.
        rope: Rotate `q` and `k` at their positions first.
        q_offset: Query `i` is at position `q_offset + i`, key `j` at `j`. An int or `[B]`.
        kv_lengths: `[B]`. Keys and values past it are never read.
        block_table: `[B, pages per sample]`, for a paged KV cache. Then `k` and `v` are
            `[pages, Hkv, page size, D]`, and key `j` lies in page `block_table[b, j // page size]`.
        window: `(left, right)` in keys, the query's own not counted; `None` is unbounded.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before the bias.
        bias: Added to the scores; broadcasts like `mask`, and may hold -inf.
        alibi_slopes: `[H]` or `[B, H]`. Adds `-slope * |query position - key position|`.
        sinks: `[H]`. One more logit in each softmax, with no value.
        blind_rows: What a row that sees nothing returns. `"mean"` is the mean of `v`, which
            filling the scores that `mask` hides with -1e9 gives.
        deterministic: Use only kernels whose gradients repeat bit for bit, as
            `torch.use_deterministic_algorithms(True)` does for all calls.
    """
    problem = padded_problem(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        scale=scale,
        dropout_p=dropout_p,
        rope=rope,
        q_offset=q_offset,
        kv_lengths=kv_lengths,
        block_table=block_table,
        window=window,
        softcap=softcap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        blind_rows=blind_rows,
        deterministic=deterministic,
    )
    return solve(problem)[0]


@planned
def attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | PreparedMask | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    q_offset: int | Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blind_rows: BlindRows = "zeros",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output of `attention`, and its fp32 log-sum-exp `[B, H, Lq]`. Both are differentiable."""
    problem = padded_problem(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        scale=scale,
        dropout_p=dropout_p,
        rope=rope,
        q_offset=q_offset,
        kv_lengths=kv_lengths,
        block_table=block_table,
        window=window,
        softcap=softcap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        blind_rows=blind_rows,
        deterministic=deterministic,
    )
    out, lse = solve(problem, with_lse=True)
    assert lse is not None
    return out, lse


@planned
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    align: Alignment | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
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
        kv_lengths: `[sequences]`. Only so many of each sequence's keys are used.
        block_table: `[sequences, pages per sequence]`, for a paged KV cache. Then `k` and `v` are
            `[pages, page size, Hkv, D]`, and `cu_seqlens_k` may be `None` if `kv_lengths` is given.
        align: Whether the first or the last query and key of a sequence share a position. Needed
            with `causal` or `window` if their counts differ.

    The other options are those of `attention`, with positions counted in each sequence.
    """
    problem = varlen_problem(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        causal=causal,
        align=align,
        scale=scale,
        dropout_p=dropout_p,
        rope=rope,
        kv_lengths=kv_lengths,
        block_table=block_table,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        deterministic=deterministic,
    )
    return solve(problem)[0].squeeze(0).transpose(0, 1)


@planned
def varlen_attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    align: Alignment | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rope: RopeTables | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output of `varlen_attention`, and its fp32 log-sum-exp `[H, query tokens]`."""
    problem = varlen_problem(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        causal=causal,
        align=align,
        scale=scale,
        dropout_p=dropout_p,
        rope=rope,
        kv_lengths=kv_lengths,
        block_table=block_table,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        deterministic=deterministic,
    )
    out, lse = solve(problem, with_lse=True)
    assert lse is not None
    return out.squeeze(0).transpose(0, 1), lse.squeeze(0)
