"""Without a GPU: skipping the kernels, and refusing what Triton's interpreter is too slow for."""

import contextlib
import math
from collections.abc import Callable, Iterator

from fusedformer.benchmarks.model.routes import is_attention, tensors_of
from fusedformer.kernels.runtime.backend import offline
from fusedformer.kernels.runtime.launch import Launch, ceil_div

MAX_SECONDS = 120.0

# Seconds in the interpreter, on one x86 core. They need only be right within a small factor.
_PER_PROGRAM = 2e-3
_PER_ELEMENT = 1e-6
_PER_TILE = 8e-3
_TILE = (128, 32)  # Queries and keys.


class _TooLongError(BaseException):
    """Ends the dry run, also through a step that catches exceptions."""


@contextlib.contextmanager
def kernels_run_by(run: Callable[[Launch], None]) -> Iterator[None]:
    """Inside `interpret`, give the launches to `run` in place of the interpreter."""
    interpreter, offline.run_interpreted = offline.run_interpreted, run
    try:
        yield
    finally:
        offline.run_interpreted = interpreter


def require_within(
    max_seconds: float, run: Callable[[contextlib.AbstractContextManager[None]], object]
) -> None:
    """`run` the step with its kernels skipped, and stop as soon as they add up to too much."""
    total = 0.0

    def add(launch: Launch) -> None:
        nonlocal total
        total += estimated_seconds(launch)
        if total > max_seconds:
            raise _TooLongError

    try:
        run(kernels_run_by(add))
    except _TooLongError:
        raise ValueError(
            "Without a GPU the kernels run in Triton's interpreter, and this batch would take it "
            f"over {max_seconds:g} s. Check one or two sequences of a few dozen tokens, move the "
            "model to a GPU, or allow more with max_seconds (--max-seconds)."
        ) from None
    except Exception:
        # Skipped kernels leave garbage, which a step may trip over. A real fault will come again.
        return


def estimated_seconds(launch: Launch) -> float:
    tensors = tensors_of(launch)
    seconds = max(
        _PER_PROGRAM * math.prod(launch.grid), _PER_ELEMENT * max(x.numel() for x in tensors)
    )
    if is_attention(launch) and [x.ndim for x in tensors[:2]] == [4, 4]:
        batch, heads, queries, _ = tensors[0].shape
        tiles = ceil_div(queries, _TILE[0]) * ceil_div(tensors[1].shape[2], _TILE[1])
        seconds += _PER_TILE * batch * heads * tiles
    return seconds
