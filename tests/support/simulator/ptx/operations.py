"""For each opcode, the engine's behaviour that executes it, and its operands in the engine's order.

To add an instruction: one that treats each lane on its own needs only a formula in engine/alu.cpp.
Any other needs a behaviour in one of engine/'s tables, and a case here.
"""

import functools
import re
from typing import NamedTuple

from tests.support.simulator.ptx.syntax import bytes_of

_TYPE = re.compile(r"[bsuf](8|16|32|64)|bf16|b?f16x2|pred|tf32")
_ATOMICS = {"add", "min", "max", "and", "or", "xor", "exch", "cas"}


class UnsupportedError(Exception):
    pass


class Operation(NamedTuple):
    behaviour: str
    formula: str = ""
    type: str = ""
    source_type: str = ""  # Of a conversion.

    @property
    def type_bytes(self):
        return bytes_of(self.type) if self.type else 0


class Opcode(NamedTuple):
    """`cvt.rn.f16.f32` has the words `cvt` and `rn`, and two types."""

    words: tuple[str, ...]
    types: tuple[str, ...]

    @property
    def type(self):
        return _scalar(self.types[0])

    @property
    def is_paired(self):
        return self.types[0].endswith("x2")


@functools.cache
def _opcode(text):
    parts = [part.partition("::")[0] for part in text.split(".")]
    types = tuple(filter(_TYPE.fullmatch, parts))
    return Opcode(tuple(part for part in parts if part not in types), types)


@functools.cache
def _scalar(type_name):
    """The engine's name for the type of one value. Bits and predicates are unsigned integers."""
    return "u32" if type_name == "pred" else re.sub(r"^b(?=\d)", "u", type_name).removesuffix("x2")


def translate(statement):
    """Returns an `Operation`, the words of its results, and those of its operands."""
    opcode = _opcode(statement.opcode)
    family = _FAMILIES.get(opcode.words[0], _lanewise)
    if (translation := family(opcode, statement.arguments)) is None:
        raise UnsupportedError(statement.opcode)
    return translation


def _joined(arguments):
    return [word for argument in arguments for word in argument]


def _lanewise(opcode, arguments):
    if len(opcode.types) != 1 or not 2 <= len(_joined(arguments)) <= 5:
        return None
    results, operands = arguments[0], _joined(arguments[1:])
    formula = ".".join(word for word in opcode.words if word not in ("rn", "ftz"))
    if opcode.is_paired:
        return Operation("compute.x2", formula, opcode.type), results, operands
    if len(results) != 1:
        return None
    flushes = "ftz" in opcode.words and opcode.type == "f32" and opcode.words[0] != "setp"
    behaviour = "compute.ftz" if flushes else "compute"
    return Operation(behaviour, formula, opcode.type), results, operands


def _move(opcode, arguments):
    results, operands = arguments
    if opcode.words[0] == "cvta" and "shared" in opcode.words:
        return None  # Shared memory has no generic addresses here; the others' are their own.
    if len(operands) > 1:
        return Operation("pack", type=opcode.type), results, operands
    if len(results) > 1:
        return Operation("unpack", type=opcode.type), results, operands
    return Operation("compute", "mov", opcode.type), results, operands


def _conversion(opcode, arguments):
    modifiers = [word for word in opcode.words[1:] if word != "ftz"]
    match modifiers, opcode.types:
        case ["rn"], ["f16x2" | "bf16x2", "f32"]:
            operation = Operation("compute", f"pair.{opcode.type}", "f32")
        case ["rna"], ["tf32", "f32"]:
            operation = Operation("compute", "round.tf32", "f32")
        case [rounding], ["f32", "f32"]:
            operation = Operation("compute", f"round.{rounding}", "f32")
        case ["rzi"], ["f64", "f64"]:
            return None
        case [] | ["rn" | "rzi"], [_, source]:
            operation = Operation("compute", "cvt", opcode.type, source)
        case ["rni"], [_, source]:
            operation = Operation("compute", "cvt.rni", opcode.type, source)
        case _:
            return None
    return operation, arguments[0], _joined(arguments[1:])


def _memory(opcode, arguments):
    """An argument after those that are named here is a cache policy."""
    space = next((word for word in opcode.words if word in ("param", "global", "shared")), None)
    behaviour = f"{opcode.words[0]}.{space}"
    match opcode.words[0], arguments:
        case "ld", [results, address, *_]:
            return Operation(behaviour, type=opcode.type), results, address
        case "st", [address, values, *_]:
            return Operation(behaviour, type=opcode.type), [], address + values
        case "atom", [results, *operands] if not opcode.is_paired:
            formula = next((word for word in opcode.words if word in _ATOMICS), "unknown")
            return Operation(behaviour, formula, opcode.type), results, _joined(operands)
    return None


def _copy(opcode, arguments):
    match opcode.words[1:], arguments:
        case ["async", "ca" | "cg", *_], [target, source, size, *rest]:
            source_size = rest[0] if rest else size
            return Operation("cp.async"), [], target + source + size + source_size
        case ["async", "commit_group" | "wait_group" as what], _:
            return Operation(f"cp.async.{what}"), [], _joined(arguments)
        case ["async", "bulk", "commit_group" | "wait_group" as what, *_], _:
            return Operation(f"cp.async.bulk.{what}"), [], _joined(arguments)
        case ["async", "bulk", "tensor", _, "shared", *_], [shared, box, mbarrier, *_]:
            return Operation("tma.load"), [], shared + box + mbarrier
        case ["async", "bulk", "tensor", _, "global", *_], [box, shared, *_]:
            return Operation("tma.store"), [], shared + box
        case ["reduce", "async", "bulk", "tensor", *rest], [box, shared, *_] if "add" in rest:
            return Operation("tma.add"), [], shared + box
    return None


def _control(opcode, arguments):
    return Operation(opcode.words[0]), [], _joined(arguments)


def _synchronisation(opcode, arguments):
    operands = _joined(arguments)
    match opcode.words:
        case "bar", "warp", "sync":
            return Operation("bar.warp"), [], []
        case "bar" | "barrier", *rest if "red" not in rest and "cluster" not in rest:
            number, threads, *_ = *operands, "0"
            return (
                Operation("bar.arrive" if "arrive" in rest else "bar.sync"),
                [],
                [number, threads],
            )
        case "fence", "proxy", "async", *_:
            return Operation("fence.proxy.async"), [], []
        case "fence", "mbarrier_init", *_:
            return Operation("nop"), [], []
        case "setmaxnreg", direction, *_:
            return Operation(f"setmaxnreg.{direction}"), [], operands
    return None


def _mbarrier(opcode, arguments):
    match opcode.words[1:], arguments:
        case ["init" | "inval" as what, *_], _:
            return Operation(f"mbarrier.{what}"), [], _joined(arguments)
        case ["arrive", "expect_tx", *_], [_, address, [expected_bytes]]:
            return Operation("mbarrier.arrive"), [], [*address, "1", expected_bytes]
        case ["arrive", *_], [_, address, *count]:
            return (
                Operation("mbarrier.arrive"),
                [],
                [*address, *(count[0] if count else ["1"]), "0"],
            )
        case ["try_wait", "parity", *_], [is_over, address, parity, *_]:
            return Operation("mbarrier.try_wait"), is_over, address + parity
    return None


def _collective(opcode, arguments):
    results, operands = arguments[0], _joined(arguments[1:])
    match opcode.words:
        case "shfl" | "vote" as name, "sync", mode if len(results) == 1:
            return Operation(f"{name}.{mode}"), results, operands
        case "redux", "sync", formula:
            return Operation("redux", formula, opcode.type), results, operands
        case "elect", "sync":
            return Operation("elect"), results, operands
    return None


def _matrix(opcode, arguments):
    suffix = ".trans" if "trans" in opcode.words else ""
    match opcode.words, arguments:
        case ["ldmatrix", *_], [results, address]:
            return Operation(f"ldmatrix{suffix}"), results, address
        case ["stmatrix", *_], [address, values]:
            return Operation(f"stmatrix{suffix}"), [], address + values
        case ["mma", *_], [results, a, b, c] if opcode.type == "f32" and (len(a), len(b)) == (4, 2):
            return Operation(f"mma.{opcode.types[1]}"), results, a + b + c
        case ["wgmma", "mma_async", *_], [results, a, b, accumulates, ["1"], ["1"], *transposes]:
            if opcode.type != "f32":
                return None
            # Only an operand in shared memory has a flag, and in TF32 neither has.
            flags = ["0", "0", *_joined(transposes)][-2:]
            return Operation(f"wgmma.{opcode.types[1]}"), results, a + b + accumulates + flags
        case ["wgmma", "commit_group" | "wait_group" as what, *_], _:
            return Operation(f"wgmma.{what}"), [], _joined(arguments)
        case ["wgmma", "fence", *_], _:
            return Operation("nop"), [], []
    return None


def _hint(opcode, arguments):
    return Operation("nop"), [], []


_FAMILIES = {
    name: family
    for family, names in [
        (_move, ["mov", "cvta"]),
        (_conversion, ["cvt"]),
        (_memory, ["ld", "st", "atom"]),
        (_copy, ["cp"]),
        (_control, ["bra", "brx", "ret"]),
        (_synchronisation, ["bar", "barrier", "fence", "setmaxnreg"]),
        (_mbarrier, ["mbarrier"]),
        (_collective, ["shfl", "vote", "redux", "elect"]),
        (_matrix, ["ldmatrix", "stmatrix", "mma", "wgmma"]),
        (_hint, ["prefetch", "createpolicy", "griddepcontrol"]),
    ]
    for name in names
}
