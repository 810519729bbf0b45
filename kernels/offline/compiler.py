"""Follow ops on meta tensors, and compile their launches for a GPU that is absent."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from fusedformer.kernels.offline.binary import Binary
from fusedformer.kernels.runtime.backend import SHARED_MEMORY, offline
from fusedformer.kernels.runtime.launch import Launch, observe_launches, record_launches
from fusedformer.kernels.runtime.triton_compat import compile_without_device

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def check_architecture(architecture: int) -> None:
    if architecture not in SHARED_MEMORY:
        known = ", ".join(map(str, SHARED_MEMORY))
        raise ValueError(f"the architecture must be one of {known}, got {architecture}")


@contextlib.contextmanager
def dry_run(architecture: int = 90) -> Iterator[list[Launch]]:
    """Send meta tensors down the kernel path, and collect the launches that a GPU would get."""
    check_architecture(architecture)
    before = offline.meta, offline.architecture
    offline.meta, offline.architecture = True, architecture
    try:
        with record_launches() as launches:
            yield launches
    finally:
        offline.meta, offline.architecture = before


@functools.cache
def _binary(compiled: Any) -> Binary:
    return Binary(compiled)


def compile_launch(launch: Launch, architecture: int) -> Binary:
    """Compile `launch` with the specialisation it would get. This fills Triton's disk cache."""
    if any(size > limit for size, limit in zip(launch.grid, _GRID_LIMITS, strict=False)):
        raise ValueError(f"{launch.name}: the grid {launch.grid} exceeds CUDA's {_GRID_LIMITS}")
    return _binary(compile_without_device(launch.kernel, launch.args, launch.options, architecture))


@contextlib.contextmanager
def compile_for(architecture: int) -> Iterator[list[Binary]]:
    """A `dry_run` that compiles each launch, and collects the distinct binaries."""
    binaries: list[Binary] = []

    def collect(launch: Launch) -> None:
        binary = compile_launch(launch, architecture)
        if binary not in binaries:
            binaries.append(binary)

    with dry_run(architecture), observe_launches(collect):
        yield binaries
