"""The attention kernels' tiles by architecture, before any tuning, and what a tuner may try."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.device.loads import padded_width
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.strided import broadcast_strides
from fusedformer.kernels.runtime.backend import SHARED_MEMORY
from fusedformer.kernels.runtime.language import triton
from fusedformer.kernels.tiles import Tiles, Tunable

SHORT = 128  # Up to here a sequence is one or two tiles, and a block mask cannot pay.
FEW_QUERIES = 16  # Up to here the forward kernel decodes.
LONG = 4096


def length_class(length: int) -> int:
    """Lengths that share their tiles: up to 16, 32, 64, 128 or 1024, and all beyond."""
    if length <= SHORT:
        return max(FEW_QUERIES, 1 << (length - 1).bit_length())
    return 1024 if length <= 1024 else LONG


class Variant(NamedTuple):
    """What the best tiles depend on."""

    precision: str  # "half", "tf32" or "fp32"
    dim: int  # The wider of the two padded head dims.
    queries: int  # Length classes. When decoding, the class of the stacked rows.
    keys: int
    banded: bool
    mask_bytes: int  # Of mask and bias, per query and key.
    extras: bool  # Dropout, a soft cap or slopes: they cost registers.
    rotated: bool

    @property
    def bias_bytes(self) -> int:
        """A mask counts one byte in `mask_bytes`, but reaches the kernels as bits."""
        return self.mask_bytes // 2 * 2

    @property
    def presplit(self) -> bool:
        """Whether fp32 operands are split beforehand, which pays once tiles are loaded again."""
        return self.precision == "fp32" and min(self.queries, self.keys) > SHORT

    def __str__(self) -> str:
        flags = ["banded"] * self.banded + ["extras"] * self.extras + ["rope"] * self.rotated
        sizes = f"d{self.dim} q{self.queries} k{self.keys} pair{self.mask_bytes}"
        return " ".join([self.precision, sizes, *flags])


def _precision(q: Tensor) -> str:
    if q.dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"


def variant_of(p: Problem) -> Variant:
    by_block = p.mask_bits if p.mask_slots is None else p.mask_slots
    mask_bytes = int(by_block is not None and by_block.shape[2] > 1)
    if p.bias is not None and broadcast_strides(p.bias)[2] != 0:
        mask_bytes += p.bias.element_size()
    precision, queries = _precision(p.q), length_class(p.longest[0])
    if precision == "fp32" and p.block_table is not None:
        queries = min(queries, SHORT)  # Never `presplit`: a cache is too large to copy.
    return Variant(
        precision=precision,
        dim=padded_width(max(p.q.shape[3], p.v.shape[3])),
        queries=queries,
        keys=length_class(p.longest[1]),
        banded=p.banded,
        mask_bytes=mask_bytes,
        extras=bool(p.dropout_p) or p.softcap is not None or p.slopes is not None,
        rotated=p.cos is not None,
    )


def is_wide(variant: Variant) -> bool:
    """Whether dK and dV together would overflow the registers, and so take a pass each."""
    return variant.dim >= (128 if variant.precision == "fp32" else 256)


def _is_busy(variant: Variant) -> bool:
    """Whether anything but a band takes registers."""
    return variant.extras or variant.rotated or variant.mask_bytes > 0


def overlaps_softmax(architecture: int, variant: Variant, tiles: Tiles) -> bool:
    """Whether the forward kernel runs its softmax under wgmma, which takes 32 more registers.

    At head dim 128, eight warps are alone on their multiprocessor and 64 keys leave them that room.
    Smaller programs would lose a neighbour, which overlaps their softmax already.
    """
    return (
        architecture == 90
        and (variant.precision, variant.dim) == ("half", 128)
        and tiles[:3] == (128, 64, 8)
        and not (variant.extras or variant.rotated or variant.bias_bytes)
    )


def register_cap(architecture: int, variant: Variant, tiles: Tiles) -> int | None:
    """For the forward kernel, where ptxas would take just too many for a second program to fit."""
    plain = variant.precision == "half" and not _is_busy(variant)
    fits_two = architecture == 90 and variant.dim <= 64 and tiles[:3] == (128, 64, 8)
    return 128 if plain and fits_two else None


def fills_registers(architecture: int, variant: Variant, tiles: Tiles) -> bool:
    """For the backward kernels: whether what the compiler hoists out of a loop would spill."""
    return (
        architecture == 90 and variant.dim == 128 and (variant.presplit or tiles[:2] == (64, 128))
    )


def _shared_bytes(kernel: str, architecture: int, variant: Variant, tiles: Tiles) -> int:
    """An estimate from compiled kernels. Where it falls short, `KernelCall.launch` drops stages."""
    own, streamed = tiles[:2] if kernel not in ("keys", "short") else tiles[1::-1]
    half = variant.precision == "half"
    # Bytes per row as it is loaded, and as the tensor cores read it: fp32 in three bfloat16 parts.
    operand = variant.dim * {"half": 2, "tf32": 4, "fp32": 6}[variant.precision]
    loaded = operand if half or variant.presplit else variant.dim * 4
    held = own * (1 if kernel in ("forward", "decode") else 2)
    scores = own * streamed
    if kernel == "bias":
        held, streamed = 0, own + streamed
    step = max(tiles.stages - 1, 1) * (2 * streamed * loaded + scores * variant.bias_bytes)
    if architecture in (90, 100) and own >= 64:
        # These tensor cores read shared memory, which takes another buffer, or converted copies.
        step += 2 * streamed * operand * (2 if variant.precision == "tf32" else 1)
        step -= 2 * streamed * loaded * (tiles.stages == 1)
    elif loaded != operand:
        step += streamed * operand  # The three parts go through shared memory to change layout.
    # Changes of layout pass through shared memory too.
    scratch = 0
    converts = variant.bias_bytes or own < 64 or kernel in ("short", "bias", "decode")
    if converts or architecture == 100:
        scratch = scores * (4 if half else 12)
    if kernel == "short":
        scratch += own * operand + streamed * variant.dim * 4
    if variant.rotated:
        scratch += max(min(own, 64), streamed) * variant.dim * 4
    vectors = 4096 * tiles.stages if variant.extras or kernel in ("keys", "short") else 0
    return max(held * operand + step + scratch + vectors + 4096, own * variant.dim * 4)


def _capped(tiles: Tiles, field: str, most: int) -> Tiles:
    smaller: dict[str, Any] = {field: min(getattr(tiles, field), most)}
    return tiles._replace(**smaller)


def _shrink(kernel: str, architecture: int, variant: Variant, tiles: Tiles) -> Tiles:
    """Give up stages, then size, until `tiles` fit the GPU's shared memory."""
    limit = SHARED_MEMORY.get(architecture, min(SHARED_MEMORY.values()))
    own, streamed = ("columns", "rows") if kernel in ("keys", "short") else ("rows", "columns")
    steps = [("stages", 2), (streamed, 32), (own, 64), (streamed, 16), ("stages", 1)]
    if variant.precision == "fp32" and 100 <= architecture < 120:
        # From 64 rows on, Triton 3.6 puts the split operands in tensor memory, which overflows.
        tiles = _capped(tiles, own, 32)
    for field, most in [*steps, (own, 32), (own, 16)]:
        if _shared_bytes(kernel, architecture, variant, tiles) > limit:
            tiles = _capped(tiles, field, most)
    # A warp takes 16 rows. Below wgmma's 64 rows, wide heads are shared out among more warps.
    rows = getattr(tiles, own)
    useful = rows // 16 if rows >= 64 else max(rows // 16, variant.dim // 32)
    return tiles._replace(warps=min(tiles.warps, useful))


# Per kernel and precision: (largest head dim, queries per tile, keys per tile, warps, stages).
_HOPPER = {
    ("forward", "half"): [(64, 128, 64, 8, 3), (128, 128, 64, 8, 3), (256, 128, 32, 8, 2)],
    ("queries", "half"): [(64, 64, 64, 4, 3), (128, 128, 64, 8, 3), (256, 64, 16, 4, 2)],
    ("keys", "half"): [(64, 64, 64, 4, 3), (128, 32, 128, 8, 3), (256, 32, 64, 4, 2)],
    ("forward", "full"): [(64, 128, 32, 8, 2), (128, 128, 16, 8, 2), (256, 32, 16, 8, 2)],
    ("queries", "full"): [(64, 128, 32, 8, 2), (128, 128, 16, 8, 1), (256, 16, 16, 8, 1)],
    ("keys", "full"): [(64, 16, 128, 8, 2), (128, 16, 128, 8, 1), (256, 16, 16, 8, 1)],
}
# At head dim 128, with nothing but a band to take registers.
_HOPPER_PLAIN = {"forward": Tiles(128, 128, 8, 2), "keys": Tiles(64, 128, 8, 2)}
_HOPPER_PRESPLIT = {
    "forward": [(64, 128, 64, 8, 3), (128, 128, 32, 8, 2), (256, 32, 16, 8, 2)],
    "queries": [(64, 128, 64, 8, 2), (128, 64, 32, 4, 2), (256, 16, 16, 8, 1)],
    "keys": [(64, 32, 128, 8, 3), (128, 16, 64, 4, 3), (256, 16, 16, 8, 1)],
}
_AMPERE = _HOPPER | {
    ("forward", "half"): [(64, 128, 64, 4, 3), (128, 128, 64, 8, 3), (256, 64, 32, 4, 2)],
    ("queries", "half"): [(64, 64, 64, 4, 3), (128, 64, 32, 4, 3), (256, 32, 32, 8, 2)],
    ("keys", "half"): [(64, 32, 64, 4, 3), (128, 32, 128, 8, 2), (256, 32, 32, 8, 2)],
    ("forward", "full"): [(64, 64, 32, 4, 2), (128, 64, 32, 4, 2), (256, 32, 16, 8, 2)],
    ("queries", "full"): [(64, 64, 32, 4, 2), (128, 32, 32, 4, 2), (256, 16, 16, 8, 1)],
    ("keys", "full"): [(64, 32, 64, 4, 2), (128, 16, 32, 4, 2), (256, 16, 16, 8, 1)],
}


def _preferred(kernel: str, architecture: int, variant: Variant) -> Tiles:
    half = variant.precision == "half"
    if kernel == "decode":
        return Tiles(64, 64 if half else 32, 4, 3)
    if kernel == "bias":
        if is_wide(variant):
            return Tiles(16, 16, 8, 1)
        return Tiles(64, 64 if half and variant.dim <= 64 else 32, 4, 2)
    if kernel == "short":
        return Tiles(32, SHORT, 8, 2)
    table = _HOPPER if architecture in (90, 100) else _AMPERE
    entries = table[kernel, "half" if half else "full"]
    if architecture == 90 and variant.presplit:
        entries = _HOPPER_PRESPLIT[kernel]
    elif variant.presplit and (kernel, variant.dim) == ("forward", 128):
        return Tiles(32, 32, 4, 2)  # Without wgmma, the parts of 64 queries overflow the registers.
    tiles = next(Tiles(*entry[1:]) for entry in entries if variant.dim <= entry[0])
    return _for_features(kernel, architecture, variant, tiles) if half else tiles


def _for_features(kernel: str, architecture: int, variant: Variant, tiles: Tiles) -> Tiles:
    """The 16-bit `tiles` of the tables, larger or smaller by what else takes registers."""
    busy = _is_busy(variant)
    crowded = variant.extras and variant.mask_bytes
    long = min(variant.queries, variant.keys) > SHORT
    if architecture == 90 and variant.dim == 128 and long and not busy:
        return _HOPPER_PLAIN.get(kernel, tiles)
    if kernel == "keys":
        if architecture == 90 and variant.dim <= 64 and variant.extras:
            return tiles._replace(columns=128, warps=8)  # Halves each thread's loads of row keys.
        newest = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
        if variant.dim == 128 and crowded and newest:
            return tiles._replace(rows=16)  # These releases spill at 32.
    elif variant.keys <= SHORT or (busy and variant.dim <= 64):
        # Several small programs per multiprocessor overlap each other's waits; eight warps with
        # this many registers would be alone on it.
        return tiles._replace(rows=min(tiles.rows, 64), warps=4)
    elif kernel == "queries" and crowded:
        return tiles._replace(columns=min(tiles.columns, 32))
    return tiles


def _one_tile_keys(variant: Variant) -> int:
    """The most keys whose two gradients fit a program's registers."""
    return min((128 if variant.precision == "half" else 64) * 64 // variant.dim, SHORT)


def _coarsened(kernel: str, variant: Variant) -> Variant:
    """`variant` with fewer length classes, since each set of tiles takes a second to compile.

    Tiles shrink only for sequences that are short on both axes, where whole tiles are the cost.
    """
    if kernel == "decode":
        return variant._replace(keys=LONG)
    least = 32 if max(variant.queries, variant.keys) <= 32 else 64
    least_keys = min(least, _one_tile_keys(variant)) if kernel == "short" else least
    return variant._replace(queries=max(variant.queries, least), keys=max(variant.keys, least_keys))


def _default(kernel: str, architecture: int, variant: Variant) -> Tiles:
    variant = _coarsened(kernel, variant)
    tiles = _preferred(kernel, architecture, variant)
    tiles = tiles._replace(
        rows=min(tiles.rows, variant.queries), columns=min(tiles.columns, variant.keys)
    )
    one_step = variant.queries == tiles.rows if kernel == "short" else variant.keys == tiles.columns
    if one_step and kernel in ("forward", "queries", "short"):
        tiles = tiles._replace(stages=1)
    tiles = _shrink(kernel, architecture, variant, tiles)
    # Decoding waits for memory, and needs the threads to keep loads in flight.
    return tiles._replace(warps=4) if kernel == "decode" else tiles


@functools.cache
def fits_one_tile(architecture: int, variant: Variant) -> bool:
    """Whether the backward pass can hold all keys, and their two gradients, in one program."""
    return (
        variant.keys <= _one_tile_keys(variant)
        and variant.keys <= _default("short", architecture, variant).columns
    )


def _candidates(kernel: str, architecture: int, variant: Variant) -> list[Tiles]:
    """The default first, then tiles up to twice or half as long in each direction."""
    default = _default(kernel, architecture, variant)
    rows, columns = (
        [size for size in (own // 2, own, own * 2) if 16 <= size <= min(max(length, own), 128)]
        for own, length in ((default.rows, variant.queries), (default.columns, variant.keys))
    )
    if kernel == "short":
        columns = [variant.keys]
    warps = [count for count in (default.warps // 2, default.warps, default.warps * 2) if count]
    stages = sorted({default.stages, 2, 3})
    others = (Tiles(*sizes) for sizes in itertools.product(rows, columns, warps, stages))
    return [default, *(tiles for tiles in others if tiles != default and tiles.warps <= 8)]


def _tunable(name: str, kernel: str) -> Tunable[Variant]:
    return Tunable(
        name, functools.partial(_default, kernel), functools.partial(_candidates, kernel)
    )


FORWARD = _tunable("attention_forward", "forward")
DECODE = _tunable("attention_decode", "decode")
BACKWARD_QUERIES = _tunable("attention_backward_queries", "queries")
BACKWARD_KEYS = _tunable("attention_backward_keys", "keys")
BACKWARD_SHORT = _tunable("attention_backward_short", "short")
BACKWARD_BIAS = _tunable("attention_backward_bias", "bias")
