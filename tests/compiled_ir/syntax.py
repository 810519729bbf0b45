"""Triton IR's text as a tree of operations."""

import re
from typing import NamedTuple

VALUE = re.compile(r"%[\w$.\-]+(?:#\d+)?")


class Operation(NamedTuple):
    """One line. A block label has the name `label`, and its arguments as `values`."""

    name: str
    text: str
    results: list
    values: list
    regions: list
    shape: tuple = ()  # Of the last type that the line names.
    element: str = ""


def _results(text):
    """`%a, %b:2` names `%a`, `%b#0` and `%b#1`."""
    for name, count in re.findall(r"(%[^,: ]+)(?::(\d+))?", text):
        yield from (f"{name}#{index}" for index in range(int(count))) if count else [name]


def _operation(line, regions):
    if line.startswith("^"):
        return Operation("label", line, [], VALUE.findall(line), [])
    results, name, text = re.match(r'(%[^=]* = )?"?\w+\.([\w.]+)"?(.*)', line).groups("")
    element, shape = re.split(r" -> | to | : ", text)[-1].strip(), ()
    if tensor := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", element):
        shape, element = tuple(map(int, re.findall(r"\d+", tensor[1]))), tensor[2]
    return Operation(name, text, [*_results(results)], VALUE.findall(text), regions, shape, element)


def _region(lines):
    """Consume `lines` up to the closing brace. Return the operations, and its line."""
    operations = []
    while not (line := next(lines)).startswith("}"):
        regions, last = [], line
        while last.endswith("{"):
            region, last = _region(lines)
            regions.append(region)
        operations.append(_operation(line, regions))
    return operations, line


def parse_kernel(text):
    """The parameters and the body of a module's one function."""
    lines = filter(None, map(str.strip, text.splitlines()))
    header = next(line for line in lines if line.startswith("tt.func"))
    return VALUE.findall(header), _region(lines)[0]
