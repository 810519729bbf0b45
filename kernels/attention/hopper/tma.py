"""Which tensors the tensor memory accelerator can move."""

from torch import Tensor


def tma_accepts(tensor: Tensor) -> bool:
    """Whether the rows of a 16-bit `[B, H, L, D]` are dense, distinct and aligned to 16 bytes."""
    steps = zip(tensor.shape[:3], tensor.stride(), strict=False)
    return (
        tensor.stride(3) == 1
        and tensor.data_ptr() % 16 == 0
        and all(size == 1 or (0 < step < 2**39 and step % 8 == 0) for size, step in steps)
    )
