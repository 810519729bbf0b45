"""Choosing between two fp32 tiles by a comparison of integers, in two instructions per element.

Given `tl.where(a >= b, x, y)`, LLVM gathers the comparisons into a vector of bits and takes it
apart again, at one or two more instructions per element. It cannot see into inline PTX.
"""

from fusedformer.kernels.runtime.language import tl, triton


@triton.constexpr_function
def _is_interpreted(value: tl.tensor) -> bool:
    return hasattr(value.handle, "data")


@triton.constexpr_function
def _ptx(comparison: str) -> str:
    return f"{{ .reg .pred p; setp.{comparison}.s32 p, $1, $2; selp.f32 $0, $3, $4, p; }}"


@triton.jit
def _select(a: tl.tensor, b: tl.tensor, x: tl.tensor, y: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,r,r,f,f", [a, b, x, y], tl.float32, True, 1)


@triton.jit
def where_at_least(a: tl.tensor, b: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x` where the int32 `a >= b`, else `y`."""
    if _is_interpreted(a):
        chosen = tl.where(a >= b, x, y)
    else:
        chosen = _select(a, b, x, y, _ptx("ge"))
    return chosen


@triton.jit
def where_nonzero(a: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x` where the int32 `a != 0`, else `y`."""
    if _is_interpreted(a):
        chosen = tl.where(a != 0, x, y)
    else:
        chosen = _select(a, 0, x, y, _ptx("ne"))
    return chosen
