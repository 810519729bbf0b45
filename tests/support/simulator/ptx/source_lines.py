"""Finds the line of Python behind an instruction."""

import functools
import gc
import re
from pathlib import Path

from tests.support.simulator.ptx.syntax import NOISE


def describe(entry, index):
    """Such as "forward.py:12 `ld.global.b32`"."""
    statement = entry.statements[index]
    place = places(entry).get(statement.line) or f"PTX line {statement.line + 1}"
    return f"{place} `{statement.opcode}`"


@functools.cache
def places(entry):
    """The source line of each line of PTX."""
    ptx = _ptx_with_line_info(entry)
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    found, place, in_assembly = {}, None, False
    for number, line in enumerate(ptx.split("\n")):
        if edge := re.search("// (begin|end) inline asm", line):
            in_assembly = edge[1] == "begin"
        # Newer LLVM numbers the lines of inline assembly as if they were in the source file.
        if not in_assembly and (location := re.search(r"\.loc\s+(\d+) (\d+)", line)):
            place = f"{files.get(location[1])}:{location[2]}"
        found[number] = place
    return found


def _ptx_with_line_info(entry):
    """The cubin's copy has blank lines in its place. The one that Triton holds has it all."""
    from triton.compiler import CompiledKernel

    wanted = _bare_code(entry.ptx)
    # Not from Triton's cache on disk, which may have the same code from an older source file.
    kernels = (found for found in gc.get_objects() if type(found) is CompiledKernel)
    candidates = (kernel.asm["ptx"] for kernel in kernels if kernel.name == entry.name)
    return next((ptx for ptx in candidates if _bare_code(ptx) == wanted), "")


def _bare_code(ptx):
    return NOISE.sub("", ptx[ptx.index(".entry") : ptx.rindex("ret;")]).split()
