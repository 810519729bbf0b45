"""Loading one value per column of a score tile, inside a pipelined loop.

Triton 3.6 copies a `[1, n]` vector in the accumulator's layout, where every thread holds a quarter
of it: some sixty instructions per step. With at least as many elements as threads, the load keeps
its own layout and takes one. So load `repeated` indices, and `spread` the values over the tile.
Row vectors, and Gluon's tensors with their explicit layouts, pass through unchanged.
"""

from typing import Any

from fusedformer.kernels.runtime.language import tl, triton


@triton.constexpr_function
def _copies(vector: Any, tile: Any) -> int:
    if int(vector.shape[1]) == 1 or hasattr(tile, "layout"):
        return 1
    rows, columns = map(int, tile.shape)
    return min(max(256 // columns, 1), rows)


@triton.jit
def repeated(index: tl.tensor, tile: tl.tensor) -> tl.tensor:
    COPIES: tl.constexpr = _copies(index.type, tile.type)
    if COPIES > 1:
        index = tl.broadcast_to(index, (COPIES, tile.shape[1]))
    return index


@triton.jit
def spread(values: tl.tensor, tile: tl.tensor) -> tl.tensor:
    COPIES: tl.constexpr = _copies(values.type, tile.type)
    if COPIES > 1:
        stack = tl.broadcast_to(
            values[None, :, :], (tile.shape[0] // COPIES, COPIES, tile.shape[1])
        )
        values = tl.reshape(stack, tile.shape)
    return values
