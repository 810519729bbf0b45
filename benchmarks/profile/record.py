"""Running a step under torch.profiler."""

import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from torch import nn
from torch.autograd.profiler import record_function
from torch.profiler import ProfilerActivity, profile

from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.model.calls import ModuleCall, OnReturn, watch_calls
from fusedformer.benchmarks.profile.trace import MODULE, ROOT, STEP, Trace
from fusedformer.kernels.runtime.files import write_atomically
from fusedformer.transformer.swap.report import name_pattern


def record(step: Call, device: Device, keep: Path | None = None) -> Trace:
    """Profile one call of `step`. `keep` gets the trace, which Perfetto opens."""
    activities = [ProfilerActivity.CPU]
    if device.is_gpu:
        activities.append(ProfilerActivity.CUDA)
    else:  # PyTorch's profiler would log the missing GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    device.synchronize()
    with profile(activities=activities, acc_events=True) as profiler:
        with record_function(STEP):
            step()
        device.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        if keep is not None:
            write_atomically(keep, path.read_bytes())
        return Trace(path)


def module_ranges(model: nn.Module) -> AbstractContextManager[None]:
    """Put a profiler range around each call of a submodule. Numbered siblings share a name."""

    def open_range(call: ModuleCall) -> OnReturn:
        name = name_pattern(call.name) or ROOT
        span = record_function(MODULE + name).__enter__()
        return lambda _: span.__exit__(None, None, None)

    return watch_calls(model, open_range)
