"""The projection and its loss, a chunk of rows at a time.

Each chunk's logits are turned into their own gradient in place and multiplied out at once. That
takes three matrix products, as the naive path does, and one chunk's worth of memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.rowwise import dense
from fusedformer.kernels.loss.kernels import Smoothing, launch_softmax_loss
from fusedformer.kernels.runtime.launch import ceil_div

_SMALLEST_BUDGET = 256 * 2**20
_ROW_ALIGNMENT = 64


class Objective(NamedTuple):
    """Which loss to compute, and how."""

    ignored: int
    smoothing: float
    divergence: bool  # The smoothed KL divergence, as opposed to cross-entropy.
    dtype: torch.dtype  # What the matrix products run in.
    chunk_rows: int  # 0 chooses.


def gradient_scale(dtype: torch.dtype) -> float:
    """What `sweep` scales gradients by. In fp16 the probabilities of rare classes would vanish."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def rows_per_chunk(count: int, weight: Tensor, objective: Objective) -> int:
    """Split `count` rows into a few large, even chunks."""
    if objective.chunk_rows:
        return min(objective.chunk_rows, count)
    # Every chunk reads and writes the weight's whole gradient, so a larger one gets larger chunks.
    budget = max(_SMALLEST_BUDGET, 2 * weight.numel())
    most = max(budget // (weight.shape[0] * objective.dtype.itemsize) // 128, 1) * 128
    even = ceil_div(count, ceil_div(count, most))
    return min(ceil_div(even, 128) * 128, count)


def empty_gradients(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """fp32 room for each `wanted` gradient, of the hidden states, the weight and the bias."""
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    return [
        hidden.new_empty(shape, dtype=torch.float32) if want else None
        for shape, want in zip(shapes, wanted, strict=True)
    ]


def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    objective: Objective,
    gradients: Sequence[Tensor | None],
    row_scales: Tensor | None = None,
) -> Tensor:
    """Return each row's loss, and fill the `empty_gradients` of their sum.

    `hidden` is `[rows, D]` and `target` a dense `[rows]`. The gradients come out multiplied by
    `gradient_scale`. `row_scales`, each within [-1, 1], weight the rows in that sum.
    """
    grad_hidden, grad_weight, grad_bias = gradients
    dtype, count, classes = objective.dtype, hidden.shape[0], weight.shape[0]
    scale = gradient_scale(dtype) if any(g is not None for g in gradients) else None
    smoothing = _smoothing(objective, classes)
    step = rows_per_chunk(count, weight, objective)
    weight, bias = weight.to(dtype), dense(bias)
    losses = hidden.new_empty(count, dtype=torch.float32)
    # Aligned rows keep cuBLAS on its fast kernels for vocabularies such as 50,257.
    stride = ceil_div(classes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    buffer = hidden.new_empty((step, stride), dtype=dtype)

    for start in range(0, count, step):
        rows = slice(start, start + step)
        states = hidden[rows].to(dtype)
        logits = buffer[: states.shape[0], :classes]
        # Autocast leaves products with `out=` alone.
        torch.mm(states, weight.t(), out=logits)
        launch_softmax_loss(
            logits,
            bias,
            target[rows],
            losses[rows],
            None if row_scales is None else row_scales[rows],
            smoothing,
            objective.ignored,
            objective.divergence,
            scale,
        )
        if grad_hidden is not None:
            _multiply_into(grad_hidden[rows], logits, weight, add=False)
        if grad_weight is not None:
            _multiply_into(grad_weight, logits.t(), states, add=start > 0)
        if grad_bias is not None and start == 0:
            torch.sum(logits, 0, dtype=torch.float32, out=grad_bias)
        elif grad_bias is not None:
            grad_bias += logits.sum(0, dtype=torch.float32)
    return losses


def _smoothing(objective: Objective, classes: int) -> Smoothing:
    share = objective.smoothing
    if not objective.divergence:
        return Smoothing(1.0 - share + share / classes, share / classes, 0.0)
    on, off = 1.0 - share, share / max(classes - 2, 1)
    entropy = -sum(mass * math.log(each) for mass, each in ((on, on), (share, off)) if mass > 0.0)
    return Smoothing(on, off, -float(entropy))


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Set the fp32 `out` to `a @ b`, or `add` that, without rounding the product to 16 bits."""
    if a.is_cpu:  # Only cuBLAS takes 16-bit operands with an fp32 result.
        a, b = a.float(), b.float()
    widen: dict[str, Any] = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
    # A meta tensor has nothing to add to, and PyTorch 2.11 fails on the widening addmm of one.
    if add and not out.is_meta:
        torch.addmm(out, a, b, **widen, out=out)
    else:
        torch.mm(a, b, **widen, out=out)
