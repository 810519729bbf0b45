"""Child processes that can be given up on: a crash or a hang costs one child, not the run."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_TO_START = 60


@dataclass(frozen=True)
class Lost:
    """The last message of a child that crashed or went silent."""

    reason: str


class Worker:
    """Runs `main(connection, *arguments)` in a fresh interpreter."""

    def __init__(
        self,
        main: Callable[..., None],
        *arguments: object,
        limit: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`limit` is how many seconds the child may go without sending anything."""
        # Spawned, as CUDA does not survive a fork; not a daemon, as compilers start children.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_enter, args=(main, theirs, arguments))
        before = dict(os.environ)
        os.environ.update(environment or {})  # The child imports torch before `main` runs.
        try:
            self._process.start()
        finally:
            os.environ.clear()
            os.environ.update(before)
        theirs.close()
        self._limit = limit
        self.allow(limit + _SECONDS_TO_START)

    def allow(self, seconds: float) -> None:
        """Wait this long for the next message."""
        self._allowed, self.deadline = seconds, time.monotonic() + seconds

    def send(self, message: object) -> None:
        self.allow(self._limit + _SECONDS_TO_START)
        try:
            self.connection.send(message)
        except OSError:
            return  # The child is gone, which the next `receive` reports.

    def receive(self) -> Any:
        """The next message, or `Lost`."""
        if not self.connection.poll(max(0.0, self.deadline - time.monotonic())):
            self.stop()
            return Lost(f"hung: nothing for {self._allowed:.0f} s")
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return Lost(f"crashed: {cause}")
        self.allow(self._limit)
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def first_to_speak(workers: Iterable[Worker], until: float) -> Worker | None:
    """The next worker whose `receive` will not block; `None` once the time `until` has come."""
    by_connection: dict[object, Worker] = {worker.connection: worker for worker in workers}
    overdue = min(by_connection.values(), key=lambda worker: worker.deadline)
    if time.monotonic() >= until:
        return None
    connections = [worker.connection for worker in by_connection.values()]
    ready = wait(connections, max(0.0, min(overdue.deadline, until) - time.monotonic()))
    if ready:
        return by_connection[ready[0]]
    return overdue if overdue.deadline <= until else None


class Pool:
    """Up to `jobs` workers that stay between calls. One that is lost is replaced."""

    def __init__(self, jobs: int, limit: float) -> None:
        self._jobs, self._limit = jobs, limit
        self._idle: list[Worker] = []

    def map(self, function: Callable[[T], R], tasks: Sequence[T], until: float) -> list[R | Lost]:
        """`function` of each task. Raises `TimeoutError` at the time `until`."""
        waiting = list(enumerate(tasks))
        busy: dict[Worker, int] = {}
        answers: dict[int, R | Lost] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self._jobs:
                    fresh = self._idle.pop() if self._idle else Worker(_answer, limit=self._limit)
                    busy[fresh], task = waiting.pop(0)
                    fresh.send((function, task))
                worker = first_to_speak(busy, until)
                if worker is None:
                    raise TimeoutError
                answer = worker.receive()
                if answer is _Started:
                    continue
                answers[busy.pop(worker)] = answer
                if isinstance(answer, Lost):
                    worker.stop()
                else:
                    self._idle.append(worker)
        finally:
            for worker in busy:
                worker.stop()
        return [answers[index] for index in range(len(tasks))]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()


class _Started:
    """Sent once a task has arrived and its imports are done: its time limit runs from here."""


def _answer(connection: Connection) -> None:
    while True:
        function, task = connection.recv()
        connection.send(_Started)
        connection.send(function(task))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def explain(error: BaseException) -> str:
    """An exception in one line. Of a long one both ends stay: compilers give the reason last."""
    text = " ".join(str(error).split())
    if len(text) > 400:
        text = f"{text[:250]} [...] {text[-140:]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def _enter(
    main: Callable[..., None], connection: Connection, arguments: tuple[object, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its children on Ctrl-C.
    try:
        main(connection, *arguments)
    except (EOFError, BrokenPipeError):
        return  # The parent is gone.
    except Exception as error:
        connection.send(Lost(explain(error)))
