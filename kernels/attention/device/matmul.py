"""Matrix products on the tensor cores, at the accuracy of the operands' dtype.

An fp32 value is exactly the sum of three bfloat16 values, and six of the nine cross products reach
fp32 accuracy. Triton's own `bf16x6` splits through the conversion unit, which has a fraction
of the throughput of the integer masks used here.

`PRECISION` is "half", "tf32" or "fp32", or "presplit" for fp32 tiles that are loaded as `Parts`.
"""

from typing import NamedTuple

from fusedformer.kernels.runtime.language import tl, triton


class Parts(NamedTuple):
    """An fp32 tile as three of bfloat16."""

    high: tl.tensor
    middle: tl.tensor
    low: tl.tensor


@triton.jit
def _upper_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def split(x: tl.tensor) -> Parts:
    # Rounding the first part gives the others random signs, so the dropped products cancel.
    high = (x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rest = x - high.to(tl.float32, bitcast=True)
    middle = rest.to(tl.int32, bitcast=True) & -0x10000
    low = (rest - middle.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return Parts(_upper_half(high), _upper_half(middle), _upper_half(low))


@triton.jit
def as_float32(tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The values of a loaded tile."""
    if PRECISION == "presplit":
        tile = tile.high.to(tl.float32) + (tile.middle.to(tl.float32) + tile.low.to(tl.float32))
    return tile.to(tl.float32)


@triton.jit
def _six_products(a: Parts, b: Parts) -> tl.tensor:
    # Tensor cores truncate as they add, so small terms go first, into a fresh accumulator. Each
    # part of `a` is used up in turn, which frees its registers.
    result = tl.dot(a.low, b.high)
    result = tl.dot(a.middle, b.middle, result)
    result = tl.dot(a.middle, b.high, result)
    result = tl.dot(a.high, b.low, result)
    result = tl.dot(a.high, b.middle, result)
    return tl.dot(a.high, b.high, result)


@triton.jit
def matmul_nt(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b.T` of two loaded tiles."""
    if PRECISION == "fp32":
        a, b = split(a), split(b)
    if PRECISION == "fp32" or PRECISION == "presplit":
        result = _six_products(a, Parts(tl.trans(b.high), tl.trans(b.middle), tl.trans(b.low)))
    else:
        result = tl.dot(a, tl.trans(b), input_precision="tf32")
    return result


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b`, with a computed `a` that is rounded to the dtype of the loaded tile `b`."""
    if PRECISION == "fp32":
        b = split(b)
    if PRECISION == "fp32" or PRECISION == "presplit":
        result = _six_products(split(a), b)
        if acc is not None:
            result += acc
    else:
        result = tl.dot(a.to(b.dtype), b, acc, input_precision="tf32")
    return result
