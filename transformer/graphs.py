"""Replaying a step as a CUDA graph, which costs the host one launch however many kernels it has."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Step = Callable[[], Tensor]


class Recorder(Protocol):
    """The part of graph capture that needs a device."""

    def rehearse(self, step: Step) -> Tensor:
        """Run `step` for real, in the setting in which it will be recorded."""

    def record(self, step: Step) -> Step:
        """Return what repeats the device work of `step`. Recording itself does none of it."""


class CudaRecorder:
    """Records on one side stream, into one memory pool that all its graphs share.

    Sharing is safe in any order of replay, as long as a graph reads nothing that another made.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, step: Step) -> Tensor:
        with self._aside():
            return step()

    def record(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might free an older graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def recorder_for(device: torch.device) -> Recorder | None:
    """What records graphs on `device`, if anything does."""
    return CudaRecorder(device) if device.type == "cuda" else None


class _Graph(NamedTuple):
    inputs: list[Any]
    replay: Step


class Graphed:
    """`function`, with one graph for each set of input shapes that comes up twice.

    The first call with new shapes runs as it is. That is the warm-up which a capture needs, and as
    it is a real call, no optimiser step, random number or batch is spent on warming up. The second
    call records, and from then on calls replay. Random kernels draw afresh on each replay.

    `function` must not wait for the device, and anything that changes between calls must be one of
    its arguments or live in a tensor that is updated in place. Arguments that are not tensors are
    part of the shape. Tensors may come from the host, and reach `device` without a wait.

    The result of a replay is overwritten by the next call: copy what has to last.

    Args:
        function: From tensors and hashable values to one tensor.
        device: Where it runs. Anywhere but on CUDA, every call runs as it is.
        enabled: If false, every call runs as it is.
        limit: The most graphs to record. Further shapes run as they are.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        device: torch.device,
        *,
        enabled: bool = True,
        limit: int = 32,
    ) -> None:
        self._function, self._device, self._limit = function, device, limit
        self._recorder = recorder_for(device) if enabled else None
        self._rehearsed: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    @property
    def captures(self) -> int:
        """How many graphs have been recorded."""
        return len(self._graphs)

    def __call__(self, *inputs: Any) -> Tensor:
        if self._recorder is None:
            return self._function(*self._on_device(inputs))
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in inputs)
        if (graph := self._graphs.get(key)) is not None:
            for static, x in zip(graph.inputs, inputs, strict=True):
                if isinstance(x, Tensor):
                    static.copy_(self._pinned(x), non_blocking=True)
            return graph.replay()
        arguments = self._on_device(inputs, copy=True)
        if len(self._graphs) >= self._limit:
            return self._function(*arguments)
        if key not in self._rehearsed:
            output = self._recorder.rehearse(lambda: self._function(*arguments))
            self._rehearsed.add(key)
            return output
        replay = self._recorder.record(lambda: self._function(*arguments))
        self._graphs[key] = _Graph(arguments, replay)
        return replay()

    def _on_device(self, inputs: tuple[Any, ...], *, copy: bool = False) -> list[Any]:
        def moved(x: Tensor) -> Tensor:
            return self._pinned(x).to(self._device, non_blocking=True, copy=copy).contiguous()

        return [moved(x) if isinstance(x, Tensor) else x for x in inputs]

    def _pinned(self, x: Tensor) -> Tensor:
        """A copy from pageable memory would wait for the stream's earlier work."""
        return x.contiguous().pin_memory() if x.is_cpu and self._device.type == "cuda" else x


def bucket(size: int, smallest_step: int = 1) -> int:
    """Round `size` up to one of eight values per doubling, so that few shapes need a graph.

    That wastes at most an eighth, or `smallest_step`.
    """
    step = max(smallest_step, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step
