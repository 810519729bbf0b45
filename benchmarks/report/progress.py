"""The progress bar of the commands that measure."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fusedformer.benchmarks.report.document import printable


@contextlib.contextmanager
def progress_bar(console: Console, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(text, done=None)`.

    The bar is drawn only then, as a drawing thread would take the GIL from a loop being timed.
    """
    text = TextColumn("{task.description}", markup=False)
    columns = BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), text
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=hidden
    ) as bar:
        task, drawn = bar.add_task("starting", total=total, completed=done), 0.0

        def update(text: str, done: int | None = None) -> None:
            nonlocal drawn
            bar.update(task, description=printable(text), completed=done)
            if done is not None or time.monotonic() > drawn + 0.1:
                drawn = time.monotonic()
                bar.refresh()

        yield update
