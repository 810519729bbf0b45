"""A family whose candidates misbehave to order, and invented results. Neither is a measurement."""

import os
import signal
import time

import torch

from fusedformer.benchmarks.cases.ops import Implementation, check_whole, op_workload
from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.records import (
    Case,
    CaseResult,
    Ceilings,
    Measurement,
    Run,
    Target,
    Timing,
    Work,
)
from fusedformer.benchmarks.core.spec import OURS, Family, RefusedError
from fusedformer.benchmarks.run import runner
from fusedformer.kernels.norm.api import rms_norm


def formula(x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-5)


def fused(x):
    return rms_norm(x, x.shape[-1:], eps=1e-5)


def _raising(error):
    def call(x):
        raise error

    return call


BEHAVIOURS = {
    "fused": fused,
    "torch": formula,
    "scaled": lambda x: fused(x) * 1.01,
    "backward": lambda x: fused(x) + (x - x.detach()) / 100,
    "nan": lambda x: fused(x) * torch.nan,
    "missing": _raising(ModuleNotFoundError("No module named 'rival'")),
    "refuses": _raising(RefusedError("Has no such thing.")),
    "memory": _raising(torch.OutOfMemoryError("CUDA out of memory")),
    "raises": _raising(RuntimeError("boom")),
    "crashes": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda x: time.sleep(3600),
}


def _build(case, device):
    sets = [{"x": torch.randn(*case.sizes("rows", "width"), requires_grad=True)}]
    implementations = [
        Implementation(OURS, lambda: BEHAVIOURS[case.word("ours")]),
        Implementation("rival", lambda: BEHAVIOURS[case.word("rival")]),
        Implementation("naive", lambda: formula),
    ]
    work = {"forward": Work(bytes=512), "training": Work(bytes=1280)}
    return op_workload(device, sets, work, check_whole(formula), implementations)


TOY = Family(
    "T1",
    "toy",
    "a norm",
    [Target(2.0)],
    _build,
    defaults={"rows": 4, "width": 16, "ours": "fused", "rival": "torch", "dtype": "fp32"},
    standard=[{}],
    full=[],
    tiny=[{}, {"rows": 5}],
    words={"ours": list(BEHAVIOURS), "rival": list(BEHAVIOURS)},
)

_serve = runner.serve


def serve_with_toy(connection, job):
    FAMILIES[TOY.id] = TOY
    _serve(connection, job)


def run_of(*cases, kind="rehearsal", name=""):
    return Run(kind, name, "fusedformer bench", "2000-01-01T00:00:00+00:00", {}, list(cases))


def row(candidate, seconds, stage="training", spread=0.005, **others):
    role = "ours" if candidate.startswith(OURS) else "ceiling" if "copy" in candidate else "peer"
    timing = seconds and Timing(seconds, spread, 9)
    return Measurement(candidate, role, stage, device=timing, wall=timing, **others)


def invented(*rows, targets=(Target(2.0),), length=1024):  # noqa: B008
    case = Case("A1", {"length": length, "head_dim": 64, "dtype": "bf16"})
    work = {"forward": Work(10**11, 10**8), "training": Work(4 * 10**11, 3 * 10**8)}
    return CaseResult(case, list(targets), work, list(rows))


def invented_run(*results, name=""):
    run = run_of(*(result.case for result in results), kind="measurement", name=name)
    run.environment, run.results = {"card": "Invented"}, list(results)
    run.ceilings = Ceilings({"bf16": 8e14, "fp16": 8e14, "fp32": 5e13}, 3e12)
    return run
