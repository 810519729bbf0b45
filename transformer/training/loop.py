"""Taking a run to its end or to an interrupt, with evaluations and checkpoints on the way."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fusedformer.transformer.training.destination import Destination, SaveError
from fusedformer.transformer.training.processes import deferred_interrupts
from fusedformer.transformer.training.run import Run

_SECONDS_BETWEEN_SAVES = 60


class Evaluation(NamedTuple):
    """Each split's loss before `step` and, in the copy task, the share of exact copies."""

    step: int
    losses: dict[str, float]
    exact_copies: float | None


class Progress(NamedTuple):
    """How far a run is. Its speed leaves out the time of evaluations and checkpoints."""

    step: int
    seconds: float
    tokens_per_second: float


def train(
    run: Run,
    destination: Destination,
    *,
    on_evaluation: Callable[[Evaluation], object] = lambda evaluation: None,
    on_step: Callable[[Progress], object] = lambda progress: None,
) -> Progress:
    """Advance `run` to its recipe's last step, or until a signal asks it to stop, and save it.

    An error between two steps, as from an evaluation or a callback, is raised after saving too.
    """
    clock = _Clock(run)
    last_save = clock.seconds()
    with deferred_interrupts() as interrupted:
        try:
            while run.step < run.recipe.steps and not interrupted():
                if run.evaluation_is_due:
                    with clock.paused():
                        if clock.seconds() - last_save > _SECONDS_BETWEEN_SAVES:
                            _save(run, destination)
                            last_save = clock.seconds()
                        on_evaluation(_evaluate(run))
                run.advance()
                on_step(clock.progress())
        except (DivergenceError, SaveError):
            raise
        except BaseException:
            if run.tokens and not run.is_mid_step:
                _save(run, destination)
            raise
        clock.wait_for_device()
        progress = clock.progress()
        _save(run, destination)
    return progress


class DivergenceError(ValueError):
    """The loss or the weights are no longer finite."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training has diverged by step {step}, and that state was not saved. "
            "Start again with a lower --learning-rate."
        )


def _evaluate(run: Run) -> Evaluation:
    losses = run.evaluate()
    if not all(math.isfinite(loss) for loss in losses.values()):
        raise DivergenceError(run.step)
    return Evaluation(run.step, losses, run.exact_copies())


def _save(run: Run, destination: Destination) -> None:
    if not all(parameter.isfinite().all() for parameter in run.model.parameters()):
        raise DivergenceError(run.step)
    if run.rank == 0:
        destination.save(run.checkpoint())


class _Clock:
    """Times a run from now on."""

    def __init__(self, run: Run) -> None:
        self._run, self._start, self._paused = run, time.perf_counter(), 0.0

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def wait_for_device(self) -> None:
        if self._run.device.type == "cuda":
            torch.cuda.synchronize(self._run.device)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count against the speed of the steps."""
        self.wait_for_device()
        start = self.seconds()
        yield
        self._paused += self.seconds() - start

    def progress(self) -> Progress:
        seconds = self.seconds()
        speed = self._run.tokens / max(seconds - self._paused, 1e-9)
        return Progress(self._run.step, seconds, speed)
