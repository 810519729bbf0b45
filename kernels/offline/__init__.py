"""Kernels without a GPU: interpreted on the CPU, or compiled for a GPU that is absent.

The modules in here need Triton. They are imported on demand, never on the GPU path.
"""

import contextlib
from collections.abc import Iterator

from fusedformer.kernels.runtime.backend import NO_TRITON, offline
from fusedformer.kernels.runtime.language import HAS_TRITON


@contextlib.contextmanager
def interpret(enabled: bool = True) -> Iterator[None]:
    """Run the real Triton kernels on CPU tensors, in Triton's interpreter. Slow: for checking."""
    if enabled:
        if not HAS_TRITON:
            raise ValueError(f"cannot interpret the kernels: {NO_TRITON}")
        from fusedformer.kernels.offline.interpreter import run_interpreted

        # It stays after the block, because a backward pass may run later.
        offline.run_interpreted = run_interpreted
    before, offline.cpu = offline.cpu, enabled
    try:
        yield
    finally:
        offline.cpu = before
