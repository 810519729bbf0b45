"""Running a step under torch.profiler."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn
from torch.autograd.profiler import record_function
from torch.profiler import ProfilerActivity, profile

from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.profile.trace import MODULE, STEP, Trace
from fusedformer.kernels.runtime.files import write_atomically


def record(step: Call, device: Device, keep: Path | None = None) -> Trace:
    """Profile one call of `step`. `keep` gets the trace, which Perfetto opens."""
    activities = [ProfilerActivity.CPU]
    if device.torch_device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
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


@contextlib.contextmanager
def module_ranges(model: nn.Module) -> Iterator[None]:
    """Put a profiler range around each call of a submodule. Numbered siblings share a name.

    Hooks would do, but `swap` does not fuse across a module that has one, so they would change
    what is being profiled. This watches Python's calls instead.
    """
    names = {
        id(module): re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or type(model).__name__
        for name, module in model.named_modules()
    }
    call_code = nn.Module._call_impl.__code__
    ranges: dict[FrameType, Any] = {}

    def watch(frame: FrameType, event: str, _: object) -> None:
        if frame.f_code is not call_code:
            return
        if event == "call" and (name := names.get(id(frame.f_locals["self"]))):
            ranges[frame] = record_function(MODULE + name).__enter__()
        elif event == "return" and frame in ranges:
            ranges.pop(frame).__exit__(None, None, None)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)
