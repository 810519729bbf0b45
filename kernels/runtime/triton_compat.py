"""Every call into Triton's private API, but for the interpreter's patches in `offline/`.

Nothing private is looked up until it is called.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedformer.kernels.runtime.language import triton


class RawLauncher(NamedTuple):
    """`call(*grid, stream, *settings, *arguments)` starts `compiled`, with no Python in between."""

    compiled: Any
    call: Callable[..., None]
    settings: tuple[Any, ...]
    takes_one_tuple: bool  # Whether the arguments go in as one tuple.


def raw_launcher(compiled: Any) -> RawLauncher | None:
    """The launcher of `compiled`; None on a Triton that we have not read, or under its tools."""
    release = tuple(triton.__version__.split(".")[:2])
    metadata, launcher = compiled.metadata, compiled.run
    if release not in (("3", "6"), ("3", "8")) or metadata.target.backend != "cuda":
        return None
    if metadata.instrumentation_mode or metadata.global_scratch_size:
        return None
    kernel = (compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
    scratch, hooks = (None, None), (None, None, None)
    settings: tuple[Any, ...]
    if release == ("3", "6"):
        settings = (*kernel, *scratch, compiled.packed_metadata, *hooks)
        return RawLauncher(compiled, launcher.launch, settings, takes_one_tuple=False)
    types = (launcher.arg_annotations, launcher.kernel_signature)
    settings = (*kernel, compiled.packed_metadata, *hooks, *scratch, *types)
    return RawLauncher(compiled, launcher.launch, settings, takes_one_tuple=True)


def has_launch_hooks() -> bool:
    """Whether a profiler, such as Proton, wants to hear of each launch."""
    return bool(getattr(triton.knobs.runtime.launch_enter_hook, "calls", True))


def no_launch_hooks(name_of: Callable[[object], str]) -> str:
    """`not has_launch_hooks()` as source, which saves a plan the call."""
    return f"not {name_of(triton.knobs.runtime)}.launch_enter_hook.calls"


def bind(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each parameter of `kernel`, with its value in a launch."""
    named = [options.get(each.name, each.default) for each in kernel.params[len(args) :]]
    return list(zip(kernel.params, [*args, *named], strict=True))


def specialisation(value: Any, parameter: Any) -> tuple[bool, ...]:
    """All that a compiled kernel assumes of an int. `parameter` is None inside a tuple."""
    fits_int32 = -(2**31) <= value < 2**31
    if parameter is not None and parameter.do_not_specialize:
        return (fits_int32,)
    return (fits_int32, True) if value % 16 == 0 else (fits_int32, False, value == 1)


def is_descriptor(value: object) -> bool:
    """Whether `value` is one of the TMA descriptors, whose modules are slow to import."""
    return type(value).__name__ == "TensorDescriptor"


def descriptor_like(template: Any, base: Any, shape: list[int], strides: list[int]) -> Any:
    """The TMA descriptor `template` for another tensor, without checking it again."""
    descriptor = object.__new__(type(template))
    descriptor.__dict__.update(template.__dict__, base=base, shape=shape, strides=strides)
    return descriptor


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
