"""Replaying a step as a CUDA graph, which costs the host one launch however many kernels it has."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedformer.kernels.runtime.torch_compat import abandon_capture

Result = TypeVar("Result")


class GraphCapturer:
    """Captures graphs that live and die together, on one side stream and into one memory pool.

    Sharing is safe in any order of replay, as long as a graph reads nothing that another made.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, step: Callable[[], Result]) -> Result:
        """Run `step` on the capture stream, for the set-up that libraries cannot do in a graph."""
        with self._on_side_stream():
            return step()

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """Return what repeats the device work of `step`. Capturing itself does none of it.

        If this raises, the current stream, the random state and the allocator are as they were.
        """
        graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection(), self._on_side_stream():
            self._reset_stream()
            try:
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    result = step()
            except BaseException:
                abandon_capture(self._device, self._pool)
                self._pool = torch.cuda.graph_pool_handle()
                self._reset_stream()
                raise

        def replay(owner: object = step) -> Result:
            """`owner` keeps alive the tensors whose addresses the graph holds."""
            graph.replay()
            return result

        return replay

    def _reset_stream(self) -> None:
        """Capture an empty graph on the side stream, and drop it. That has two effects.

        A dying graph frees its stream's cuBLAS workspace, even if another graph uses it, and
        streams are pooled (pytorch/pytorch#193402). With that workspace gone now, the next capture
        allocates one in its own pool, which lasts as long as its graph.

        And it takes the random generator out of the capture mode in which a failure leaves it.
        """
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_begin(capture_error_mode="thread_local")
            graph.capture_end()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector might free an older graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def renew_accumulators(leaves: Iterable[Tensor]) -> None:
    """Let the next forward pass make new autograd nodes for `leaves`, on the current stream.

    Any result that is still referenced keeps the old nodes alive, and a backward pass into them
    waits for the stream on which they were made, which a capture must not.
    """
    for leaf in leaves:
        data = leaf.data
        # A leaf forgets its node when its dtype changes.
        other = torch.float64 if data.dtype == torch.float32 else torch.float32
        leaf.data = data.new_empty(0, dtype=other)
        leaf.data = data


class _Graph(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], Tensor]


class Graphed:
    """`function`, with one graph for each set of input shapes that comes up twice.

    The first call with new shapes runs eagerly. That is the warm-up which a capture needs, and as
    it is a real call, no optimiser step, random number or batch is spent on warming up. The second
    call captures, and from then on calls replay. Random kernels draw afresh on each replay.

    `function` must not wait for the device, and anything that changes between calls must be one of
    its arguments or live in a tensor that is updated in place. Arguments that are not tensors are
    part of the shape. Tensors may come from the host, and reach `device` without a wait.

    The result of a replay is overwritten by the next call: copy what has to last.

    Args:
        function: From tensors and hashable values to one tensor.
        device: Where it runs. Anywhere but on CUDA, every call runs eagerly.
        enabled: If false, every call runs eagerly.
        limit: The most graphs to capture. Further shapes run eagerly.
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
        self._capturer = GraphCapturer(device) if enabled and device.type == "cuda" else None
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    @property
    def enabled(self) -> bool:
        """Whether calls are captured at all."""
        return self._capturer is not None

    @property
    def captures(self) -> int:
        """How many graphs have been captured."""
        return len(self._graphs)

    def __call__(self, *inputs: Any) -> Tensor:
        if self._capturer is None:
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
        if key not in self._warm:
            output = self._capturer.warm_up(lambda: self._function(*arguments))
            self._warm.add(key)
            return output
        replay = self._capturer.capture(lambda: self._function(*arguments))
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
