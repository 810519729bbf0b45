"""Which calls the Hopper kernels can take, and whether the tile table gives them any."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.softmax import SoftmaxStats
from fusedformer.kernels.attention.heuristics import SHORT
from fusedformer.kernels.attention.hopper.tma import tma_accepts
from fusedformer.kernels.attention.kernel_call import KernelCall
from fusedformer.kernels.tiles import Tiles, Tunable

ARCHITECTURE = 90

# The entry that leaves a call to the portable kernels, which have entries of their own.
PORTABLE = Tiles(1, 1, 1, 1)

_MOST_QUERIES = 2**27  # Over all samples and heads: TMA's coordinates have 32 bits.

# The fields of a `Problem` that each pass honours. With any other, the portable kernels run.
_BACKWARD_FEATURES = frozenset(
    {
        "scale",
        "offset",
        "window_left",
        "window_right",
        "mask_bits",
        "mask_slots",
        "block_mask",
        "dropout_p",
        "dropout_keys",
        "sinks",
    }
)
_FORWARD_FEATURES = _BACKWARD_FEATURES | {"deterministic"}


class HopperVariant(NamedTuple):
    """Calls that share an entry. A GPU that has checked one feature has not checked another."""

    dim: int
    queries: int  # Length classes.
    keys: int
    banded: bool
    mask: bool
    dropout: bool

    def __str__(self) -> str:
        flags = [name for name in ("banded", "mask", "dropout") if getattr(self, name)]
        return " ".join([f"half d{self.dim} q{self.queries} k{self.keys}", *flags])


def _hopper(rows: int, columns: int, stages: int) -> Tiles:
    return Tiles(rows, columns, 4, stages, "hopper")


def _forward_candidates(architecture: int, variant: HopperVariant) -> list[Tiles]:
    if variant.dim == 128:
        return [PORTABLE, _hopper(128, 128, 2), _hopper(128, 64, 4)]
    # At head dim 64 the softmax takes longer than the products, so a third consumer pays.
    if variant.mask or variant.dropout:
        return [PORTABLE, _hopper(128, 128, 4), _hopper(192, 64, 4)]
    return [PORTABLE, _hopper(128, 128, 4), _hopper(192, 128, 4)]


def _backward_candidates(architecture: int, variant: HopperVariant) -> list[Tiles]:
    return [PORTABLE, _hopper(64 if variant.dim == 128 else 128, 128, 2)]


# Each stands for a whole pass, so that the tuner compares whole passes.
FORWARD = Tunable("attention_hopper_forward", lambda *_: PORTABLE, _forward_candidates)
BACKWARD = Tunable("attention_hopper_backward", lambda *_: PORTABLE, _backward_candidates)


def _eligible(call: KernelCall, features: frozenset[str]) -> bool:
    p, bits = call.problem, call.scoring.mask_bits
    return (
        call.architecture == ARCHITECTURE
        and p.features <= features
        and p.defers_scale
        and call.dim in (64, 128)
        and call.value_dim == call.dim
        and min(call.q_rows, call.k_rows) > SHORT
        # The kernels rely on the bits to hide keys past the end, which those of one column do not.
        and (bits is None or bits.dim != 0)
        and 0 < p.samples * call.heads * call.q_rows <= _MOST_QUERIES
        and call.device.type != "cpu"  # Triton's interpreter does not run Gluon.
    )


def _choose(
    tunable: Tunable[HopperVariant], features: frozenset[str], call: KernelCall
) -> Tiles | None:
    if not _eligible(call, features):
        return None
    p, general = call.problem, call.variant
    flags = general.banded, p.mask_bits is not None, p.dropout_keys is not None
    variant = HopperVariant(call.dim, general.queries, general.keys, *flags)
    tiles = tunable.tiles(ARCHITECTURE, variant)
    if tiles.family != "hopper" or not all(map(tma_accepts, p[:3])):
        return None
    if tiles not in (known := tunable.candidates(ARCHITECTURE, variant)):
        raise ValueError(
            f"{tunable.kernel} has no configuration {tiles} for '{variant}', only {known[1:]}. "
            "If it comes from a tile table, delete that table and run `fusedformer tune` again"
        )
    return tiles


def try_forward(call: KernelCall, out: Tensor, stats: SoftmaxStats) -> bool:
    """Run the Hopper forward pass if it is the choice for `call`, and say whether it was."""
    if tiles := _choose(FORWARD, _FORWARD_FEATURES, call):
        from fusedformer.kernels.attention.hopper import launch as passes

        passes.forward(call, tiles, out, stats)
    return tiles is not None


def try_backward(
    call: KernelCall, out: Tensor, d_out: Tensor, buffers: RowBuffers, gradients: list[Tensor]
) -> bool:
    """The same for the backward pass, whose dQ does not repeat bit for bit."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    if tiles := _choose(BACKWARD, _BACKWARD_FEATURES, call):
        from fusedformer.kernels.attention.hopper import launch as passes

        passes.backward(call, tiles, out, d_out, buffers, gradients)
    return tiles is not None
