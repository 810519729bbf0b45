"""Matrix products on the tensor cores, at the accuracy of the operands' dtype.

An fp32 value is exactly the sum of three bfloat16 values, and six of the nine cross products reach
fp32 accuracy. Triton's own `bf16x6` splits through the conversion unit, which has a fraction
of the throughput of the integer masks used here.
"""

from fusedformer.kernels.runtime.language import tl, triton


@triton.jit
def _upper_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _split(x: tl.tensor, TRANSPOSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # Rounding the first part gives the others random signs, so the dropped products cancel.
    high = (x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rest = x - high.to(tl.float32, bitcast=True)
    middle = rest.to(tl.int32, bitcast=True) & -0x10000
    low = (rest - middle.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    high, middle, low = _upper_half(high), _upper_half(middle), _upper_half(low)
    if TRANSPOSE:
        high, middle, low = tl.trans(high), tl.trans(middle), tl.trans(low)
    return high, middle, low


@triton.jit
def _product(
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor | None,
    TRANSPOSE_B: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    if PRECISION == "fp32":
        a_high, a_middle, a_low = _split(a, False)
        b_high, b_middle, b_low = _split(b, TRANSPOSE_B)
        # Tensor cores truncate as they add, so small terms go first, into a fresh accumulator.
        # Each part of `a` is used up in turn, which frees its registers.
        result = tl.dot(a_low, b_high)
        result = tl.dot(a_middle, b_middle, result)
        result = tl.dot(a_middle, b_high, result)
        result = tl.dot(a_high, b_low, result)
        result = tl.dot(a_high, b_middle, result)
        result = tl.dot(a_high, b_high, result)
        if acc is not None:
            result += acc
    else:
        if TRANSPOSE_B:
            b = tl.trans(b)
        result = tl.dot(a.to(b.dtype), b, acc, input_precision="tf32")
    return result


@triton.jit
def matmul_nt(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b.T`: the dot product of each row of `a` with each row of `b`."""
    return _product(a, b, None, True, PRECISION)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b`, with the weights rounded to the dtype of the rows."""
    return _product(a, b, acc, False, PRECISION)
