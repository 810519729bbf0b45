"""Print the tables of docs/dispatch.md: host time over stock PyTorch's, as Markdown.

    python -m tests.support.simulator --no-values python scripts/host_time.py [OP OR MODEL ...]

It times the cases of `fusedformer bench H --suite full`, without their checks and other peers.
"""

import gc
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator

import torch
import triton

from fusedformer.benchmarks.cases.host_time import FAMILIES
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import current_device
from fusedformer.benchmarks.core.records import Case, Stage
from fusedformer.benchmarks.core.spec import OURS, Family

EFFORT = timing.Effort(sample_seconds=0.002, least=50, most=50, seconds=0.0)
# Enough calls to meet each length, and to record a plan for each class of them.
WARM_UP = {"fixed": 3, "changing": 70}
COLUMNS = [(stage, shapes) for stage in ("forward", "training") for shapes in WARM_UP]
HEADER = "Forward | on changing shapes | With backward | on changing shapes |"


def ratios(family: Family, case: Case, shapes: str) -> Iterator[tuple[str, Stage, float]]:
    """For each of our interfaces and each pass, its time over that of the code that it replaces."""
    device = current_device()
    workload = family.build(case, device.torch_device)
    ours = [candidate for candidate in workload.candidates if candidate.replaces]
    for stage in workload.work:
        timers = {}
        for name in {name for each in ours for name in (each.name, each.replaces)}:
            step = workload.start(workload.candidate(name), stage)
            timing.repeated(step, WARM_UP[shapes])()
            timers[name] = timing.host_timer(device, step, workload.rotation, EFFORT)
        # The machine's speed drifts, so each sample is compared with its rival's of the same turn.
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(EFFORT.most)]
        for each in ours:
            interface = each.name.removeprefix(OURS).strip()
            yield (
                interface,
                stage,
                statistics.median(t[each.name] / t[each.replaces] for t in turns),
            )


def print_rows(name: str, cases: list[tuple[Family, Case]]) -> None:
    rows: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for family, case in cases:
        decodes = case.word("mode") == "decoding"
        shapes = "changing" if decodes or case.word("inputs") == "changing" else "fixed"
        for interface, stage, ratio in ratios(family, case, shapes):
            detail = "padded" if case.word("inputs") == "padded" else interface
            detail = f"decoding, batch {case.size('batch')}" if decodes else detail
            rows[f"{name}, {detail}" if detail else name][stage, shapes] = f"{ratio:.2f}"
        gc.collect()
    for label, cells in rows.items():
        print("|", " | ".join([label, *(cells.get(each, "") for each in COLUMNS)]), "|", flush=True)


def print_table(title: str, families: list[Family], wanted: list[str]) -> None:
    by_name: dict[str, dict[str, tuple[Family, Case]]] = defaultdict(dict)
    for family in families:
        for case in map(family.case, [*family.standard, *family.full]):
            by_name[case.word(title.lower())][case.key] = family, case
    print(f"\n| {title} | {HEADER}\n|---{'|---:' * len(COLUMNS)}|")
    for name, cases in by_name.items():
        if name in wanted or not wanted:
            print_rows(name, list(cases.values()))


if __name__ == "__main__":
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}:"
    )
    print_table("Op", FAMILIES[:1], sys.argv[1:])
    print_table("Model", FAMILIES[1:], sys.argv[1:])
