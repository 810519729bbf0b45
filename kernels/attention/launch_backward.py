"""The backward pass: allocate, choose between one kernel and two, launch."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.attention import heuristics
from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.loads import ABSENT, Operand, tensor_ref
from fusedformer.kernels.attention.hopper import selection as hopper
from fusedformer.kernels.attention.kernel_call import (
    KernelCall,
    broadcast,
    empty_like_heads,
    operand,
)
from fusedformer.kernels.attention.portable.backward import (
    attention_backward_keys,
    attention_backward_queries,
)
from fusedformer.kernels.attention.portable.bias_gradient import attention_backward_bias
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.strided import strided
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
    dq, dk, dv = gradients[:3]
    if d_out.stride(3) != 1:
        # Each of its tiles is read many times, and these would be read element by element.
        d_out = d_out.contiguous()
    one_tile = heuristics.fits_one_tile(call.architecture, call.variant)

    whole_bias, summed_bias = None, None
    if needs_bias:
        d_bias = gradients[3]
        if d_bias.shape != (*lse.shape, call.k_rows):
            summed_bias = d_bias
        else:
            skips = call.variant.banded or problem.kv_lengths is not None
            skips = skips or call.runs(call.max_seqlen_k) == "block_mask"
            whole_bias = strided(d_bias.zero_() if skips and not one_tile else d_bias)
    delta = None
    if not one_tile or summed_bias is not None or needs_sinks:
        delta = torch.empty_like(lse)
    buffers = RowBuffers(saved, None if d_lse is None else d_lse.contiguous(), delta)

    incoming = operand(d_out)
    dq_target = Operand(tensor_ref(dq), call.angles)
    targets = (Operand(tensor_ref(dk), call.angles), operand(dv))
    q = call.q
    if one_tile:
        _keys_pass(call, (q, call.k, call.v, incoming, dq_target, *targets, whole_bias, buffers))
    elif not hopper.try_backward(call, out, d_out, buffers, gradients):
        rotated_q = ABSENT if call.angles is None else operand(torch.empty_like(dq))
        inputs = (q, call.k, call.v, operand(out), incoming)
        _queries_pass(call, (*inputs, dq_target, rotated_q, whole_bias, buffers))
        q = q if rotated_q is ABSENT else rotated_q
        apart = [(targets[0], ABSENT), (ABSENT, targets[1])]
        for wanted in apart if heuristics.is_wide(call.variant) else [targets]:
            _keys_pass(call, (q, call.k, call.v, incoming, ABSENT, *wanted, None, buffers))
    call.varlen_fill(dq, dk, dv)

    if summed_bias is not None:
        _bias_pass(call, (q, call.k, call.v, incoming), summed_bias, buffers)
    if needs_sinks and delta is not None:
        gradients[-1].copy_(_sinks_gradient(problem, lse, delta))
    return gradients


def _queries_pass(call: KernelCall, tensors: tuple[object, ...]) -> None:
    tiles = heuristics.BACKWARD_QUERIES.tiles(call.architecture, call.variant)
    count = ceil_div(call.max_seqlen_q, tiles.rows)
    call.launch(
        attention_backward_queries,
        (call.problem.samples * call.heads * count,),
        tiles,
        *(*tensors, call.batch, call.scoring, *call.sizes(count)),
        RUNS=call.runs(call.max_seqlen_k),
    )


def _keys_pass(call: KernelCall, tensors: tuple[object, ...]) -> None:
    if heuristics.fits_one_tile(call.architecture, call.variant):
        tiles = heuristics.BACKWARD_SHORT.tiles(call.architecture, call.variant)
        tiles, count, runs = tiles._replace(columns=call.variant.keys), 1, "single"
    else:
        tiles = heuristics.BACKWARD_KEYS.tiles(call.architecture, call.variant)
        count, runs = ceil_div(call.max_seqlen_k, tiles.columns), call.runs(call.max_seqlen_q)
    call.launch(
        attention_backward_keys,
        (call.problem.samples * call.kv_heads * count,),
        tiles,
        *(*tensors, call.batch, call.scoring, *call.sizes(count)),
        RUNS=runs,
    )


def _bias_pass(
    call: KernelCall, inputs: tuple[Operand, ...], d_bias: Tensor, buffers: RowBuffers
) -> None:
    tiles = heuristics.BACKWARD_BIAS.tiles(call.architecture, call.variant)
    full = (call.problem.samples, call.heads, call.q_rows, call.k_rows)
    if 0 in full:
        d_bias.zero_()
        return
    target = d_bias
    if d_bias.shape[2:] != full[2:]:
        # A bias that is one row or column has too few tiles to fill the GPU. Keeping samples and
        # heads apart gives more programs, and still takes only linear memory.
        target = d_bias.new_empty((*full[:2], *d_bias.shape[2:]), dtype=torch.float32)
    counts = (*full[:2], ceil_div(call.q_rows, tiles.rows), ceil_div(call.k_rows, tiles.columns))
    summed = [own != size for own, size in zip(target.shape, full, strict=True)]
    steps = math.prod(count for count, is_summed in zip(counts, summed, strict=True) if is_summed)
    call.launch(
        attention_backward_bias,
        (math.prod(counts) // steps,),
        tiles,
        *(*inputs, broadcast(target), buffers, call.batch, call.scoring),
        *(full[0], call.q_rows, call.k_rows, call.problem.offset, steps),
        **dict(zip(("SUM_SAMPLES", "SUM_HEADS", "SUM_QUERIES", "SUM_KEYS"), summed, strict=True)),
    )
    if target is not d_bias:
        d_bias.copy_(target.sum_to_size(d_bias.shape))


def _sinks_gradient(problem: Problem, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key without a value, so the gradient of its score is `-probability * delta`."""
    assert problem.sinks is not None
    terms = (problem.sinks[:, None] - lse).exp_().mul_(delta)
    counted = lse != -torch.inf
    if problem.cu_seqlens_q is not None:
        rows = torch.arange(lse.shape[2], device=lse.device)
        counted &= (rows >= problem.cu_seqlens_q[0]) & (rows < problem.cu_seqlens_q[-1])
    return -terms.where(counted, 0.0).sum((0, 2))
