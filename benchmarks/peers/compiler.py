"""`torch.compile` as a peer."""

from collections.abc import Callable
from typing import Any

import torch

from fusedformer.benchmarks.core.spec import Candidate


def compiled(function: Callable[..., Any], device: torch.device, **options: Any) -> Any:
    """`function` compiled for one shape. Without a GPU it is traced, but no code is generated."""
    if device.type != "cuda":
        return torch.compile(function, backend="aot_eager", dynamic=False)
    return torch.compile(function, dynamic=False, **options)


def compiled_peer(function: Callable[..., Any], device: torch.device, **options: Any) -> Candidate:
    return Candidate("compile", lambda: compiled(function, device, **options), compiles=True)
