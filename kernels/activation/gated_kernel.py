"""`activation(gate) * up` and its gradients, in one Triton kernel."""

from collections.abc import Sequence

from torch import Tensor

from fusedformer.kernels.common.rowwise import (
    Matrix,
    RowShape,
    load_tile,
    matrix,
    row_tunable,
    tile_rows,
)
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import ceil_div, launch, power_of_two
from fusedformer.kernels.tiles import Tiles

TILES = row_tunable("swiglu", lambda _, shape: Tiles(2048 // shape.width, shape.width, 8, 1))


def launch_gated(
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    gate_first: bool,
    product: Tensor | None,
    grad_product: Tensor | None = None,
    gradients: Sequence[Tensor] = (),
) -> None:
    """Fill `product` or, from `grad_product`, the `gradients` of the inputs.

    Without `up`, `gate` holds both halves, and so does its gradient. The results are dense.
    """
    width, gate_start, up_start = gate.shape[-1], 0, 0
    count = gate.numel() // width
    if up is None:
        width //= 2
        gate_start, up_start = (0, width) if gate_first else (width, 0)
    inputs = 2 if grad_product is None else 3
    shape = RowShape(min(power_of_two(width), 256), inputs * gate.element_size())
    tiles = TILES.tiles(architecture(gate.device), shape)
    gate_rows = matrix(gate)
    launch(
        gated_activation,
        (ceil_div(count, tiles.rows) * ceil_div(width, tiles.columns),),
        gate.device,
        gate_rows,
        gate_rows if up is None else matrix(up),
        product,
        None if grad_product is None else matrix(grad_product),
        gradients[0] if gradients else None,
        gradients[-1] if gradients else None,
        count,
        ACTIVATION=activation,
        WIDTH=width,
        GATE_START=gate_start,
        UP_START=up_start,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        warps=tiles.warps,
    )


@triton.jit(do_not_specialize=["count"])
def gated_activation(
    gate: Matrix,
    up: Matrix,
    product: tl.tensor | None,
    grad_product: Matrix | None,
    grad_gate: tl.tensor | None,
    grad_up: tl.tensor | None,
    count: int,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_START: tl.constexpr,
    UP_START: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of the product, or of both gradients."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tile_rows(tl.program_id(0) // BLOCKS, ROWS)
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    x = load_tile(gate, rows, GATE_START + columns, inside)
    y = load_tile(up, rows, UP_START + columns, inside)
    passed, slope = _activate(x, ACTIVATION)
    if product is not None:
        tl.store(product + rows * WIDTH + columns, passed * y, inside)
    if grad_product is not None:
        incoming = load_tile(grad_product, rows, columns, inside)
        places = rows * (WIDTH + GATE_START + UP_START) + columns
        tl.store(grad_gate + GATE_START + places, incoming * y * slope, inside)
        tl.store(grad_up + UP_START + places, incoming * passed, inside)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation of `x`, and its derivative. Each is `x` times a share from 0 to 1."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        rise = share * (1.0 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        share = tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        rise = share * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    if ACTIVATION == "relu":
        passed, slope = tl.where(x <= 0.0, 0.0, x), tl.where(x <= 0.0, 0.0, 1.0)
    else:
        passed, slope = x * share, share + x * rise
    return passed, slope
