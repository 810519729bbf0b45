"""Elementary functions that Triton lacks."""

from fusedformer.kernels.runtime.language import tl, triton

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to a few fp32 ulps. Near 0 the exponential form cancels, so a series takes over."""
    square = x * x
    series = 62 / 2835 - square * (1382 / 155925)
    series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series)))
    return tl.where(square < 0.125, x * series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))
