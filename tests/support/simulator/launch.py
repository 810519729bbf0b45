"""Runs a Triton launch from the PTX and the parameter bytes that the driver was given."""

import ctypes
import functools
import itertools
import math

import torch

from tests.support.simulator import driver, engine
from tests.support.simulator.driver import LaunchError
from tests.support.simulator.history import Finding, history
from tests.support.simulator.ptx import decoder, source_lines, syntax
from tests.support.simulator.settings import Settings

# Triton's own code generation does these, so they are only recorded.
_ALWAYS_TOLERATED = {
    "cp.async without proxy fence",
    "read then TMA write without proxy fence",
    "exit with TMA store in flight",
}
_RACES = {"shared race", "global race"}

_settings = Settings.current()
_tolerated = _ALWAYS_TOLERATED | (_RACES if _settings.allow_races else set())
_seeds = itertools.count(_settings.seed)


def prepare(ptx, config, parameters, registers):
    """Copy the parameters, as CUDA does, and return the work to do now or at each replay."""
    entry, handle = load(ptx)
    threads = math.prod(config.block)
    if entry.required_threads not in (None, threads):
        raise LaunchError(f"{entry.name} needs {entry.required_threads} threads, not {threads}")

    values = [ctypes.string_at(parameters[i], p.size) for i, p in enumerate(entry.parameters)]
    live = _live_tensors()
    arguments = _allocations_behind(values, live)
    # A kernel that loads 64-bit integers may use them as pointers.
    allowed = arguments + live if entry.loads_64_bit_integers else arguments
    launch = engine.Launch(
        grid=tuple(config.grid),
        warps=threads // 32,
        shared_bytes=config.shared_bytes,
        registers_per_thread=registers,
        architecture=_settings.arch,
        parameters=b"".join(value.ljust(syntax.padded(len(value)), b"\0") for value in values),
        allocations=engine.array_of(engine.AddressRange, allowed),
        allocation_count=len(allowed),
    )
    return functools.partial(_run, entry, handle, launch, arguments)


@functools.cache
def load(ptx):
    entry = syntax.parse(ptx.decode())
    return entry, to_engine(entry)


def to_engine(entry):
    return engine.load(*decoder.decode(entry))


def _live_tensors():
    """Where each allocation of PyTorch's starts and ends, to the byte that was asked for."""
    return [
        (block["address"], block["address"] + block["requested_size"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]


def _allocations_behind(values, live):
    """Those that the parameters point into. A tensor map, too, starts with its pointer."""
    addresses = {int.from_bytes(value[:8], "little") for value in values if len(value) >= 8}
    found = [(start, end) for start, end in live if any(start <= a < end for a in addresses)]
    for allocation in filter(None, map(driver.allocation_at, addresses)):
        if allocation.is_pinned:
            found.append((allocation.start, allocation.start + allocation.size))
    return found


def _run(entry, handle, launch, arguments):
    if not all(driver.allocation_at(start) for start, _ in arguments):
        raise LaunchError(f"{entry.name}: an argument's memory has been freed")
    launch.seed = next(_seeds)
    reports, multiplies = engine.run(handle, launch)
    history.kernels.append(entry.name)
    history.findings.update(Finding(report.problem, entry.name) for report in reports)
    history.multiplies += multiplies
    if fatal := [
        _describe(entry, report) for report in reports if report.problem not in _tolerated
    ]:
        raise LaunchError("\n".join(dict.fromkeys(fatal)))


def _describe(entry, report):
    indices = dict.fromkeys([report.earlier, report.later])
    places = " then ".join(source_lines.describe(entry, index) for index in indices)
    return f"{entry.name}: {report.problem}: {places}"
