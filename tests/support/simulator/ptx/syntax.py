"""Splits the PTX of a kernel into parameters, labels and statements."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

NOISE = re.compile(r"//.*|\.(?:file|loc)\s.*")  # Comments and line info.
_ENTRY = re.compile(r"\.entry (?P<name>\S+?)\((?P<head>.*?)\n\{(?P<body>.*)", re.DOTALL)
_PARAMETER = re.compile(
    r"\.param (?:\.align \d+ )?\.(?P<type>\w+) (?:\.ptr \.\w+ \.align \d+ )?"
    r"(?P<name>\w+)(?:\[(?P<length>\d+)\])?"
)
_BODY_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
_STATEMENT = re.compile(r"(?:@(?P<not>!?)(?P<guard>\S+)\s+)?(?P<opcode>\S+)(?P<rest>.*)", re.DOTALL)
_ARGUMENT = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_WORD = re.compile(r"[^][{},|+\s]+")


class Parameter(NamedTuple):
    name: str
    size: int


class Statement(NamedTuple):
    opcode: str
    # The words of each: `{%r1, %r2}` has two, and so has an address, as base and offset.
    arguments: list[list[str]]
    guard: str | None
    guard_is_negated: bool
    scopes: tuple[int, ...]  # The braces around it, innermost first.
    line: int


@dataclass(eq=False)
class Entry:
    """A kernel."""

    ptx: str
    name: str
    parameters: list[Parameter]
    required_threads: int | None
    loads_64_bit_integers: bool
    statements: list[Statement] = field(default_factory=list)
    labels: dict[tuple[int, str], int] = field(default_factory=dict)  # By scope and name.
    branch_tables: dict[str, list[str]] = field(default_factory=dict)


def bytes_of(type_name):
    """Of one value; `f16x2` has 2."""
    return 1 if type_name == "pred" else max(int(re.search(r"\d+", type_name)[0]) // 8, 1)


def padded(size):
    """The room that a parameter of `size` bytes takes in the engine's buffer."""
    return (size + 7) // 8 * 8


def parse(ptx):
    code = NOISE.sub("", ptx.partition(".section")[0])
    match = _ENTRY.search(code)
    threads = re.search(r"\.reqntid (\d+)", match["head"])
    entry = Entry(
        ptx,
        match["name"],
        [_parameter(found) for found in _PARAMETER.finditer(match["head"])],
        required_threads=int(threads[1]) if threads else None,
        loads_64_bit_integers=bool(re.search(r"ld\.global\S*\.[bus]64", match["body"])),
    )
    _parse_body(entry, match["body"], first_line=code.count("\n", 0, match.start("body")))
    return entry


def _parameter(match):
    return Parameter(match["name"], int(match["length"] or 1) * bytes_of(match["type"]))


def _parse_body(entry, body, first_line):
    # Inline assembly opens scopes, and repeats its labels in each.
    scope_numbers = itertools.count()
    scopes = (next(scope_numbers),)
    line, counted, label = first_line, 0, None
    for item in _BODY_ITEM.finditer(body):
        text = (item["text"] or "").strip()
        if item["brace"] == "{":
            scopes = (next(scope_numbers), *scopes)
        elif item["brace"] == "}":
            scopes = scopes[1:]
        elif item["label"]:
            label = item["label"]
            entry.labels[scopes[0], label] = len(entry.statements)
        elif text.startswith(".branchtargets"):
            entry.branch_tables[label] = re.findall(r"\$\w+", text)
        elif text and not text.startswith("."):
            line += body.count("\n", counted, item.start("text"))
            counted = item.start("text")
            entry.statements.append(_statement(text, scopes, line))


def _statement(text, scopes, line):
    match = _STATEMENT.match(text)
    arguments = [_words(argument) for argument in _ARGUMENT.findall(match["rest"])]
    return Statement(match["opcode"], arguments, match["guard"], bool(match["not"]), scopes, line)


def _words(argument):
    words = _WORD.findall(argument)
    lacks_offset = argument.startswith("[") and len(words) == 1
    return [*words, "0"] if lacks_offset else words
