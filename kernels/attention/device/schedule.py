"""Which tile of which head of which sample a program works on."""

from fusedformer.kernels.runtime.language import tl, triton

_PROBES = tl.constexpr(32)  # One for each lane of a warp, so that the search needs no barrier.
_NO_RANK = tl.constexpr(2**30)


@triton.jit
def schedule(
    work: tl.tensor, total: tl.tensor, tiles: int, heads: int, l2_swizzle: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Turn the index of a piece of work, out of `total`, into `(sample, head, rank)`.

    Heads run in groups of `l2_swizzle`, whose operands fit the L2 cache. In a group, all tiles of
    rank 0 come first: a caller that gives its longest tile rank 0 leaves short work for the end.
    """
    first = work // (l2_swizzle * tiles) * l2_swizzle
    size = tl.minimum(l2_swizzle, total // tiles - first)
    within = work - first * tiles
    sample_head = first + within % size
    return sample_head // heads, sample_head % heads, within // size


@triton.jit
def _first_slot(
    cu_seqlens: tl.tensor, samples: tl.tensor, exists: tl.tensor, pack: int, BLOCK: tl.constexpr
) -> tl.tensor:
    """Leaves each packed sequence at least as many slots as it has tiles, and at most one more."""
    return tl.load(cu_seqlens + samples, exists, 0).to(tl.int64) * pack // BLOCK + samples


@triton.jit
def _find_slot(
    cu_seqlens: tl.tensor, samples: int, slot: tl.tensor, pack: int, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that has `slot`, and its rank there. A slot of none has a rank of no tile."""
    sample = tl.cast(0, tl.int32)
    candidates = tl.cast(samples, tl.int32)
    while candidates > 1:
        step = tl.cdiv(candidates, _PROBES)
        probes = tl.arange(0, _PROBES) * step
        exists = probes < candidates
        passed = exists & (_first_slot(cu_seqlens, sample + probes, exists, pack, BLOCK) <= slot)
        skipped = tl.max(tl.where(passed, probes, 0))
        sample += skipped
        candidates = tl.minimum(step, candidates - skipped)
    rank = slot - _first_slot(cu_seqlens, sample, True, pack, BLOCK)
    return sample, tl.where((rank < 0) | (rank > slot), _NO_RANK, rank).to(tl.int32)


@triton.jit
def own_work(
    cu_seqlens: tl.tensor | None,
    searched: int,
    tiles: int,
    heads: int,
    l2_swizzle: int,
    pack: int,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's `(sample, head, rank)`, for tiles of `BLOCK` rows, `pack` of them per token.

    Each sample has `tiles` ranks. Or, if the number of `searched` sequences is not 0, they share
    `tiles` slots, so that the grid follows the tokens and not the longest sequence.
    """
    sample, head, rank = schedule(tl.program_id(0), tl.num_programs(0), tiles, heads, l2_swizzle)
    if cu_seqlens is not None:
        if searched > 0:
            sample, rank = _find_slot(cu_seqlens, searched, rank, pack, BLOCK)
    return sample, head, rank
