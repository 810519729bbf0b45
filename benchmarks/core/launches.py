"""Which kernels a call launches, and how many."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.profiler import DeviceType

from fusedformer.benchmarks.core.device import Call, Device, simulated_launches
from fusedformer.kernels.runtime.launch import observe_launches


def count_launches(step: Call, device: Device) -> int | None:
    """Kernels, copies and fills in one call, those inside graphs included."""
    if not device.is_gpu:
        return None
    if device.simulated:
        before = simulated_launches()
        step()
        return simulated_launches() - before
    # Only the GPU's side, and no trace file: one call of a naive generator has 100,000 launches.
    device.synchronize()
    profiler = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
    with profiler:
        step()
        device.synchronize()
    events = cast(Any, profiler.kineto_results).events()
    count = sum(e.device_type() == DeviceType.CUDA and not e.is_user_annotation() for e in events)
    return count or None  # The profiler may not be allowed to see the GPU.


@contextlib.contextmanager
def fused_kernel_names() -> Iterator[set[str]]:
    """Collect the names of our kernels that start inside the block, but not their tensors."""
    names: set[str] = set()
    with observe_launches(lambda launch: names.add(launch.name)):
        yield names
