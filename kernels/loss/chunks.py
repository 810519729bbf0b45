"""The projection and its loss, a chunk of rows at a time.

Each chunk's logits are turned into their own gradient in place and multiplied out at once. That
takes three matrix products, as the naive path does, and one chunk's worth of memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import dense
from fusedformer.kernels.loss import unfused
from fusedformer.kernels.loss.objective import Objective
from fusedformer.kernels.loss.softmax import launch_softmax_loss
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.launch import ceil_div

_KERNEL_CHUNK_BYTES = 256 * 2**20
_PYTORCH_CHUNK_BYTES = 16 * 2**20
_ROW_ALIGNMENT = 64
_MOST_ROUNDED_CHUNKS = 12


def most_rows(weight: Tensor, objective: Objective) -> int:
    """How many rows of logits may be held at once."""
    if objective.chunk_rows:
        return objective.chunk_rows
    # Every chunk reads and writes the weight's whole gradient, so a larger one gets larger chunks.
    least = _KERNEL_CHUNK_BYTES if uses_kernels(weight) else _PYTORCH_CHUNK_BYTES
    budget = max(least, 3 * weight.numel() // 2)
    return max(budget // (weight.shape[0] * objective.dtype.itemsize) // 128, 1) * 128


def _rows_per_chunk(count: int, weight: Tensor, objective: Objective) -> int:
    """Split `count` rows into a few large, even chunks."""
    most = most_rows(weight, objective)
    even = ceil_div(count, ceil_div(count, most))
    return min(ceil_div(even, 128) * 128, most, count)


def sum_dtype(hidden: Tensor) -> torch.dtype:
    """What losses and gradients are summed in."""
    return torch.float64 if hidden.dtype == torch.float64 else torch.float32


def may_sum_in_bf16(count: int, weight: Tensor, objective: Objective) -> bool:
    """Whether to sum the gradient of a large bf16 weight over `count` rows in its own dtype.

    In fp32 it would be the loss's largest tensor. But each chunk rounds the sum once more, and a
    dozen of them double its error.
    """
    is_large = 4 * weight.numel() > _KERNEL_CHUNK_BYTES
    if not (is_large and weight.dtype == objective.dtype == torch.bfloat16):
        return False
    return count <= _MOST_ROUNDED_CHUNKS * most_rows(weight, objective)


def empty_gradients(
    hidden: Tensor, weight: Tensor, wanted: Sequence[bool], objective: Objective
) -> list[Tensor | None]:
    """Room for each `wanted` gradient, of the hidden states, the weight and the bias."""
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    wide = sum_dtype(hidden)
    narrow = torch.bfloat16 if objective.sums_in_bf16 else wide
    return [
        hidden.new_empty(shape, dtype=dtype) if want else None
        for shape, dtype, want in zip(shapes, (narrow, narrow, wide), wanted, strict=True)
    ]


def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    objective: Objective,
    gradients: Sequence[Tensor | None],
    row_scales: Tensor | None = None,
) -> Tensor:
    """Return each row's loss, and fill the `empty_gradients` of their sum.

    `hidden` is `[rows, D]` and `target` a dense `[rows]`. The gradients come out multiplied by
    `gradient_scale`, and lack the factor `logit_scale`. `row_scales` weight the rows in that sum.
    They and `class_weight` are dense and within [-1, 1].
    """
    grad_hidden, grad_weight, grad_bias = gradients
    dtype, count, classes = objective.dtype, hidden.shape[0], weight.shape[0]
    softmax_loss = launch_softmax_loss if uses_kernels(hidden) else unfused.softmax_loss
    step = _rows_per_chunk(count, weight, objective)
    weight, bias = weight.to(dtype), dense(bias)
    losses = hidden.new_empty(count, dtype=sum_dtype(hidden))
    # Aligned rows keep cuBLAS on its fast kernels for vocabularies such as 50,257.
    stride = ceil_div(classes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT if uses_kernels(hidden) else classes
    buffer = hidden.new_empty((step, stride), dtype=dtype)

    # Counting chunks, not rows, lets one launch plan serve any number of rows that needs as many.
    for chunk in range(ceil_div(count, step)):
        rows = slice(chunk * step, (chunk + 1) * step)
        states = hidden[rows].to(dtype)
        logits = buffer[: states.shape[0], :classes]
        # Autocast leaves products with `out=` alone.
        torch.mm(states, weight.t(), out=logits)
        softmax_loss(
            logits,
            bias,
            class_weight,
            target[rows],
            losses[rows],
            None if row_scales is None else row_scales[rows],
            objective,
            any(gradient is not None for gradient in gradients),
        )
        if grad_hidden is not None:
            _multiply_into(grad_hidden[rows], logits, weight, add=False)
        if grad_weight is not None:
            _multiply_into(grad_weight, logits.t(), states, add=chunk > 0)
        if grad_bias is not None and chunk == 0:
            torch.sum(logits, 0, dtype=grad_bias.dtype, out=grad_bias)
        elif grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return losses


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Set `out` to `a @ b`, or `add` that, with no rounding but that to the dtype of `out`."""
    if not (a.is_cuda or a.is_meta):  # Only cuBLAS takes 16-bit operands with an fp32 result.
        a, b = a.to(out.dtype), b.to(out.dtype)
    widen: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    # A meta tensor has nothing to add to, and PyTorch 2.11 fails on the widening addmm of one.
    if add and not out.is_meta:
        torch.addmm(out, a, b, **widen, out=out)
    else:
        torch.mm(a, b, **widen, out=out)
