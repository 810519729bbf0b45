"""Tiles in shared memory and in a warpgroup's registers, and the way out through TMA."""

from fusedformer.kernels.attention.hopper.language import (
    constexpr_function,
    fence,
    gl,
    jit,
    sync_threads,
    tma_store,
    tma_wait,
    wgmma,
)

WGMMA_M = gl.constexpr(64)  # The rows of one wgmma, and so of one consumer.


@constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand of a product that has `columns`."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@constexpr_function
def rows_layout(columns: int) -> gl.SliceLayout:
    """Of one value for each row of an accumulator."""
    return gl.SliceLayout(1, accumulator_layout(columns))


@constexpr_function
def columns_layout(columns: int) -> gl.SliceLayout:
    return gl.SliceLayout(0, accumulator_layout(columns))


@constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@jit
def new_blocks(tensor: gl.base_value, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for `COUNT` blocks of the TMA descriptor `tensor`."""
    SHAPE: gl.constexpr = _stacked(COUNT, tensor.block_type.shape)
    return gl.allocate_shared_memory(tensor.dtype, SHAPE, tensor.layout)


@jit
def matrix(blocks: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    """A `[1, 1, rows, dim]` block without its batch and head axes."""
    return blocks.index(index).reshape([blocks.shape[3], blocks.shape[4]])


@jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([WGMMA_M, COLUMNS], 0.0, gl.float32, accumulator_layout(COLUMNS))


@jit
def pinned(value: gl.tensor) -> gl.tensor:
    """`value`, computed by this point and unknown before it. Costs no instruction.

    LLVM otherwise sinks work past a wait that it should overlap, and hoists the addresses of a rare
    branch out of the loop, into registers that the accumulators need.
    """
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=False, pack=1
    )


@jit
def packed(operand: gl.tensor) -> gl.tensor:
    """A 16-bit operand as whole registers, for a loop to carry: LLVM would shuffle the halves."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [operand], gl.int32, is_pure=False, pack=2
    )


@jit
def unpacked(words: gl.tensor, blocks: gl.shared_memory_descriptor) -> gl.tensor:
    """The way back, to the dtype of the other operand's `blocks`."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [words], blocks.dtype, is_pure=False, pack=2
    )


@jit
def start_product(a: gl.base_value, b: gl.shared_memory_descriptor) -> gl.base_value:
    """Issue `a @ b`. The result is there after `wgmma_wait`."""
    return wgmma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@jit
def stage_for_tma(buffer: gl.shared_memory_descriptor, tile: gl.tensor) -> None:
    """Put `tile` where TMA can send it from. One thread starts and awaits a partition's sends."""
    tma_wait(0)
    sync_threads()
    buffer.store(tile)
    fence()
    sync_threads()


@jit
def send_rows(
    tensor: gl.base_value,
    sample: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    blocks: gl.shared_memory_descriptor,
    index: gl.tensor,
    tile: gl.tensor,
) -> None:
    """Store `tile` from row `first` on, through one of `blocks`. TMA drops rows past the end."""
    index = pinned(gl.to_tensor(index))
    stage_for_tma(matrix(blocks, index), tile.to(tensor.dtype))
    tma_store(tensor, [sample, head, first, 0], blocks.index(index))
