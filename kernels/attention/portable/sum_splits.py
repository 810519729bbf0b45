"""The sum of a gradient's parts, in a fixed order, when several programs shared its work."""

from fusedformer.kernels.attention.device.loads import Operand, load_queries, padded, store_queries
from fusedformer.kernels.attention.device.seqlen import BatchInfo, locate
from fusedformer.kernels.runtime.language import tl, triton


@triton.jit(do_not_specialize=["rows", "splits"])
def attention_sum_splits(
    parts: Operand,
    gradient: Operand,
    batch: BatchInfo,
    rows: int,
    splits: int,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One tile of `gradient`, whose head `h` is the sum of `splits` heads from `h * splits` on."""
    tiles = tl.cdiv(rows, BLOCK_M)
    sample_head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_M
    head, lanes = sample_head % batch.heads, tl.arange(0, BLOCK_M)
    sequence = locate(batch, sample_head // batch.heads, rows, 0, 0)
    acc = tl.zeros([BLOCK_M, padded(WIDTH)], tl.float32)
    for split in range(splits):
        acc += load_queries(parts, sequence, head * splits + split, first, lanes, WIDTH)
    store_queries(gradient, sequence, head, first, lanes, acc, WIDTH)
