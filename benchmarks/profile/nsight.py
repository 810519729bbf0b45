"""Nsight Compute on one launch of one kernel."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.core.launches import fused_kernel_names
from fusedformer.benchmarks.model.passes import evaluating, with_backward
from fusedformer.benchmarks.model.sides import both_sides
from fusedformer.benchmarks.profile.files import free_paths


def run_ncu(arguments: list[str], kernel: str, folder: Path) -> Path:
    """Start `fusedformer profile` with `arguments` under `ncu`, and return its report."""
    if not re.fullmatch(r"\w+", kernel):
        raise ValueError(
            f"Expected a kernel's name after --ncu, got {kernel!r}. "
            "`fusedformer profile` lists the names."
        )
    ncu = shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")
    if ncu is None:
        raise ValueError("--ncu needs Nsight Compute, and `ncu` is not on the PATH. Install it.")
    folder.mkdir(parents=True, exist_ok=True)
    (report,) = free_paths(folder.resolve(), kernel, [".ncu-rep"])
    command = [
        *(ncu, "--set", "full", "--import-source", "yes", "--profile-from-start", "off"),
        *("--kernel-name", f"regex:{kernel}", "--launch-count", "1"),
        *("--export", str(report).replace("%", "%%")),  # ncu expands macros such as %p.
        *(sys.executable, "-m", "fusedformer", "profile", "--under-ncu", *arguments),
    ]
    # The child must find this copy of the package, also if it is not installed.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    code = subprocess.run(command, env=environment, check=False).returncode
    if code or not report.exists():
        raise ValueError(
            f"ncu wrote no report (exit code {code}). See its messages above, and check that a "
            f"kernel named like {kernel!r} runs in this step."
        )
    subprocess.run([ncu, "--import", str(report), "--page", "details"], check=False)
    return report


def step_under_ncu(
    model: nn.Module, step: Call, device: Device, inference: bool, swap_options: Mapping[str, Any]
) -> list[str]:
    """Swap, warm up, then run the one step that `ncu` looks at. Returns our kernels' names."""
    if not device.is_gpu:
        raise ValueError("Nsight Compute needs a GPU, and there is none here.")
    with both_sides(model, swap_options) as sides, evaluating(model, inference):
        run = with_backward(model, step)
        sides.after()
        run()
        with torch.cuda.profiler.profile(), fused_kernel_names() as names:
            device.wall_seconds(run)
    return sorted(names)
