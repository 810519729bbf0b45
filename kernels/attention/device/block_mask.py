"""A mask as the kernels read it, in blocks of 64 queries by 64 keys.

- The block mask has a byte of flags for each block, by which tiles are skipped or left unmasked.
- The bits of a block are 128 words for `[q, k]` tiles, then 128 for `[k, q]` tiles. A word holds
  the 32 scores that one thread of a warpgroup has in its accumulator, so neither the mask's length
  nor its strides reach the attention kernels.
- A sparse mask stores the bits of its partly masked blocks only, and each block has a slot in them.
"""

from fusedformer.kernels.common.strided import Strided, address, wide
from fusedformer.kernels.runtime.language import tl, triton

MASK_BLOCK_SIZE = 64
MASK_BLOCK = tl.constexpr(MASK_BLOCK_SIZE)
THREADS = tl.constexpr(128)
BLOCK_WORDS = 2 * 128  # Of both orientations.
_BLOCK_WORDS = tl.constexpr(BLOCK_WORDS)

VISIBLE = tl.constexpr(1)  # Some pair is True in a mask, or above -inf in a bias.
ALTERED = tl.constexpr(2)  # Some pair is False in a mask, or not 0 in a bias.


@triton.jit
def thread_of(row: tl.tensor, quad_lane: tl.tensor) -> tl.tensor:
    """The word of a block's `row`, for the columns `c` with `c // 2 % 4 == quad_lane`."""
    return (row >> 4) * 32 + (row & 7) * 4 + quad_lane


@triton.jit
def bit_of(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The place in that word."""
    return (column >> 3) * 4 + ((row >> 3) & 1) * 2 + (column & 1)


@triton.jit
def block_words(
    bits: Strided,
    slots: Strided | None,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    inside: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Pointers to the first words of the blocks that hold the pairs `(query, key)`."""
    if slots is None:
        words = address(bits, batch, head, query >> 6, key >> 6)
    else:
        slot = tl.load(address(slots, batch, head, query >> 6, key >> 6), inside, 0)
        words = bits.ptr + wide(slot) * _BLOCK_WORDS
    return words + (THREADS if TRANSPOSED else 0)


@triton.jit
def unpack_bits(words: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Each bit alone, `[rows, COLUMNS]`, from four words per row and block, column 0 in bit 0."""
    ROWS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = words.shape[1] // 4
    eights = tl.arange(0, COLUMNS // BLOCKS // 8)[None, None, :, None, None]
    places = bit_of(0, eights * 8 + tl.arange(0, 2)[None, None, None, None, :])
    words = words.reshape(ROWS, BLOCKS, 4)[:, :, None, :, None]
    return (words & (1 << places)).reshape(ROWS, COLUMNS)
