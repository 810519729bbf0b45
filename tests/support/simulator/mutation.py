"""Takes instructions out of compiled kernels, for tests that plant bugs.

Taking a barrier or a fence out of the source is not enough: Triton may put its own in.
"""

import contextlib
import functools
import inspect
from pathlib import Path
from unittest import mock

from tests.support.simulator import launch
from tests.support.simulator.ptx import source_lines, syntax


@contextlib.contextmanager
def skipping(opcode, *functions):
    """Skip the instructions that start with `opcode` and were compiled from these functions."""
    lines = {line for function in functions for line in _lines_of(function)}
    skipped = []

    @functools.cache
    def load_without_them(ptx):
        entry = syntax.parse(ptx.decode())
        places = source_lines.places(entry)
        for index, statement in enumerate(entry.statements):
            if statement.opcode.startswith(opcode) and places[statement.line] in lines:
                entry.statements[index] = statement._replace(opcode="prefetch")  # Does nothing.
                skipped.append(statement)
        return entry, launch.to_engine(entry)

    with mock.patch.object(launch, "load", load_without_them):
        yield
    assert skipped, f"no `{opcode}` came from those functions"


def _lines_of(function):
    source, first = inspect.getsourcelines(function)
    name = Path(inspect.getfile(function)).name
    return [f"{name}:{number}" for number in range(first, first + len(source))]
