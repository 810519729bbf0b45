"""Turns statements into the engine's instructions, in which every operand is a register."""

import re
from typing import NamedTuple

from tests.support.simulator.ptx import operations
from tests.support.simulator.ptx.operations import Operation, UnsupportedError
from tests.support.simulator.ptx.syntax import padded

# In the order of `SpecialRegister` in engine/kernel.h.
_SPECIAL = ["%tid.x", "%laneid", *(f"%{name}.{x}" for name in ("ctaid", "nctaid") for x in "xyz")]
_SHARED_BASE = 1024  # As in engine/memory.h.
_ORDINARY = re.compile(r"%(p|r|rs|rd|f|fd)\d+|%SPL?|[\w$]+")


class Instruction(NamedTuple):
    operation: Operation
    results: list[int]
    operands: list[int]
    guard: int | None
    guard_is_negated: bool


class Registers:
    """Numbers the words of a kernel. A literal or a symbol gets a register that holds its value."""

    def __init__(self, symbols):
        self._symbols = symbols
        self._indices = {name: index for index, name in enumerate(_SPECIAL)}
        self.constants = {}

    def __len__(self):
        return len(self._indices)

    def index_of(self, word):
        if word not in self._indices:
            if (value := self._value_of(word)) is not None:
                self.constants[len(self)] = value % 2**64
            elif not _ORDINARY.fullmatch(word):
                raise UnsupportedError(word)
            self._indices[word] = len(self)
        return self._indices[word]

    def _value_of(self, word):
        if word.startswith(("0f", "0d")):  # The bits of a float or a double.
            return int(word[2:], 16)
        if word.lstrip("-")[:1].isdigit():
            return int(word.rstrip("U"), 0)
        return self._symbols.get(word)


def decode(entry):
    """Returns the instructions, and their `Registers`."""
    symbols, offset = {"global_smem": _SHARED_BASE}, 0
    for parameter in entry.parameters:
        symbols[parameter.name] = offset
        offset += padded(parameter.size)
    registers = Registers(symbols)
    return [_instruction(entry, statement, registers) for statement in entry.statements], registers


def _instruction(entry, statement, registers):
    guard = registers.index_of(statement.guard) if statement.guard else None
    try:
        operation, results, operands = operations.translate(_with_targets(entry, statement))
        results = [registers.index_of(word) for word in results]
        operands = [registers.index_of(word) for word in operands]
    except UnsupportedError:
        # A fault only if it runs: kernels are full of assertions that never fire.
        operation, results, operands = Operation("unknown"), [], []
    return Instruction(operation, results, operands, guard, statement.guard_is_negated)


def _with_targets(entry, statement):
    """In a branch, replaces each label by the index of the statement that follows it."""

    def target(label):
        scope = next(scope for scope in statement.scopes if (scope, label) in entry.labels)
        return [str(entry.labels[scope, label])]

    match statement.opcode.partition(".")[0], statement.arguments:
        case "bra", [[label]]:
            return statement._replace(arguments=[target(label)])
        case "brx", [index, [table]]:
            return statement._replace(arguments=[index, *map(target, entry.branch_tables[table])])
    return statement
