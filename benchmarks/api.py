"""`ff.bench`: the benchmarks from Python."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from fusedformer.benchmarks.cases import suite as catalogue
from fusedformer.benchmarks.core.device import current_device
from fusedformer.benchmarks.core.records import BenchRun, CaseResult
from fusedformer.benchmarks.model.state import generators_preserved
from fusedformer.benchmarks.report import tables
from fusedformer.benchmarks.report.document import plain_text
from fusedformer.benchmarks.report.files import write_reports
from fusedformer.benchmarks.run import session
from fusedformer.benchmarks.run.from_model import ModelSource
from fusedformer.benchmarks.run.runner import Limits
from fusedformer.benchmarks.run.trial import Peer


@dataclass(frozen=True)
class BenchReport:
    """The result of `bench`. Printing it gives the tables of `fusedformer bench`."""

    run: BenchRun

    @property
    def ok(self) -> bool:
        """False if fusedformer, or a peer of yours, was wrong or failed."""
        return not self.run.has_problems

    @property
    def results(self) -> list[CaseResult]:
        return self.run.results

    def __str__(self) -> str:
        timed = self.results if self.run.kind != "checks" else []
        details = [tables.details(self.run, result) for result in timed]
        return plain_text([*details, *tables.summary(self.run)])

    __repr__ = __str__


@generators_preserved()
@torch.enable_grad()
def bench(
    *families: str,
    peers: Sequence[Peer] | Mapping[str, Peer] = (),
    shape: Mapping[str, int | str] | None = None,
    from_model: ModelSource | None = None,
    suite: catalogue.Suite = "standard",
    seed: int = 0,
    dry_run: bool = False,
    output: str | Path | None = None,
) -> BenchReport:
    """Check, and on a GPU time, the cases of `families`, in this process.

    Args:
        families: Their names, as `fusedformer bench --list` gives them.
        peers: Your own functions for the same work, or `"file.py:function"`. A dict names them.
        shape: Your own sizes and options, as in `{"length": 777, "dtype": "fp16"}`.
        from_model: Take the cases from the calls of `(model, step)`, or of a model that is named
            as for `fusedformer check`, with its batch, length and dtype in `shape`. Any
            `families` then choose among the cases.
        suite: `"quick"` leaves out what needs `torch.compile`; `"full"` sweeps the sizes.
        seed: Draws the data and the odd sizes.
        dry_run: Go through the peers and the timing at tiny sizes, also without a GPU.
        output: A new `.json` file, or a folder, for the results and their two reports.
    """
    if not (families or from_model) or not all(isinstance(family, str) for family in families):
        raise TypeError('bench expects the names of families, as in bench("long", peers=[mine]).')
    if suite not in ("quick", "standard", "full"):
        raise ValueError(f"Expected suite to be quick, standard or full, got {suite!r}.")
    device, named = current_device(), _by_name(peers)
    run = session.begin(
        device,
        families,
        suite,
        dict(shape or {}),
        from_model=from_model,
        dry_run=dry_run,
        seed=seed,
        peers=list(named),
    )
    run.command = "ff.bench"
    path = session.destination(run, Path(output)) if output else None
    session.start(run, named, path)
    # The cases make their batches on the CPU. A needless `torch.device` would slow every call.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        list(session.carry_out(run, device, Limits(), named, path))
    if path:
        write_reports(run, path)
    return BenchReport(run)


def _by_name(peers: Sequence[Peer] | Mapping[str, Peer]) -> dict[str, Peer]:
    if isinstance(peers, str) or callable(peers):
        raise TypeError("Expected a list or a dict of peers, got a single one. Put it in a list.")
    named = dict(peers) if isinstance(peers, Mapping) else {_name(peer): peer for peer in peers}
    if len(named) < len(peers):
        raise ValueError("Two peers have the same name. Pass a dict from names to functions.")
    for name, peer in named.items():
        if not (isinstance(peer, str) or callable(peer)):
            raise TypeError(f"Expected the peer {name} to be a function, got {peer!r}.")
    return named


def _name(peer: Peer) -> str:
    return peer if isinstance(peer, str) else getattr(peer, "__name__", type(peer).__name__)
