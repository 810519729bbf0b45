"""Finds the line of Python behind an instruction."""

import functools
import re
from pathlib import Path

from tests.support.simulator.ptx.syntax import NOISE


def describe(entry, index):
    """Such as "forward.py:12 `ld.global.b32`"."""
    statement = entry.statements[index]
    place = _places(entry).get(statement.line) or f"PTX line {statement.line + 1}"
    return f"{place} `{statement.opcode}`"


@functools.cache
def _places(entry):
    """The source line of each line of PTX."""
    ptx = _ptx_with_line_info(entry)
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    places, place = {}, None
    for number, line in enumerate(ptx.split("\n")):
        if location := re.search(r"\.loc\s+(\d+) (\d+)", line):
            place = f"{files.get(location[1])}:{location[2]}"
        places[number] = place
    return places


def _ptx_with_line_info(entry):
    """The cubin's copy has blank lines in its place. The copy in Triton's cache has it all."""
    from triton import knobs

    wanted = _bare_code(entry.ptx)
    candidates = map(Path.read_text, Path(knobs.cache.dir).glob(f"*/{entry.name}.ptx"))
    return next((ptx for ptx in candidates if _bare_code(ptx) == wanted), "")


def _bare_code(ptx):
    return NOISE.sub("", ptx[ptx.index(".entry") : ptx.rindex("ret;")]).split()
