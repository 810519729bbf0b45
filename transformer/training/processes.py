"""The process around a run: its device, its place under `torchrun`, and being interrupted."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import torch
from torch import distributed as dist

# A closed terminal, and the warnings of job schedulers. They are left alone if they are handled or
# ignored already, as SIGHUP is under `nohup`.
_OTHER_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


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
    """Turn the signals that would end the process into a request, to be asked for between steps.

    Stopping inside a step could save half an update. Every rank must ask, and all get the same
    answer. A repeated signal changes nothing, as it could cut the saving short.
    """
    received = threading.Event()

    def requested() -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return received.is_set()
        votes = torch.tensor(int(received.is_set()), device="cpu")  # So that no GPU is waited for.
        dist.all_reduce(votes)
        return bool(votes)

    previous = {each: signal.signal(each, lambda *_: received.set()) for each in _ending_signals()}
    try:
        yield requested
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def _ending_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
    unclaimed = [each for each in others if signal.getsignal(each) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *unclaimed]
