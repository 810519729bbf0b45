"""The backward pass: allocate, choose between one kernel and two, launch."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.attention import heuristics, splits
from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.loads import ABSENT, Operand, operand
from fusedformer.kernels.attention.hopper import selection as hopper
from fusedformer.kernels.attention.kernel_call import KernelCall
from fusedformer.kernels.attention.layout import aligned, empty_like_heads
from fusedformer.kernels.attention.operands import Operands, operands_of
from fusedformer.kernels.attention.portable.backward import (
    attention_backward_keys,
    attention_backward_queries,
)
from fusedformer.kernels.attention.portable.bias_gradient import attention_backward_bias
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.strided import broadcast
from fusedformer.kernels.runtime.launch import ceil_div


def allocate_backward(problem: Problem, needs_bias: bool, needs_sinks: bool) -> list[Tensor]:
    """dQ, dK and dV, then the gradients of the bias and the sinks if they are needed."""
    gradients = [empty_like_heads(x, x.shape[3]) for x in problem[:3]]
    for tensor, needed in ((problem.bias, needs_bias), (problem.sinks, needs_sinks)):
        if needed and tensor is not None:
            gradients.append(tensor.new_empty(tensor.shape))
    return gradients


def _joined_gradients(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """If the inputs are the thirds of one projection's rows, gradients that are laid out alike.

    The backward pass of the split can then hand on the whole buffer, without a copy.
    """
    batch, heads, length, dim = q.shape
    width = heads * dim
    for index, x in enumerate((q, k, v)):
        third = x.storage_offset() == q.storage_offset() + index * width
        if not third or x.shape != q.shape or x.stride()[1:] != (dim, 3 * width, 1):
            return []
    return list(q.new_empty((batch, length, 3, heads, dim)).permute(2, 0, 3, 1, 4).unbind())


def run_backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    saved: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    needs_bias: bool,
    needs_sinks: bool,
    may_share: bool = False,
) -> list[Tensor]:
    """The gradients of `allocate_backward`. A registered op's results may not share memory."""
    call = KernelCall(problem)
    gradients = _joined_gradients(*problem[:3]) if may_share else []
    gradients = gradients or allocate_backward(problem, needs_bias, needs_sinks)
    if d_out.stride(3) != 1:
        # Each of its tiles is read many times, and these would be read element by element.
        d_out = d_out.contiguous()
    one_pass = heuristics.fits_one_tile(call.architecture, call.variant)
    d_bias = gradients[3] if needs_bias else None
    shares_delta = not one_pass or needs_sinks or (needs_bias and not _is_whole(call, gradients[3]))
    delta = torch.empty_like(lse) if shares_delta else None
    buffers = RowBuffers(saved, None if d_lse is None else d_lse.contiguous(), delta)

    if one_pass or not hopper.try_backward(call, out, d_out, buffers, gradients):
        _portable_passes(call, operands_of(call, d_out), buffers, out, gradients[:3], d_bias)
    call.varlen_fill(*gradients[:3])
    if needs_sinks and delta is not None:
        gradients[-1].copy_(_sinks_gradient(problem, lse, delta))
    return gradients


def _is_whole(call: KernelCall, d_bias: Tensor) -> bool:
    """Whether it has a value for each score, so that the passes can store it as they go."""
    return d_bias.shape == (*call.problem.q.shape[:3], call.k_rows)


def _portable_passes(
    call: KernelCall,
    inputs: Operands,
    buffers: RowBuffers,
    out: Tensor,
    gradients: list[Tensor],
    d_bias: Tensor | None,
) -> None:
    dq, dk, dv = gradients
    one_pass = heuristics.fits_one_tile(call.architecture, call.variant)
    bias_target = None
    if d_bias is not None and _is_whole(call, d_bias):
        bias_target = _whole_bias_target(call, d_bias, one_pass)
    if one_pass:
        _keys_pass(call, inputs, buffers, dq, dk, dv, bias_target)
    else:
        inputs = inputs._replace(q=_queries_pass(call, inputs, buffers, out, dq, bias_target))
        apart = [(dk, None), (None, dv)]
        for wanted in apart if heuristics.is_wide(call.variant) else [(dk, dv)]:
            _keys_pass(call, inputs, buffers, None, *wanted, None)
    if d_bias is not None:
        if bias_target is None:
            bias_target = _bias_pass(call, inputs, buffers, d_bias)
        if bias_target is not d_bias:
            d_bias.copy_(bias_target[..., : d_bias.shape[3]].sum_to_size(d_bias.shape))


def _whole_bias_target(call: KernelCall, d_bias: Tensor, one_pass: bool) -> Tensor:
    """`d_bias` or a tensor with aligned rows in its place, zeroed if tiles will be skipped."""
    if call.k_rows != aligned(call.k_rows):
        d_bias = d_bias.new_empty((*d_bias.shape[:3], aligned(call.k_rows)))
    p = call.problem
    skips = p.banded or p.kv_lengths is not None or call.runs(call.k_rows) == "block_mask"
    return d_bias.zero_() if skips and not one_pass else d_bias


def _queries_pass(
    call: KernelCall,
    inputs: Operands,
    buffers: RowBuffers,
    out: Tensor,
    dq: Tensor,
    d_bias: Tensor | None,
) -> Operand:
    """Fill `dq` and the deltas. Return q as the later passes read it, rotated once and for all."""
    tiles = heuristics.BACKWARD_QUERIES.tiles(call.architecture, call.variant)
    grid = call.grid_over_queries(tiles.rows)
    kv_splits = splits.of_keys(call, grid.programs)
    parts = splits.empty_parts(dq, kv_splits)
    rotated_q = ABSENT if inputs.q.angles is None else operand(torch.empty_like(dq))
    call.launch(
        attention_backward_queries,
        (grid.programs, kv_splits),
        tiles,
        *(*inputs, operand(out), operand(parts, call.angles), rotated_q, broadcast(d_bias)),
        *(buffers, call.batch, call.scoring, *grid.sizes),
        RUNS=call.runs(call.max_seqlen_k),
        SPLIT=kv_splits > 1,
        DISABLE_LICM=heuristics.fills_registers(call.architecture, call.variant, tiles),
    )
    splits.sum_parts(parts, dq)
    return inputs.q if rotated_q is ABSENT else rotated_q


def _keys_pass(
    call: KernelCall,
    inputs: Operands,
    buffers: RowBuffers,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    """Fill the gradients that are given. With `dq`, one tile must hold all the keys."""
    if dq is None:
        tiles = heuristics.BACKWARD_KEYS.tiles(call.architecture, call.variant)
        runs = call.runs(call.max_seqlen_q)
    else:
        tiles = heuristics.BACKWARD_SHORT.tiles(call.architecture, call.variant)
        tiles, runs = tiles._replace(columns=max(tiles.columns, call.variant.keys)), "single"
    grid = call.grid_over_keys(tiles.columns)
    head_splits, query_splits = splits.of_queries(call, grid.programs)
    count = head_splits * query_splits
    dk_parts, dv_parts = (None if x is None else splits.empty_parts(x, count) for x in (dk, dv))
    call.launch(
        attention_backward_keys,
        (grid.programs, head_splits, query_splits),
        tiles,
        *(*inputs, operand(dq, call.angles), operand(dk_parts, call.angles), operand(dv_parts)),
        *(broadcast(d_bias), buffers, call.batch, call.scoring, *grid.sizes),
        RUNS=runs,
        SPLIT=count > 1,
        DISABLE_LICM=heuristics.fills_registers(call.architecture, call.variant, tiles),
    )
    for parts, gradient in ((dk_parts, dk), (dv_parts, dv)):
        if parts is not None and gradient is not None:
            splits.sum_parts(parts, gradient)


def _bias_pass(call: KernelCall, inputs: Operands, buffers: RowBuffers, d_bias: Tensor) -> Tensor:
    """Fill `d_bias`, or return a tensor with aligned rows that sums to it."""
    tiles = heuristics.BACKWARD_BIAS.tiles(call.architecture, call.variant)
    full = (call.problem.samples, call.heads, call.q_rows, call.k_rows)
    if 0 in full:
        return d_bias.zero_()
    # A bias that is one row or column has too few tiles to fill the GPU. Keeping samples and heads
    # apart gives more programs, and still takes only linear memory.
    is_thin = d_bias.shape[2:] != full[2:]
    shape = (*full[:2], *d_bias.shape[2:]) if is_thin else tuple(d_bias.shape)
    summed = [own != size for own, size in zip(shape, full, strict=True)]
    shape = (*shape[:3], 1 if summed[3] else aligned(call.k_rows))
    target = d_bias
    if shape != d_bias.shape:
        target = d_bias.new_empty(shape, dtype=torch.float32 if is_thin else d_bias.dtype)
    counts = (*full[:2], ceil_div(call.q_rows, tiles.rows), ceil_div(call.k_rows, tiles.columns))
    steps = math.prod(count for count, is_summed in zip(counts, summed, strict=True) if is_summed)
    call.launch(
        attention_backward_bias,
        (math.prod(counts) // steps,),
        tiles,
        *(*inputs, broadcast(target), buffers, call.batch, call.scoring),
        *(full[0], call.q_rows, call.k_rows, call.problem.offset, steps),
        **dict(zip(("SUM_SAMPLES", "SUM_HEADS", "SUM_QUERIES", "SUM_KEYS"), summed, strict=True)),
    )
    return target


def _sinks_gradient(problem: Problem, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key without a value, so the gradient of its score is `-probability * delta`."""
    assert problem.sinks is not None
    terms = (problem.sinks[:, None] - lse).exp_().mul_(delta)
    counted = lse != -torch.inf
    if problem.cu_seqlens_q is not None:
        rows = torch.arange(lse.shape[2], device=lse.device)
        counted &= (rows >= problem.cu_seqlens_q[0]) & (rows < problem.cu_seqlens_q[-1])
    return -terms.where(counted, 0.0).sum((0, 2))
