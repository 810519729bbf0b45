"""Where and with what a run was made."""

import platform
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from fusedformer.benchmarks.core.device import Device

_LIBRARIES = ("fusedformer", "torch", "triton", "transformers", "liger-kernel")
_SAME_TO_RESUME = ("device", "torch", "triton", "fusedformer", "commit")


def describe(device: Device) -> dict[str, str]:
    versions = {library: _version(library) for library in _LIBRARIES}
    return (
        device.describe() | {"python": platform.python_version()} | versions | {"commit": _commit()}
    )


def identity(environment: Mapping[str, str]) -> dict[str, str | None]:
    """What must not change between two sittings of one run, for its figures to be alike."""
    return {name: environment.get(name) for name in _SAME_TO_RESUME}


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _commit() -> str:
    root = Path(__file__).resolve().parents[2]
    # An installed copy may lie inside somebody else's repository, so do not let git search upwards.
    if not (root / ".git").exists():
        return "unknown"
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
