"""Every call into Triton's private API, but for the interpreter's patches in `offline/`.

Nothing private is looked up until it is called.
"""

from typing import Any

from fusedformer.kernels.runtime.language import triton


class _AbsentDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> str:
        # Triton keeps one kernel cache per device, and no real device has this name.
        return f"absent sm_{self.architecture}"

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


def compile_without_device(
    kernel: Any, args: tuple[Any, ...], options: dict[str, Any], architecture: int
) -> Any:
    """The compiled kernel that a launch with these arguments would run on `architecture`."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(_AbsentDriver(architecture))
    try:
        return kernel.run(*args, grid=(1,), warmup=True, **options)
    finally:
        driver.set_active(before)


def gluon_tma_add() -> Any:
    """Gluon's `tma.async_atomic_add`. Triton 3.6 has the operation, but no name for it."""
    from triton.experimental.gluon.language import _core
    from triton.experimental.gluon.language.nvidia.hopper import tma

    def tma_add(descriptor: Any, place: Any, source: Any, _semantic: Any = None) -> None:
        place = _semantic._convert_to_ir_values(place, require_i64=False)
        kind = _core.ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, place, source.handle)

    return getattr(tma, "async_atomic_add", None) or _core.builtin(tma_add)
