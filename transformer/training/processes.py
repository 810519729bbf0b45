"""The process around a run: its device, its place under `torchrun`, and being interrupted."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch import distributed as dist


def choose_device(name: str | None) -> torch.device:
    """The device called `name`, by default this process's GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"Expected the device to be cpu, cuda or cuda:N, got {name!r}.")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"Expected a GPU with index {index}, but PyTorch sees {torch.cuda.device_count()}. "
            "Use --device cpu, another index, or fewer processes."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` has started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C and SIGTERM into a request that the caller asks for between steps.

    Stopping inside a step could save half an update. Every rank must ask, and all get the same
    answer. A second Ctrl-C stops a lone process at once.
    """
    asked = threading.Event()
    together = dist.is_available() and dist.is_initialized()

    def note(number: int, frame: FrameType | None) -> None:
        if asked.is_set() and number == signal.SIGINT and not together:
            raise KeyboardInterrupt
        asked.set()

    def requested() -> bool:
        if not together:
            return asked.is_set()
        votes = torch.tensor(int(asked.is_set()))  # On the CPU, so that no GPU is waited for.
        dist.all_reduce(votes)
        return bool(votes)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
