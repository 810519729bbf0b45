"""A family whose candidates misbehave to order, and invented results. Neither is a measurement."""

import os
import signal
import time

import torch

from fusedformer.benchmarks.cases.ops import OpWorkload, check_whole
from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.records import (
    BenchRun,
    Case,
    CaseResult,
    Ceilings,
    Measurement,
    Target,
    Timing,
    Work,
)
from fusedformer.benchmarks.core.spec import OURS, Candidate, Family, RefusedError, ours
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
    inputs = {"x": torch.randn(*case.sizes("rows", "width"), device=device, requires_grad=True)}
    candidates = [
        ours("", lambda: BEHAVIOURS[case.word("ours")]),
        Candidate("rival", lambda: BEHAVIOURS[case.word("rival")]),
        Candidate("naive", lambda: formula),
    ]
    work = {"forward": Work(bytes=512), "training": Work(bytes=1280)}
    return OpWorkload(work, candidates, inputs=inputs, checker=check_whole(formula))


TOY = Family(
    "toy",
    "T1",
    "a norm",
    [Target(2.0)],
    _build,
    defaults={"rows": 4, "width": 16, "ours": "fused", "rival": "torch", "dtype": "fp32"},
    tiny=[{}, {"rows": 5}],
    words={"ours": list(BEHAVIOURS), "rival": list(BEHAVIOURS)},
)

_serve = runner.serve


def serve_with_toy(*arguments):
    FAMILIES[TOY.name] = TOY
    _serve(*arguments)


def tiny(family, index=0, **changes):
    return FAMILIES[family].case(FAMILIES[family].tiny[index] | changes)


def build(case, device="cpu"):
    return FAMILIES[case.family].build(case, torch.device(device))


def rows_of(result, name):
    return [row for row in result.measurements if row.candidate == name]


def run_of(*cases, kind="dry run", name=""):
    return BenchRun(kind, name, "fusedformer bench", "2000-01-01T00:00:00+00:00", {}, list(cases))


def row(candidate, seconds, stage="training", spread=0.005, **others):
    role = "ours" if candidate.startswith(OURS) else "ceiling" if "copy" in candidate else "peer"
    timing = seconds and Timing(seconds, spread, 9)
    return Measurement(candidate, role, stage, device=timing, wall=timing, **others)


def invented(*rows, targets=(Target(2.0),), length=1024):  # noqa: B008
    case = Case("padded", {"length": length, "head_dim": 64, "dtype": "bf16"})
    work = {"forward": Work(10**11, 10**8), "training": Work(4 * 10**11, 3 * 10**8)}
    return CaseResult(case, list(targets), work, list(rows))


def invented_run(*results, name=""):
    run = run_of(*(result.case for result in results), kind="measurement", name=name)
    run.environment, run.results = {"device": "Invented"}, list(results)
    run.ceilings = Ceilings({"bf16": 8e14, "fp16": 8e14, "fp32": 5e13}, 3e12)
    return run
