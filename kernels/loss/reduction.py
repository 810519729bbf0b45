"""The Triton kernels that sum the rows' losses, and scale the gradients to match."""

from collections.abc import Sequence

from torch import Tensor

from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch

_FLAT_BLOCK = 2048


def launch_reduce(
    losses: Tensor,
    class_weight: Tensor | None,
    target: Tensor,
    loss: Tensor,
    factor: Tensor,
    ignored: int,
    mean: bool,
) -> None:
    """Store the sum or mean of `losses`, and the `factor` that it gives each row's gradient."""
    launch(
        reduce_losses,
        (1,),
        losses.device,
        losses,
        class_weight,
        target,
        loss,
        factor,
        losses.numel(),
        CLASSES=None if class_weight is None else class_weight.shape[0],
        IGNORED=ignored,
        MEAN=mean,
        BLOCK=2 * _FLAT_BLOCK,
        warps=8,
    )


@triton.jit(do_not_specialize=["count"])
def reduce_losses(
    losses: tl.tensor,
    class_weight: tl.tensor | None,
    target: tl.tensor,
    loss: tl.tensor,
    factor: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    IGNORED: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up all the rows, in a fixed order."""
    total = tl.zeros((BLOCK,), tl.float32)
    weights = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        total += tl.load(losses + rows, rows < count, 0.0)
        if MEAN:
            label = tl.load(target + rows, rows < count, 0).to(tl.int64)
            counted = (rows < count) & (label != IGNORED)
            if class_weight is None:
                weights += tl.where(counted, 1.0, 0.0)
            else:
                known = counted & (label >= 0) & (label < CLASSES)
                weights += tl.load(class_weight + label, known, 0.0)
    if MEAN:
        # As in PyTorch, the mean of no rows is NaN and its gradients are zero.
        divisor = tl.sum(weights)
        tl.store(loss, tl.div_rn(tl.sum(total), divisor))
        one = tl.full((), 1.0, tl.float32)
        tl.store(factor, tl.div_rn(one, tl.where(divisor == 0.0, one, divisor)))
    else:
        tl.store(loss, tl.sum(total))
        tl.store(factor, 1.0)


def launch_scale(
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    upstream: Tensor,
    factor: Tensor,
    by: float,
) -> None:
    """Set each dense result to its source times the scalars `upstream`, `factor` and `by`."""
    sizes = tuple(source.numel() for source in sources)
    grid = (ceil_div(max(sizes), _FLAT_BLOCK),)
    arguments = (tuple(sources), tuple(results), sizes, upstream, factor, by, _FLAT_BLOCK)
    launch(scale_gradients, grid, upstream.device, *arguments)


@triton.jit
def scale_gradients(
    sources: tl.tuple,
    results: tl.tuple,
    sizes: tl.tuple,
    upstream: tl.tensor,
    factor: tl.tensor,
    by: float,
    BLOCK: tl.constexpr,
) -> None:
    """Scale and cast the same block of each tensor that is long enough to have it."""
    scale = tl.load(upstream).to(tl.float32) * tl.load(factor) * by
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for which in tl.static_range(len(sources)):
        inside = index < sizes[which]
        tl.store(
            results[which] + index, tl.load(sources[which] + index, inside, 0.0) * scale, inside
        )
