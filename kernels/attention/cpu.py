"""Attention where the kernels do not run, in memory that is linear in length.

PyTorch's fused op takes the calls that it can express. The others are cut into chunks of queries,
which the backward pass computes again.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedformer.kernels.attention import torch_sdpa
from fusedformer.kernels.attention.naive import naive
from fusedformer.kernels.attention.problem import DIFFERENTIABLE, Problem
from fusedformer.kernels.reference.rope import rope
from fusedformer.kernels.runtime.op import naive_gradients
from fusedformer.kernels.runtime.torch_compat import (
    in_forward_ad,
    in_functorch_transform,
    in_jit_trace,
)

Result = tuple[Tensor, Tensor | None]

CHUNK_SCORES = 1 << 21  # A chunk holds about this many scores or mask values.
_FEWEST_ROWS = 64
_BAND_ROWS = 256  # A chunk skips the keys outside its band, so short chunks do less work.
# A row whose whole bias is below this loses its scores to rounding in the log-sum-exp, from which
# the fused op's backward pass rebuilds the probabilities.
_SWAMPING_BIAS = -1e3


def attend(p: Problem, with_lse: bool) -> Result:
    """The output of `p`, and its log-sum-exp at least if that is asked for."""
    if in_forward_ad() or in_functorch_transform() or not (p.q.numel() and p.k.numel()):
        return naive(p, with_lse)
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
        return _padded(p, with_lse)
    if not _has_values(p.cu_seqlens_q):
        return naive(p, with_lse)
    return _varlen(p, p.cu_seqlens_q.tolist(), p.cu_seqlens_k.tolist(), with_lse)


def _has_values(tensor: Tensor) -> bool:
    """Whether the host may read `tensor`."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return plain and not torch.compiler.is_compiling() and not in_jit_trace()


def _trains(p: Problem) -> bool:
    inputs: tuple[Any, ...] = p[:DIFFERENTIABLE]
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _padded(p: Problem, with_lse: bool) -> Result:
    p = _simplified(_rotated(p))
    fuses = not with_lse and _fuses(p)
    solve: Callable[[Problem], Result] = _fused if fuses else partial(naive, with_lse=with_lse)
    fitting = _rows_that_fit(p, fuses)
    if fitting is None:
        return solve(p)
    rows = min(fitting, _BAND_ROWS) if p.banded and p.offsets is None else fitting
    if rows >= p.q.shape[2]:
        return solve(p)
    if _trains(p) and fitting < p.q.shape[2]:
        solve = partial(checkpoint, solve, use_reentrant=False)
    pieces = enumerate(p.q.split(rows, dim=2))
    results: list[Any] = [solve(_chunk(p, q, index * rows)) for index, q in pieces]
    out = torch.cat([out for out, _ in results], dim=2)
    return out, torch.cat([lse for _, lse in results], dim=2) if with_lse else None


def _rotated(p: Problem) -> Problem:
    if p.cos is None or p.sin is None:
        return p
    positions = torch.arange(p.offset, p.offset + p.q.shape[2], device=p.q.device)
    if p.offsets is not None:
        positions = positions + p.offsets[:, None]
    return p._replace(
        q=rope(p.q, p.cos, p.sin, interleaved=p.interleaved, positions=positions),
        k=rope(p.k, p.cos, p.sin, interleaved=p.interleaved),
        cos=None,
        sin=None,
        interleaved=False,
    )


def _simplified(p: Problem) -> Problem:
    """`p` without the options that change nothing here, or the keys past every sample's end."""
    if p.deterministic:
        p = p._replace(deterministic=False)
    if p.kv_lengths is not None and _has_values(p.kv_lengths):
        shortest, longest = map(int, p.kv_lengths.aminmax())
        if longest > 0:
            p = _with_keys(p, 0, longest)
        if shortest == longest > 0:
            p = p._replace(kv_lengths=None)
    if p.average_masked_rows and p.mask is not None and _has_values(p.mask):
        p = p._replace(average_masked_rows=not p.mask.any(-1).all())
    if p.window_right is not None and p.offsets is None and not torch.compiler.is_compiling():
        if p.offset + p.window_right >= p.k.shape[2] - 1:  # As in decoding.
            p = p._replace(window_right=None)
    return p


def _rows_that_fit(p: Problem, fuses: bool) -> int | None:
    """How many queries' scores or mask values may be held at a time; None for all."""
    batch, heads, _, _ = p.q.shape
    per_row = batch * heads * p.k.shape[2]
    if fuses:
        if not torch_sdpa.builds_square_mask(p):
            return None
        by_head = any(x is not None and x.shape[1] > 1 for x in (p.mask, p.bias, p.slopes))
        per_row = per_row if by_head else per_row // heads
    if torch.compiler.is_compiling():  # A loop would need a graph for each length.
        return None
    return max(CHUNK_SCORES // per_row, _FEWEST_ROWS)


def _fuses(p: Problem) -> bool:
    """Whether PyTorch has a kernel for `p` that never forms the scores."""
    if p.dropout_p or not torch_sdpa.accepts(p) or p.q.shape[3] != p.v.shape[3]:
        return False
    if not p.q.is_cpu and torch_sdpa.needs_mask(p):  # Elsewhere a fully masked row may give NaN.
        return False
    if p.bias is None or not _trains(p):
        return True
    return not p.bias.requires_grad and _has_values(p.bias) and not _may_swamp(p, p.bias)


def _may_swamp(p: Problem, bias: Tensor) -> bool:
    if p.mask is not None or p.banded or p.kv_lengths is not None:  # Any key may be a row's last.
        return bool(((bias < _SWAMPING_BIAS) & ~bias.isneginf()).any())
    highest = bias.amax(-1)
    return bool(((highest < _SWAMPING_BIAS) & ~highest.isneginf()).any())


def _chunk(p: Problem, q: Tensor, first: int) -> Problem:
    """The problem of the queries `q`, which start at row `first`, and of the keys they can see."""
    rows, offset = q.shape[2], p.offset + first
    p = _narrowed(p, 2, first, first + rows)._replace(q=q)
    if p.offsets is not None:
        return p._replace(offsets=p.offsets + first)
    k_len = p.k.shape[2]
    stop = k_len if p.window_right is None else offset + rows + p.window_right
    start = 0 if p.window_left is None else offset - p.window_left
    stop = min(max(stop, 1), k_len)
    start = min(max(start, 0), stop - 1)
    return _with_keys(p._replace(offset=offset), start, stop)


def _with_keys(p: Problem, start: int, stop: int) -> Problem:
    """`p` with only these keys, numbered from 0."""
    if stop - start == p.k.shape[2]:
        return p
    return _narrowed(p, 3, start, stop)._replace(
        k=p.k[:, :, start:stop],
        v=p.v[:, :, start:stop],
        offset=p.offset - start,
        kv_lengths=None if p.kv_lengths is None else (p.kv_lengths - start).clamp(0, stop - start),
    )


def _narrowed(p: Problem, axis: int, start: int, stop: int) -> Problem:
    mask, bias = (
        x if x is None or x.shape[axis] == 1 else x.narrow(axis, start, stop - start)
        for x in (p.mask, p.bias)
    )
    return p._replace(mask=mask, bias=bias)


def _fused(p: Problem) -> Result:
    if not p.q.stride(3) == p.k.stride(3) == p.v.stride(3) == 1:
        p = p._replace(q=p.q.contiguous(), k=p.k.contiguous(), v=p.v.contiguous())
    out = torch_sdpa.attend(p)
    if out.requires_grad and _has_values(out):
        out = _WithSecondDerivative.apply(out, *p)
    return out, None


class _WithSecondDerivative(torch.autograd.Function):
    """Passes on the fused op's output, and takes the formula when a gradient needs a graph."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *fields: Any) -> Tensor:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in fields))
        ctx.settings = [None if isinstance(x, Tensor) else x for x in fields]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        nothing = (None,) * len(ctx.settings)
        if not torch.is_grad_enabled():
            return gradient, *nothing
        pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
        fields = [setting if tensor is None else tensor for tensor, setting in pairs]

        def formula(*qkv: Any) -> Tensor:
            return naive(Problem(*qkv, *fields[3:]), with_lse=False)[0]

        return None, *naive_gradients(formula, fields[:3], [gradient]), *nothing[3:]


def _varlen(p: Problem, q_bounds: list[int], k_bounds: list[int], with_lse: bool) -> Result:
    """Solve the sequences of each pair of lengths as one batch, so that nothing is padded."""
    k_lengths = None if p.kv_lengths is None else p.kv_lengths.tolist()
    batches: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index in range(p.samples):
        q_len = q_bounds[index + 1] - q_bounds[index]
        k_len = k_bounds[index + 1] - k_bounds[index] if k_lengths is None else k_lengths[index]
        if q_len:
            batches[q_len, k_len].append(index)
    if not batches:
        return naive(p, with_lse)

    q_rows = [_token_rows(q_bounds, members, n, p.q) for (n, _), members in batches.items()]
    k_rows = [_token_rows(k_bounds, members, n, p.q) for (_, n), members in batches.items()]
    inputs = zip(_gather(p.q, q_rows), _gather(p.k, k_rows), _gather(p.v, k_rows), strict=True)
    results = [
        attend(_as_batch(p, members, *qkv), with_lse)
        for members, qkv in zip(batches.values(), inputs, strict=True)
    ]
    out = _scatter([out for out, _ in results], q_rows, p.q.shape[2], 0.0)
    if not with_lse:
        return out, None
    return out, _scatter([lse for _, lse in results], q_rows, p.q.shape[2], -torch.inf)


def _token_rows(bounds: list[int], members: list[int], length: int, like: Tensor) -> Tensor:
    """`[members, length]`: where these sequences' tokens are."""
    starts = torch.tensor([bounds[index] for index in members], device=like.device)
    return starts[:, None] + torch.arange(length, device=like.device)


def _gather(packed: Tensor, batches: list[Tensor]) -> list[Tensor]:
    """A `[members, H, length, D]` for each batch of rows, with one gather for all."""
    tokens = packed[0].transpose(0, 1).index_select(0, torch.cat([b.flatten() for b in batches]))
    parts = tokens.split([rows.numel() for rows in batches])
    return [
        x.unflatten(0, rows.shape).transpose(1, 2) for x, rows in zip(parts, batches, strict=True)
    ]


def _scatter(results: list[Any], batches: list[Tensor], tokens: int, unused: float) -> Tensor:
    """The reverse of `_gather`. Tokens of no sequence get the value `unused`."""
    values = torch.cat([x.transpose(1, 2).flatten(0, 1) for x in results])
    packed = values.new_full((tokens, *values.shape[1:]), unused)
    rows = torch.cat([rows.flatten() for rows in batches])
    return packed.index_copy_(0, rows, values).transpose(0, 1)[None]


def _as_batch(p: Problem, members: list[int], q: Tensor, k: Tensor, v: Tensor) -> Problem:
    by_sample = p.slopes is not None and p.slopes.shape[0] > 1
    return p._replace(
        q=q,
        k=k,
        v=v,
        slopes=p.slopes[members] if by_sample and p.slopes is not None else p.slopes,
        offset=k.shape[2] - q.shape[2] if p.align == "bottom_right" else 0,
        kv_lengths=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=0,
        max_seqlen_k=0,
        align=None,
    )
