"""One sitting of `bench`: start or reopen a run, carry it out, and keep its files."""

import datetime
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fusedformer.benchmarks.cases import suite as catalogue
from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import environment, storage, timing
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import BenchRun, Case, CaseResult, Kind, Options
from fusedformer.benchmarks.model.interpreter import MAX_SECONDS, estimated_seconds
from fusedformer.benchmarks.model.loading import find_function
from fusedformer.benchmarks.run.from_model import ModelSource, model_and_step, plan_for
from fusedformer.benchmarks.run.runner import Limits, run_cases
from fusedformer.benchmarks.run.trial import Doing, Peer, TrialSpec, is_small
from fusedformer.kernels.runtime.backend import architecture

UNFINISHED = 75
"""The exit code of a command whose budget ran out: sysexits.h's "try again"."""


def kind_of_run(device: Device, dry_run: bool) -> Kind:
    if dry_run:
        return "dry run"
    if not device.is_gpu:
        return "checks"
    return "simulation" if device.simulated else "measurement"


def begin(
    device: Device,
    families: Sequence[str],
    suite: catalogue.Suite,
    changes: Options,
    *,
    from_model: ModelSource | None = None,
    swap_options: Mapping[str, object] = {},
    dry_run: bool = False,
    name: str = "",
    seed: int = 0,
    kernels: str | None = None,
    peers: Sequence[str] = (),
) -> BenchRun:
    """Plan a run. `changes` are the user's sizes: of the families, or else of `from_model`."""
    kind = kind_of_run(device, dry_run)
    chosen, _ = catalogue.runnable(catalogue.select(families))
    if from_model is not None:
        plan = plan_for(*model_and_step(from_model, device, changes), chosen, swap_options)
    elif changes and not families:
        raise ValueError("Your own sizes or dtype need a family, as in `long --shape length=777`.")
    else:
        tiny = is_small(kind, device)
        plan = catalogue.plan(chosen, suite, seed=seed, tiny=tiny, changes=changes)
    if not plan:
        raise ValueError("The quick suite has no case of those families. Use --suite standard.")
    for case in plan:
        if case.origin == "user" and not device.is_gpu:
            _require_small(case)
    if kernels == "hopper" and not (device.is_gpu and architecture(device.torch_device) == 90):
        raise ValueError(
            "--kernels hopper needs a GPU of compute capability 9.0, such as an H100; "
            "this machine has none. Leave the option out."
        )
    others = {case.family for case in plan if FAMILIES[case.family].metric != "device"}
    if peers and others:
        raise ValueError(
            f"A peer of yours stands beside a single op, and not in {', '.join(sorted(others))}. "
            "Name its family, as in `bench long --peer file.py:function`."
        )
    command = shlex.join(["fusedformer", *sys.argv[1:]])
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    here, brief = environment.describe(device), suite == "quick"
    return BenchRun(kind, name, command, started, here, plan, seed, kernels, brief, list(peers))


def _require_small(case: Case) -> None:
    if sum(map(estimated_seconds, catalogue.launches_of(case))) > MAX_SECONDS:
        raise ValueError(
            f"Without a GPU the kernels run in Triton's interpreter, and `{case.key}` would take "
            f"it over {MAX_SECONDS:g} s. Choose smaller sizes, or run this on a GPU."
        )


def reopen(path: Path, device: Device) -> BenchRun:
    """The run in `path`, if it can go on here without mixing unlike figures."""
    run = storage.load(path)
    there = environment.identity(run.environment)
    for name, here in environment.identity(environment.describe(device)).items():
        if there[name] != here:
            raise ValueError(
                f"{path} was started with {name} {there[name]}, and this is {here}. "
                "Start a new run, and set the two side by side with `compare`."
            )
    for case in run.pending:
        if case.family not in FAMILIES:
            raise ValueError(f"{path} plans the unknown family {case.family!r}. Start a new run.")
    return run


def destination(run: BenchRun, output: Path | None) -> Path | None:
    """Where a new run's results go. Checks alone are not stored."""
    if run.kind == "checks":
        if output:
            raise ValueError(
                "There are no results to write without a GPU. Leave out --output, or add "
                "--dry-run to try the reports."
            )
        return None
    path = output or Path("fusedformer-results")
    if path.suffix != ".json":
        label = run.environment["device"] if run.kind == "measurement" else run.kind
        stamp = re.sub(r"[-:]", "", run.started[:19])
        path /= f"{re.sub(r'[^a-z0-9]+', '-', label.lower())}-{stamp}.json"
    for taken in filter(Path.exists, (path.with_suffix(end) for end in (".json", ".md", ".html"))):
        raise ValueError(f"{taken} exists. Choose another --output, or go on with --resume.")
    return path


def start(run: BenchRun, peers: Mapping[str, Peer], path: Path | None) -> None:
    """Fail now, not after the first case, if a peer cannot be found or the file written."""
    for peer in peers.values():
        if isinstance(peer, str):
            find_function(peer)
    if path:
        storage.save(run, path)


def carry_out(
    run: BenchRun,
    device: Device,
    limits: Limits,
    peers: Mapping[str, Peer],
    path: Path | None,
    say: Callable[[str], None] = lambda activity: None,
) -> Iterator[CaseResult]:
    """Run what is pending. Each result is added to `run`, and saved if there is a `path`."""
    on_device = any(FAMILIES[case.family].metric == "device" for case in run.pending)
    if run.kind != "checks" and run.ceilings is None and on_device:
        say("measuring the GEMM and copy ceilings")
        effort = timing.LEAST_EFFORT if is_small(run.kind, device) else timing.Effort()
        run.ceilings = timing.measure_ceilings(device, effort)
        device.release()

    def report(case: Case, doing: Doing) -> None:
        say(f"{case.family}: {doing.activity} of {doing.candidate}")

    specs = [
        TrialSpec(case, run.kind, run.seed, run.kernels, run.brief, peers) for case in run.pending
    ]
    for result in run_cases(specs, device, limits, report):
        run.results.append(result)
        if path:
            storage.save(run, path)
        yield result
