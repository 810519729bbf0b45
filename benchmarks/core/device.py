"""The one seam to the hardware: clocks, graph capture, memory counters, the description."""

import contextlib
import ctypes
import gc
import platform
import subprocess
import time
from collections.abc import Callable

import torch

from fusedformer.kernels.runtime.torch_compat import spin_device
from fusedformer.transformer.graphs import GraphCapturer

Call = Callable[[], object]

ASSUMED_LAUNCH_SECONDS = 3.5e-6
"""What a launch is taken to cost in a real driver. The simulated one returns at once."""

_DEFAULT_POOL = (0, 0)


class Device:
    """Where work is measured. Every device has the host's clocks; a GPU has more."""

    torch_device: torch.device
    is_gpu = False
    simulated = False
    computes = True
    """False on a simulator that only counts launches and memory."""
    cache_bytes = 0
    """Inputs are rotated until they are twice this size."""

    def synchronize(self) -> None:
        """Wait for queued work. Raises if a kernel has left the device unusable."""

    def wall_seconds(self, call: Call) -> float:
        self.synchronize()
        start = time.perf_counter()
        call()
        self.synchronize()
        return time.perf_counter() - start

    def device_seconds(self, call: Call) -> float:
        return self.wall_seconds(call)

    def host_seconds(self, call: Call) -> float:
        """The CPU time that it takes to queue `call`. Other processes do not add to it."""
        self.synchronize()
        with _backward_on_this_thread():
            start = time.thread_time()
            call()
            return time.thread_time() - start

    def capture(self, call: Call) -> Call:
        """Something that repeats the device work of `call` without its host work."""
        return call

    def peak_bytes(self, call: Call) -> int | None:
        """Run `call`; the most memory it held at once, beyond what was held before."""
        call()
        return None

    def held_bytes(self) -> int:
        """Memory that nothing else can use: live tensors, and all that CUDA graphs reserve."""
        return 0

    def release(self) -> None:
        """Hand unused memory back, for the other workers."""

    def memory_bytes(self) -> int | None:
        return None

    def clock_mhz(self) -> int | None:
        return None

    def describe(self) -> dict[str, str]:
        return {"device": f"{platform.machine()} CPU"}


class Cpu(Device):
    torch_device = torch.device("cpu")


class Gpu(Device):
    """The current CUDA device."""

    is_gpu = True

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self._properties = torch.cuda.get_device_properties(self.torch_device)
        self.simulated = "simulated" in self._properties.name.lower()
        if self.simulated:
            self.computes = bool(torch.ones((), device=self.torch_device))
        else:
            self.cache_bytes = self._properties.L2_cache_size

    @staticmethod
    def is_present() -> bool:
        return torch.cuda.is_available()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def device_seconds(self, call: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Keeps the GPU busy while the host queues the rest, so launch latency is not counted.
        spin_device(400_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def host_seconds(self, call: Call) -> float:
        if not self.simulated:
            return super().host_seconds(call)
        before = simulated_launches()
        seconds = super().host_seconds(call)
        return seconds + (simulated_launches() - before) * ASSUMED_LAUNCH_SECONDS

    def capture(self, call: Call) -> Call:
        capturer = GraphCapturer(self.torch_device)
        capturer.warm_up(call)
        return capturer.capture(call)

    def peak_bytes(self, call: Call) -> int | None:
        self._flush_autograd()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with _backward_on_this_thread():
            call()
        return torch.cuda.max_memory_allocated() - before

    def held_bytes(self) -> int:
        self._flush_autograd()
        # The allocator counts a graph's temporaries as free, yet lends them to nobody else.
        idle_in_graphs: int = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["segment_pool_id"] != _DEFAULT_POOL
            and segment["device"] == self.torch_device.index
        )
        return torch.cuda.memory_allocated() + idle_in_graphs

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def memory_bytes(self) -> int | None:
        return int(self._properties.total_memory)

    def clock_mhz(self) -> int | None:
        clock = self._query("clocks.sm")[0]
        return int(clock) if clock.isdigit() else None

    def describe(self) -> dict[str, str]:
        gpu = self._properties
        driver, sm, memory, power = self._query(
            "driver_version", "clocks.max.sm", "clocks.max.memory", "power.limit"
        )
        return {
            "device": gpu.name,
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "multiprocessors": str(gpu.multi_processor_count),
            "memory, GiB": f"{gpu.total_memory / 2**30:.0f}",
            "highest SM clock, MHz": sm,
            "highest memory clock, MHz": memory,
            "power limit, W": power,
            "driver": driver,
            "cuda": str(torch.version.cuda),
            "fp32 matmul precision": torch.backends.cuda.matmul.fp32_precision.replace(
                "none", "ieee"
            ),
            "cudnn": str(torch.backends.cudnn.version()),
        }

    def _flush_autograd(self) -> None:
        """Make autograd's thread let go of the last gradients, by giving it an empty task.

        It holds them for a moment after `backward` returns, so they would count as held.
        """
        with torch.inference_mode(False), torch.enable_grad():
            empty = torch.empty(0, device=self.torch_device, requires_grad=True)
            torch.autograd.grad(empty.neg(), empty, empty)

    def _query(self, *fields: str) -> list[str]:
        """Ask nvidia-smi. The GPU goes by UUID, as `CUDA_VISIBLE_DEVICES` renumbers them."""
        command = [
            "nvidia-smi",
            f"--id=GPU-{self._properties.uuid}",
            f"--query-gpu={','.join(fields)}",
            "--format=csv,noheader,nounits",
        ]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
            values = [value.strip() for value in done.stdout.split(",")]
            if len(values) == len(fields):
                return values
        return ["unknown"] * len(fields)


def current_device() -> Device:
    return Gpu() if Gpu.is_present() else Cpu()


def device_for(torch_device: torch.device) -> Device:
    return Gpu() if torch_device.type == "cuda" else Cpu()


def simulated_launches() -> int:
    """Kernels, copies and fills so far, as the simulator's stand-in driver counts them."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "sim_launches").value


def _backward_on_this_thread() -> contextlib.AbstractContextManager[None]:
    return torch.autograd.set_multithreading_enabled(False)
