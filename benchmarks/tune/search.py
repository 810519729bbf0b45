"""What there is to tune: each variant of each kernel, and the case that stands for it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.cases.attention_workloads import DROP_IN
from fusedformer.benchmarks.core.records import Case, Stage, Timing
from fusedformer.benchmarks.core.spec import OURS
from fusedformer.benchmarks.core.speedup import Speedup
from fusedformer.kernels import tiles as tables
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.tiles import Tiles


@dataclass(frozen=True)
class Search:
    kernel: str
    variant: str
    architecture: int
    case: Case
    interface: str
    """The candidate of the case's workload that asks for these tiles."""
    stage: Stage
    default: Tiles
    present: Tiles
    candidates: tuple[Tiles, ...]
    """Starts with the present tiles."""

    @property
    def key(self) -> str:
        return f"{self.kernel}: {self.variant}"

    @property
    def between_families(self) -> bool:
        """Whether it chooses between the portable kernels and others."""
        return any(tiles.family != "portable" for tiles in self.candidates)

    @property
    def against_pytorch(self) -> bool:
        return any(tiles.family == "pytorch" for tiles in self.candidates)


@dataclass
class Finding:
    search: Search
    dropped: dict[Tiles, str] = field(default_factory=dict)
    times: dict[Tiles, Timing] = field(default_factory=dict)
    """Of the finalists."""

    @property
    def best(self) -> Tiles | None:
        """The present tiles, unless others beat them beyond the noise or they failed."""
        fastest = min(self.times, key=lambda tiles: self.times[tiles].median, default=None)
        present = self.times.get(self.search.present)
        if fastest is None or present is None:
            return fastest
        beaten = Speedup.between(present, self.times[fastest]).significant
        return fastest if beaten else self.search.present

    @property
    def reasons(self) -> Counter[str]:
        return Counter(reason.partition(":")[0] for reason in self.dropped.values())


def find_searches(
    cases: Sequence[Case], architecture: int, kernel: str = "", most: int | None = None
) -> list[Search]:
    """Each variant that `cases` ask tiles for, with the first case that does.

    In each case the portable kernels come first, then other families against them, and last
    PyTorch against the best of ours.
    """
    searches: dict[str, Search] = {}
    for case in cases:
        found = [search for search in _searches_of(case, architecture) if kernel in search.kernel]
        for search in sorted(found, key=lambda s: (s.against_pytorch, s.between_families)):
            limited = dataclasses.replace(search, candidates=search.candidates[:most])
            searches.setdefault(search.key, search if search.between_families else limited)
    return list(searches.values())


def ragged_cases(case: Case) -> list[Case]:
    """`case` with lengths that end inside a tile, where the kernels take other paths.

    One is odd. The other keeps rows aligned to 16 bytes, and has fewer queries than keys.
    """
    name = "length" if "length" in case.options else "rows"
    size = case.size(name)
    odd, aligned = max(1, (size - 7) | 1), size - 8 * min(7, size // 32)
    if "q_length" in case.options:
        queries = case.size("q_length")
        return [case.changed(length=n, q_length=min(n, queries)) for n in (odd, aligned)]
    fewer_queries = {"q_length": max(1, aligned - 3)} if _may_have_fewer_queries(case) else {}
    return [case.changed(**{name: odd}), case.changed(**{name: aligned}, **fewer_queries)]


def store(finding: Finding, path: Path, tuned_on: dict[str, str]) -> bool:
    """Put the best tiles into the table at `path`, unless the default needs no entry.

    Who won against PyTorch is always stored: the default there is only an assumption.
    """
    search, best = finding.search, finding.best
    if best is None or (best == search.default == search.present and not search.against_pytorch):
        return False
    tables.update_table(path, {search.kernel: {search.variant: best}}, tuned_on)
    return True


def _may_have_fewer_queries(case: Case) -> bool:
    takes_option = "q_length" in suite.FAMILIES[case.family].optional
    decodes = suite.build(case, suite.META).last_stage == "forward"
    return takes_option and case.word("level") != "module" and not decodes


def _searches_of(case: Case, architecture: int) -> Iterator[Search]:
    workload = suite.build(case, suite.META)
    calls = [(OURS, stage) for stage in workload.work]
    if any(candidate.name == f"{OURS} {DROP_IN}" for candidate in workload.candidates):
        calls.append((f"{OURS} {DROP_IN}", workload.last_stage))
    for interface, stage in calls:
        # An entry for another family would keep the portable kernels from asking for their tiles.
        with (
            dry_run(architecture),
            tables.forced(family="portable"),
            tables.watch_lookups() as seen,
        ):
            workload.start(workload.candidate(interface), stage)()
        for tunable, _, variant in seen:
            default, present = (f(architecture, variant) for f in (tunable.default, tunable.tiles))
            candidates = dict.fromkeys(
                [present, default, *tunable.candidates(architecture, variant)]
            )
            yield Search(
                tunable.kernel,
                str(variant),
                architecture,
                case,
                interface,
                stage,
                default,
                present,
                tuple(candidates),
            )
