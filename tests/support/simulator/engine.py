"""Python's side of engine/api.cpp."""

import ctypes
import threading
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from tests.support.simulator import build


class AddressRange(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("end", c_uint64))


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_int * 3),
        ("warps", c_int),
        ("shared_bytes", c_int),
        ("registers_per_thread", c_int),
        ("architecture", c_int),
        ("seed", c_uint32),
        ("parameters", c_char_p),
        ("allocations", POINTER(AddressRange)),
        ("allocation_count", c_int),
    )


class _EncodedInstruction(ctypes.Structure):
    _fields_ = (
        ("behaviour", c_char_p),
        ("formula", c_char_p),
        ("type", c_char_p),
        ("source_type", c_char_p),
        ("type_bytes", c_int),
        ("guard", c_int),
        ("guard_is_negated", c_bool),
        ("results", POINTER(c_int)),
        ("result_count", c_int),
        ("operands", POINTER(c_int)),
        ("operand_count", c_int),
    )


class Report(NamedTuple):
    """A fault or a hazard, and the indices of the instructions involved. They may be the same."""

    problem: str
    earlier: int
    later: int


_UNGUARDED = -1
_ReportCallback = CFUNCTYPE(None, c_char_p, c_int, c_int)

_library = ctypes.CDLL(str(build.engine()))
_library.new_kernel.restype = c_void_p
_library.run_launch.restype = c_uint64
_register_file_lock = threading.Lock()  # The engine has one, and autograd a thread of its own.


def array_of(kind, values):
    return (kind * len(values))(*values)


def load(instructions, registers):
    """Hand the decoder's results to the engine. Returns a handle for `run`."""
    handle = c_void_p(_library.new_kernel(len(registers)))
    for index, value in registers.constants.items():
        _library.add_constant(handle, index, c_uint64(value))
    for instruction in instructions:
        _library.add_instruction(handle, ctypes.byref(_encode(instruction)))
    return handle


def _encode(instruction):
    operation = instruction.operation
    return _EncodedInstruction(
        operation.behaviour.encode(),
        operation.formula.encode(),
        operation.type.encode(),
        operation.source_type.encode(),
        operation.type_bytes,
        _UNGUARDED if instruction.guard is None else instruction.guard,
        instruction.guard_is_negated,
        array_of(c_int, instruction.results),
        len(instruction.results),
        array_of(c_int, instruction.operands),
        len(instruction.operands),
    )


def run(handle, launch):
    """Returns the launch's reports, and how many multiplications its tensor cores made."""
    reports = []

    @_ReportCallback
    def collect(problem, earlier, later):
        reports.append(Report(problem.decode(), earlier, later))

    with _register_file_lock:
        multiplies = _library.run_launch(handle, ctypes.byref(launch), collect)
    return reports, multiplies
