"""The arithmetic that Triton's interpreter gets wrong: bfloat16 and reduced-precision products."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

from fusedformer.kernels.runtime.language import tl

BFLOAT16_NAN = 0x7FFF

OPTIONS = dataclasses.replace(
    InterpreterOptions(),
    sanitize_overflow=False,  # Triples the cost of integer arithmetic, and reports nothing.
    allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
)


def _is_bfloat16(dtype: Any) -> bool:
    return bool(dtype.scalar.name == "bf16")


def bfloat16_bits(values: Any) -> NDArray[Any]:
    """Round to the nearest bfloat16, ties to even."""
    floats = np.array(values, dtype=np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16) % 2) >> 16
    return np.where(np.isnan(floats), BFLOAT16_NAN, rounded).astype(np.uint16)


def from_bfloat16_bits(bits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def to_tf32(values: NDArray[Any]) -> NDArray[Any]:
    return (np.array(values).view(np.uint32) >> 13 << 13).view(np.float32)


def _widen(handle: Any) -> Any:
    """The interpreter stores bfloat16 as raw bits, and would compute on them as integers."""
    if not _is_bfloat16(handle.dtype):
        return handle
    return TensorHandle(from_bfloat16_bits(handle.data), tl.float32)


def _narrow(values: Any) -> Any:
    return TensorHandle(bfloat16_bits(values), tl.bfloat16)


class RepairedBuilder(InterpreterBuilder):  # type: ignore[misc]
    """Computes as a GPU would."""

    def begin(self, name: str, arguments: tuple[Any, ...], programs: list[tuple[int, ...]]) -> None:
        """Called before each launch. A subclass may check it, and reorder `programs`."""

    def get_bf16(self, value: float) -> Any:
        return _narrow([value])

    def cast_impl(self, source: Any, target: Any) -> Any:
        source = _widen(source)
        return _narrow(source.data) if _is_bfloat16(target) else super().cast_impl(source, target)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        return self.cast_impl(source, target)

    def binary_op(self, left: Any, right: Any, op: Any) -> Any:
        result = super().binary_op(_widen(left), _widen(right), op)
        if result.data.dtype == bool:  # The stock one gives a comparison its operands' type.
            return TensorHandle(result.data, tl.int1)
        return _narrow(result.data) if _is_bfloat16(left.dtype) else result

    def unary_op(self, operand: Any, op: Any) -> Any:
        if _is_bfloat16(operand.dtype):
            return _narrow(op(_widen(operand).data))
        return super().unary_op(operand, op)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        result = _widen(x).data.astype(np.float64) * _widen(y).data + _widen(z).data
        return self.cast_impl(TensorHandle(result, tl.float64), z.dtype)

    # A GPU's plain maximum and minimum drop a NaN operand, where NumPy's keep it.
    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
        left, right = _widen(a).data, _widen(b).data
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            left, right = to_tf32(left), to_tf32(right)
        # Summing in float64 makes the result independent of which operand is the transposed one.
        product = left.astype(np.float64) @ right.astype(np.float64) + total.data
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)
