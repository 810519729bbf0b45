"""The one seam to the hardware: clocks, graph capture, memory counters, the description."""

import contextlib
import gc
import platform
import subprocess
import time
from collections.abc import Callable
from typing import cast

import torch

from fusedformer.transformer.graphs import CudaRecorder, Step

Call = Callable[[], object]


class Device:
    """Where work is measured. Every device has a wall clock; a GPU has more."""

    torch_device: torch.device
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

    def capture(self, call: Call) -> Call:
        """Something that repeats the device work of `call` without its host work."""
        return call

    def peak_bytes(self, call: Call) -> int | None:
        """Run `call`; the most memory it held at once, beyond what was held before."""
        call()
        return None

    def held_bytes(self) -> int:
        return 0

    def release(self) -> None:
        """Hand unused memory back, for the other workers."""
        gc.collect()

    def memory_bytes(self) -> int | None:
        return None

    def clock_mhz(self) -> int | None:
        return None

    def describe(self) -> dict[str, str]:
        return {"card": f"none ({platform.machine()} CPU)"}


class Cpu(Device):
    torch_device = torch.device("cpu")


class Meta(Device):
    """Builds a workload on meta tensors, to see what it would launch."""

    torch_device = torch.device("meta")


class Gpu(Device):
    """The current CUDA device."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self._properties = torch.cuda.get_device_properties(self.torch_device)
        self.cache_bytes = self._properties.L2_cache_size

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def device_seconds(self, call: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Keeps the card busy while the host queues the rest, so launch latency is not counted.
        torch.cuda._sleep(400_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def capture(self, call: Call) -> Call:
        recorder, step = CudaRecorder(self.torch_device), cast(Step, call)
        # cuBLAS and cuDNN set up their state per stream, which they cannot do while capturing.
        recorder.rehearse(step)
        replay = recorder.record(step)

        def replay_and_hold(owner: Call = call) -> None:
            """`owner` keeps alive the tensors whose addresses the graph holds."""
            replay()

        return replay_and_hold

    def peak_bytes(self, call: Call) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = self.held_bytes()
        call()
        return torch.cuda.max_memory_allocated() - before

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def memory_bytes(self) -> int | None:
        return int(self._properties.total_memory)

    def clock_mhz(self) -> int | None:
        clock = self._query("clocks.sm")[0]
        return int(clock) if clock.isdigit() else None

    def describe(self) -> dict[str, str]:
        card = self._properties
        driver, sm, memory, power = self._query(
            "driver_version", "clocks.max.sm", "clocks.max.memory", "power.limit"
        )
        return {
            "card": card.name,
            "architecture": f"sm_{card.major}{card.minor}",
            "multiprocessors": str(card.multi_processor_count),
            "memory, GiB": f"{card.total_memory / 2**30:.0f}",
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

    def _query(self, *fields: str) -> list[str]:
        """Ask nvidia-smi. The card goes by UUID, as `CUDA_VISIBLE_DEVICES` renumbers them."""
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
    return Gpu() if torch.cuda.is_available() else Cpu()
