"""The runs of a step that a check compares. Each starts from the same state, without dropout."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fusedformer.benchmarks.check.operators import dropout_off, dtypes_used, in_float64
from fusedformer.benchmarks.check.recording import Results, record
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.model.passes import Backward, eagerly
from fusedformer.benchmarks.model.sides import Sides, gpu_of
from fusedformer.benchmarks.model.state import State, widen_to_float64
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.runtime.fallback import FallbackWarning

_REDRAWS = 16


class Runs:
    """With `inside`, a run's results include what passed between the modules."""

    def __init__(self, model: nn.Module, step: Call, sides: Sides) -> None:
        self.interpreted = gpu_of(model) is None
        self._model, self._step, self._sides = model, step, sides
        self._state, self._backward = State(model), Backward()

    def original(self, inside: bool = False) -> Results:
        with self._on_side(self._sides.before):
            return self._record(inside)

    def original_and_precision(self) -> tuple[Results, torch.dtype]:
        """The working precision is the narrowest dtype that the step computes in."""
        with dtypes_used() as dtypes:
            results = self.original()
        if not self.interpreted and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # It has as many digits as TF32.
        return results, max(dtypes, key=lambda it: torch.finfo(it).eps, default=torch.float32)

    def swapped(
        self, observer: contextlib.AbstractContextManager[object], inside: bool = False
    ) -> Results:
        with self._on_side(self._sides.after), interpret(self.interpreted), observer:
            return self._record(inside)

    def exact(self, inside: bool = False) -> Results:
        """The original in float64."""
        with self._on_side(self._sides.before), warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            widen_to_float64(self._model)
            with in_float64():
                return self._record(inside)

    def redrawn(self, dtype: torch.dtype, inside: bool = False) -> Iterator[Results]:
        """The original, with weights that are off by as much as rounding to `dtype` makes them."""
        generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))
        most = torch.finfo(dtype).eps / 2

        for _ in range(_REDRAWS):
            with self._on_side(self._sides.before):
                for x in (weight.data for weight in self._model.parameters()):
                    if x.is_floating_point():
                        noise = torch.empty(x.shape, device=x.device)
                        noise.uniform_(-most, most, generator=generator(x.device))
                        x.copy_(x + x * noise)
                results = self._record(inside)
            yield results

    @contextlib.contextmanager
    def _on_side(self, switch: Callable[[], None]) -> Iterator[None]:
        switch()
        with self._state.preserved(), eagerly(), interpret(False):
            yield

    def _record(self, inside: bool) -> Results:
        with dropout_off():
            return record(self._model, self._step, self._backward, inside=inside)
