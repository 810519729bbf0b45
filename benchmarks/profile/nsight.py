"""Nsight Compute on one launch of one kernel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.core.launches import fused_kernel_names
from fusedformer.benchmarks.profile.step import free_paths
from fusedformer.transformer.swap.api import swap


def run_ncu(target: str, kernel: str, folder: Path) -> Path:
    """Start this program again under `ncu`, and return the report that it wrote."""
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
        *(sys.executable, "-m", "fusedformer", "profile", "--under-ncu", "--", target),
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


def step_under_ncu(model: nn.Module, step: Call, device: Device) -> list[str]:
    """Swap, warm up, then run the one step that `ncu` looks at. Returns our kernels' names."""
    if device.torch_device.type != "cuda":
        raise ValueError("Nsight Compute needs a GPU, and there is none here.")
    swap(model)
    step()
    with torch.cuda.profiler.profile(), fused_kernel_names() as names:
        device.wall_seconds(step)
    return sorted(names)
