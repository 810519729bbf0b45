"""What a child process does with one configuration: compile it, check it, or time it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import device_for
from fusedformer.benchmarks.core.records import Case, Timing
from fusedformer.benchmarks.core.spec import Workload
from fusedformer.benchmarks.run.workers import explain
from fusedformer.benchmarks.tune.search import Search, ragged_cases
from fusedformer.kernels import tiles as tables
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.offline.compiler import compile_for
from fusedformer.kernels.tiles import Tiles

_HARMLESS_SPILLS = 8
# Kernels that synchronise by hand can go wrong on some runs only.
_CHECKS = {"portable": 1, "hopper": 3, "pytorch": 0}
_HEAT = timing.Effort(sample_seconds=0.002, least=3, most=3)


class Entry(NamedTuple):
    search: Search
    tiles: Tiles
    device: torch.device = suite.META
    small: bool = False
    """Whether the times mean nothing, so that two samples will do."""


class Resources(NamedTuple):
    """Summed over every kernel of a call."""

    fits: bool
    spills: int
    serialised: int = 0


def compile_entry(entry: Entry) -> Resources | str:
    """Needs no GPU."""
    search = entry.search
    workload = suite.build(search.case, suite.META)
    try:
        with using(entry), compile_for(search.architecture) as binaries:
            for stage in workload.work:
                workload.start(workload.candidate(search.interface), stage)()
    except Exception as error:
        return explain(error)
    # Good attention tiles spill a few words outside their loops, which costs nothing.
    spills = (
        max(0, b.spills_in_loops - _HARMLESS_SPILLS) if b.matrix_loops else b.spilled_bytes
        for b in binaries
    )
    return Resources(
        all(b.fits for b in binaries), sum(spills), sum(b.serialised for b in binaries)
    )


def try_entry(entry: Entry) -> float | str:
    """Seconds per call, or why the tiles are wrong."""
    fault = _fault(entry, _workload(entry.search.case, entry.device))
    return f"wrong: {fault}" if fault else time_entries([entry], _HEAT)[entry.tiles].median


def try_ragged(entry: Entry) -> str | None:
    """Why the tiles are wrong on other lengths of the same variant, if they are."""
    for case in ragged_cases(entry.search.case):
        if fault := _fault(entry, suite.build(case, entry.device)):
            return f"wrong: at {case.shape}: {fault}"
    return None


def time_entries(entries: list[Entry], effort: timing.Effort | None = None) -> dict[Tiles, Timing]:
    search, _, device, small = entries[0]
    workload = _workload(search.case, device)
    effort = timing.LEAST_EFFORT if small else effort or timing.Effort()

    def timer(entry: Entry) -> timing.Timer:
        # On a GPU the timer replays a graph, which keeps the tiles that it was captured with.
        with using(entry):
            step = workload.start(workload.candidate(search.interface), search.stage)
            sample = timing.device_timer(device_for(device), step, workload.rotation, effort)
        return sample if device.type == "cuda" else using(entry)(sample)

    return timing.interleave({entry.tiles: timer(entry) for entry in entries}, effort)


@contextlib.contextmanager
def using(entry: Entry) -> Iterator[None]:
    tables.reload_tables()  # The winners so far are part of what is being checked.
    family = None if entry.search.between_families else "portable"
    with (
        tables.forced({entry.search.kernel: entry.tiles}, family=family),
        interpret(entry.device.type == "cpu"),
    ):
        yield


def _fault(entry: Entry, workload: Workload) -> str | None:
    with using(entry):
        for stage in list(workload.work) * _CHECKS[entry.tiles.family]:
            accuracy = workload.check(workload.candidate(entry.search.interface), stage)
            if accuracy is not None and accuracy.error > 1:
                return accuracy.note
    return None


_latest: dict[str, Workload] = {}


def _workload(case: Case, device: torch.device) -> Workload:
    """Only the latest is kept."""
    if case.key not in _latest:
        _latest.clear()
        _latest[case.key] = suite.build(case, device)
    return _latest[case.key]
