"""Which calls the Hopper kernels can take, and whether the tile table gives them any."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.gradients import RowBuffers
from fusedformer.kernels.attention.device.softmax import Statistics
from fusedformer.kernels.attention.heuristics import SHORT
from fusedformer.kernels.attention.plan import Plan
from fusedformer.kernels.tiles import Tiles, Tunable

ARCHITECTURE = 90
DEVICES = ("cuda", "meta")  # Triton's interpreter does not run Gluon.

# The entry that leaves a call to the portable kernels, which have entries of their own.
PORTABLE = Tiles(1, 1, 1, 1)

_MOST_QUERIES = 2**27  # Over all samples and heads: TMA's coordinates have 32 bits.


class Variant(NamedTuple):
    """Calls that share an entry. A card that has checked one feature has not checked another."""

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


def _forward_candidates(architecture: int, variant: Variant) -> list[Tiles]:
    if variant.dim == 128:
        return [PORTABLE, _hopper(128, 128, 2), _hopper(128, 64, 4)]
    # At head dim 64 the softmax takes longer than the products, so a third consumer pays.
    if variant.mask or variant.dropout:
        return [PORTABLE, _hopper(128, 128, 4), _hopper(192, 64, 4)]
    return [PORTABLE, _hopper(128, 128, 4), _hopper(192, 128, 4)]


def _backward_candidates(architecture: int, variant: Variant) -> list[Tiles]:
    return [PORTABLE, _hopper(64 if variant.dim == 128 else 128, 128, 2)]


# Each stands for a whole pass, so that the tuner compares whole passes.
FORWARD = Tunable("attention_hopper_forward", lambda *_: PORTABLE, _forward_candidates)
BACKWARD = Tunable("attention_hopper_backward", lambda *_: PORTABLE, _backward_candidates)


def tma_accepts(tensor: Tensor) -> bool:
    """Whether the rows of a 16-bit `[B, H, L, D]` are dense, distinct and aligned to 16 bytes."""
    steps = zip(tensor.shape[:3], tensor.stride(), strict=False)
    return (
        tensor.stride(3) == 1
        and tensor.data_ptr() % 16 == 0
        and all(size == 1 or (0 < step < 2**39 and step % 8 == 0) for size, step in steps)
    )


def _eligible(plan: Plan) -> bool:
    p, mask = plan.problem, plan.rules.mask
    return (
        plan.architecture == ARCHITECTURE
        and plan.dim in (64, 128)
        and plan.value_dim == plan.dim
        and min(plan.q_rows, plan.k_rows) > SHORT
        and p.folded
        # TMA loads whole tiles, so it would read the rows that lengths and boundaries rule out.
        and p.kv_lengths is None
        and p.q_boundaries is None
        and p.offsets is None
        and p.cos is None
        # The bits of a mask that is one column would take quadratic memory.
        and (mask is None or (mask.key != 0 and p.mask_summary is not None))
        and 0 < p.samples * plan.heads * plan.q_rows <= _MOST_QUERIES
        and plan.device.type in DEVICES
    )


def _choose(tunable: Tunable[Variant], plan: Plan) -> Tiles | None:
    if not _eligible(plan):
        return None
    p, general = plan.problem, plan.variant
    features = general.banded, p.mask is not None, p.dropout_keys is not None
    variant = Variant(plan.dim, general.queries, general.keys, *features)
    tiles = tunable.tiles(ARCHITECTURE, variant)
    if tiles.family != "hopper" or not all(map(tma_accepts, p[:3])):
        return None
    if tiles not in (known := tunable.candidates(ARCHITECTURE, variant)):
        raise ValueError(
            f"{tunable.kernel} has no configuration {tiles} for '{variant}', only {known[1:]}. "
            "If it comes from a tile table, delete that table and run `fusedformer tune` again"
        )
    return tiles


def try_forward(plan: Plan, out: Tensor, statistics: Statistics) -> bool:
    """Run the Hopper forward pass if it is the choice for `plan`, and say whether it was."""
    if tiles := _choose(FORWARD, plan):
        from fusedformer.kernels.attention.hopper import launch as passes

        passes.forward(plan, tiles, out, statistics)
    return tiles is not None


def try_backward(
    plan: Plan, out: Tensor, d_out: Tensor, buffers: RowBuffers, gradients: list[Tensor]
) -> bool:
    """The same for the backward pass, whose dQ does not repeat bit for bit."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    if tiles := _choose(BACKWARD, plan):
        from fusedformer.kernels.attention.hopper import launch as passes

        passes.backward(plan, tiles, out, d_out, buffers, gradients)
    return tiles is not None
