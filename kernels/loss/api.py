"""`linear_cross_entropy` and `linear_smoothed_kl`."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.loss.autograd import loss_op, naive_loss, normalized
from fusedformer.kernels.loss.chunks import may_sum_in_bf16, most_rows, sum_dtype
from fusedformer.kernels.loss.objective import Objective
from fusedformer.kernels.runtime.arguments import (
    check_device,
    check_floating,
    check_indices,
    check_operand,
    check_supported,
    is_readable,
)
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.op import is_traced
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import (
    in_forward_ad,
    in_functorch_transform,
    in_jit_trace,
)


@planned
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float | None = None,
    softcap: float | None = None,
    z_loss: float | None = None,
    reduction: str = "mean",
    chunk_rows: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), target)`, one chunk of logits at a time.

    Args:
        hidden: `[..., D]`.
        weight: `[V, D]`, as in `nn.Linear`.
        target: `[...]` class indices. One outside the vocabulary raises on the CPU. On a GPU, where
            looking would stall, it makes the loss and the gradients NaN.
        bias: `[V]`.
        class_weight: `[V]`: what `F.cross_entropy` calls `weight`.
        ignore_index: Rows with this target do not count.
        label_smoothing: The share of each target that is spread over all classes, as in PyTorch.
        logit_scale: Multiplies the logits.
        softcap: Replaces the scaled logits by `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each row, weighted as its label is.
        reduction: `"mean"` over the rows that count, `"sum"`, or `"none"` for a loss per row.
        chunk_rows: How many rows of logits to hold at once. By default about 256 MiB of them on a
            GPU and 16 MiB elsewhere, or for a larger weight 1.5 bytes for each of its elements.

    Returns:
        The loss, in fp32 also for 16-bit inputs.
    """
    _check_smoothing("label_smoothing", label_smoothing)
    dtype = _check(hidden, weight, target, bias, ignore_index, reduction, chunk_rows)
    if class_weight is not None:
        _check_class_weight(class_weight, weight)
    objective = Objective(
        ignore_index,
        float(label_smoothing),
        False,
        dtype,
        chunk_rows or 0,
        _positive("logit_scale", logit_scale),
        _positive("softcap", softcap),
        _positive("z_loss", z_loss or None),
    )
    return _loss(hidden, weight, bias, class_weight, target, objective, reduction)


@planned
def linear_smoothed_kl(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    padding_idx: int,
    smoothing: float,
    reduction: str = "sum",
    chunk_rows: int | None = None,
) -> Tensor:
    """The Annotated Transformer's loss, fused with its projection as in `linear_cross_entropy`.

    It is the KL divergence from a target with `1 - smoothing` on the label, nothing on the class
    `padding_idx` and `smoothing / (V - 2)` on each of the others. Rows labelled `padding_idx` do
    not count, also not in the divisor of `reduction="mean"`.
    """
    _check_smoothing("smoothing", smoothing)
    dtype = _check(hidden, weight, target, bias, padding_idx, reduction, chunk_rows)
    classes = weight.shape[0]
    if not 0 <= padding_idx < classes:
        raise ValueError(
            f"padding_idx must be a class, 0 to {classes - 1}, got {padding_idx}. For targets "
            "without a padding class use linear_cross_entropy."
        )
    if smoothing > 0.0 and classes < 3:
        raise ValueError(
            f"smoothing needs a class besides the label and the padding, but weight has {classes} "
            "rows. Pass smoothing=0."
        )
    objective = Objective(padding_idx, float(smoothing), True, dtype, chunk_rows or 0)
    return _loss(hidden, weight, bias, None, target, objective, reduction)


def _loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    objective: Objective,
    reduction: str,
) -> Tensor:
    if not _runs_in_chunks(hidden, weight, objective):
        return naive_loss(hidden, weight, bias, class_weight, target, objective, reduction)
    largest_weight = None
    if class_weight is not None:
        class_weight, largest_weight = normalized(class_weight.to(sum_dtype(hidden)))
    early = reduction != "none" and torch.is_grad_enabled()
    wanted = [early and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    rows, labels = hidden.reshape(-1, hidden.shape[-1]), target.reshape(-1)
    # A graph's number of rows may be symbolic, or depend on the data.
    if not is_traced(rows) and may_sum_in_bf16(rows.shape[0], weight, objective):
        objective = objective._replace(sums_in_bf16=True)
    loss = loss_op(rows, weight, bias, class_weight, labels, reduction, wanted, *objective)[0]
    if largest_weight is not None and reduction != "mean":
        loss = loss * largest_weight
    return loss.view(target.shape) if reduction == "none" else loss


def _runs_in_chunks(hidden: Tensor, weight: Tensor, objective: Objective) -> bool:
    """The kernels always do; PyTorch if that saves memory and no transform has to see inside."""
    if not hidden.numel():
        return False
    if uses_kernels(hidden):
        check_supported("hidden", hidden)
        check_supported("weight", weight)
        return True
    if hidden.numel() // hidden.shape[-1] <= most_rows(weight, objective):
        return False
    if any(hasattr(x, "__tensor_flatten__") for x in (hidden, weight)):
        return False
    is_eager = not torch.compiler.is_compiling()
    return not (is_eager and (in_functorch_transform() or in_forward_ad() or in_jit_trace()))


def _positive(name: str, value: float | None) -> float | None:
    if value is not None and not 0.0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, or None for none, got {value}.")
    return None if value is None else float(value)


def _check_class_weight(class_weight: Tensor, weight: Tensor) -> None:
    check_operand("class_weight", class_weight, weight.shape[:1], weight.device)
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight gets no gradient, but requires one. Detach it.")


def _check_smoothing(name: str, value: float) -> None:
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {value}.")


def _check(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignored: int,
    reduction: str,
    chunk_rows: int | None,
) -> torch.dtype:
    """Raise on bad arguments, and return the dtype that `linear` would run in."""
    check_floating("hidden", hidden)
    check_floating("weight", weight)
    check_indices("target", target)
    device = hidden.device
    check_device("weight", weight, device)
    check_device("target", target, device)
    if weight.ndim != 2 or weight.shape[1:] != hidden.shape[-1:] or weight.shape[0] == 0:
        raise ValueError(
            "hidden must be [..., features] and weight [classes, features], as in nn.Linear, got "
            f"{list(hidden.shape)} and {list(weight.shape)}."
        )
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target must hold one class per row of hidden, shape {list(hidden.shape[:-1])}, "
            f"got {list(target.shape)}."
        )
    classes = weight.shape[0]
    if bias is not None:
        check_operand("bias", bias, (classes,), device)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be positive, or None to choose it, got {chunk_rows}.")
    if not uses_kernels(hidden) and is_readable(target):
        stray = target[((target < 0) | (target >= classes)) & (target != ignored)]
        if stray.numel():
            raise ValueError(
                f"target must hold classes 0 to {classes - 1}, or {ignored} for rows to ignore, "
                f"got {int(stray[0])}. Check the size of the vocabulary."
            )
    lower = autocast_dtype(hidden)
    if lower is not None and hidden.dtype != torch.float64:
        return lower
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None and operand.dtype != hidden.dtype:
            raise TypeError(
                f"{name} must have the dtype of hidden, {hidden.dtype}, got {operand.dtype}. "
                "Cast one of them, or use torch.autocast."
            )
    return hidden.dtype
