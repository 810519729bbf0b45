"""The one way to start a kernel, on a GPU or on what stands in for one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusedformer.kernels.runtime.backend import offline


class Launch(NamedTuple):
    """One start of a kernel. `options` holds compile-time arguments and Triton's own options."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)


_observers: list[Callable[[Launch], None]] = []


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *args: Any,
    warps: int = 4,
    stages: int = 1,
    **options: Any,
) -> None:
    """Run `kernel[grid](*args, **options)` on `device` and its current stream.

    CPU tensors go to the interpreter. Meta tensors and empty grids run nothing.
    """
    if 0 in grid:
        return
    options["num_warps"], options["num_stages"] = warps, stages
    options["enable_fp_fusion"] = True  # No longer the default from Triton 3.10 on.
    for observe in _observers:
        observe(Launch(kernel, grid, args, options))
    kind = device.type
    if kind == "cuda":
        if _ranges.enabled or device.index != torch.cuda.current_device():
            with torch.cuda.device(device), torch.cuda.nvtx.range(kernel.__name__):
                run_compiled(kernel, grid, device.index, args, options)
        else:
            run_compiled(kernel, grid, device.index, args, options)
    elif kind == "cpu":
        if offline.run_interpreted is None:
            raise RuntimeError(f"{kernel.__name__} got CPU tensors outside `ff.interpret()`")
        offline.run_interpreted(Launch(kernel, grid, args, options))


# By `run_compiled`'s key: the compiled kernel, and the values of its trailing arguments.
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
_MOST_REMEMBERED = 4096


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """At least all that Triton specialises on: scalars by value, tensors by dtype and alignment."""
    return tuple(
        [
            arg
            if arg is None or type(arg) is int
            else _signature(arg)
            if isinstance(arg, tuple)
            else (arg.dtype, arg.data_ptr() % 16)
            if isinstance(arg, torch.Tensor)
            else (type(arg), arg)
            for arg in args
        ]
    )


def run_compiled(
    kernel: Any, grid: tuple[int, ...], card: int, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Launch on the current device. Repeats skip the JIT's look-up, which halves the host time."""
    key = (id(kernel), card, _signature(args), *options.items())
    try:
        known = _compiled.get(key)
    except TypeError:  # TMA descriptors have no hash.
        kernel.run(*args, grid=grid, warmup=False, **options)
        return
    if known is not None:
        known[0][(*grid, 1, 1)[:3]](*args, *known[1])
    elif (compiled := kernel.run(*args, grid=grid, warmup=False, **options)) is not None:
        if len(_compiled) >= _MOST_REMEMBERED:
            _compiled.clear()
        trailing = list(kernel.signature.parameters.values())[len(args) :]
        _compiled[key] = compiled, [options.get(p.name, p.default) for p in trailing]


@contextlib.contextmanager
def observe_launches(observer: Callable[[Launch], None]) -> Iterator[None]:
    """Call `observer` before each launch."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. The list keeps their tensors alive."""
    launches: list[Launch] = []
    with observe_launches(launches.append):
        yield launches


class _Ranges:
    enabled = os.environ.get("FUSEDFORMER_NVTX") == "1"


_ranges = _Ranges()


@contextlib.contextmanager
def nvtx_ranges() -> Iterator[None]:
    """Put an NVTX range around each launch, as `FUSEDFORMER_NVTX=1` does for a whole process."""
    before, _ranges.enabled = _ranges.enabled, True
    try:
        yield
    finally:
        _ranges.enabled = before


def ceil_div(count: int, step: int) -> int:
    """`triton.cdiv` for the host, at a tenth of its cost."""
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`, and at least 1."""
    return 1 << max(count - 1, 0).bit_length()
