"""Attention as a differentiable op."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.launch_backward import allocate_backward, run_backward
from fusedformer.kernels.attention.launch_forward import allocate_forward, run_forward
from fusedformer.kernels.attention.naive import naive
from fusedformer.kernels.attention.plain_inputs import with_plain_inputs
from fusedformer.kernels.attention.problem import DIFFERENTIABLE, SCHEMA, TENSORS, Problem
from fusedformer.kernels.runtime.op import differentiable, is_traced, naive_gradients, opaque
from fusedformer.kernels.runtime.plans.cache import planned

_FIELDS = len(Problem._fields)


_backward_op = opaque(
    "attention_backward",
    lambda *args: run_backward(Problem(*args[:_FIELDS]), *args[_FIELDS:]),
    lambda *args: allocate_backward(Problem(*args[:_FIELDS]), *args[-2:]),
    f"({SCHEMA}, Tensor out, Tensor lse, Tensor saved, Tensor d_out, Tensor? d_lse, "
    "bool needs_bias, bool needs_sinks) -> Tensor[]",
)


_run_backward = planned(lambda *args: run_backward(Problem(*args[:_FIELDS]), *args[_FIELDS:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:TENSORS], *output)
    ctx.settings = inputs[TENSORS:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *tensors, out, lse, saved = ctx.saved_tensors
    arguments = (*tensors, *ctx.settings)
    if d_out is None:
        d_out = torch.zeros_like(out)
    gradients: list[Tensor | None]
    if torch.is_grad_enabled():
        plain = with_plain_inputs(Problem(*arguments))
        gradients = naive_gradients(
            lambda *inputs: naive(Problem(*inputs, *plain[DIFFERENTIABLE:]), d_lse is not None),
            arguments[:DIFFERENTIABLE],
            (d_out, d_lse),
        )
    else:
        needs_bias, needs_sinks = ctx.needs_input_grad[3:DIFFERENTIABLE]
        extras = (out, lse, saved, d_out, d_lse, needs_bias, needs_sinks)
        if is_traced(d_out) or is_traced(out):
            found = _backward_op(*arguments, *extras)
        else:
            found = _run_backward(*arguments, *extras, not (needs_bias or needs_sinks))
        gradients = [*found[:3], found[3] if needs_bias else None]
        gradients.append(found[-1] if needs_sinks else None)
    return (*gradients, *[None] * (_FIELDS - DIFFERENTIABLE))


# The fields of a `Problem` -> (output, log-sum-exp, saved statistics)
attention_op = differentiable(
    "attention",
    lambda *args: run_forward(Problem(*args)),
    lambda *args: allocate_forward(Problem(*args)),
    _save,
    _backward,
    f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
