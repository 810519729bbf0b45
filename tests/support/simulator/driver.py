"""Python's side of driver/hooks.cpp: the work that streams and graphs hand back to be computed."""

import contextlib
import ctypes
import itertools
import traceback
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p


class LaunchError(Exception):
    """A fault of the simulated program. Its text becomes that of the CUDA error."""


class LaunchConfig(ctypes.Structure):
    """The start of CUDA's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
    )


class Allocation(ctypes.Structure):
    _fields_ = (("start", c_size_t), ("size", c_size_t), ("is_pinned", c_bool))


_library = ctypes.CDLL("libcuda.so.1")
_library.sim_allocation_at.restype = POINTER(Allocation)
_library.sim_capture_id.restype = ctypes.c_ulonglong
launch_counter = c_long.in_dll(_library, "sim_launches")

_numbers = itertools.count(1)
_run_once, _replayed = {}, {}  # Work, by its number.
_callbacks = []  # ctypes frees a callback with its last reference.


def allocation_at(address):
    """The live `cudaMalloc` or `cudaHostAlloc` that `address` points into, or None."""
    found = _library.sim_allocation_at(c_void_p(address))
    return found.contents if found else None


def capture_id(stream):
    """The number of the capture that `stream` is in, or 0."""
    return _library.sim_capture_id(c_void_p(stream))


def enqueue(stream, work):
    """Call `work` now or, during a capture, at each replay."""
    if capture_id(stream):
        _library.sim_enqueue(c_void_p(stream), c_long(_keep(stream, work)))
    else:
        work()


@contextlib.contextmanager
def muted():
    """This thread's launches, copies and fills are checked and counted, but change no memory."""
    _library.sim_mute(True)
    try:
        yield
    finally:
        _library.sim_mute(False)


def connect(prepare):
    """Have `prepare(ptx, config, parameters, registers)` turn each Triton launch into work."""

    @CFUNCTYPE(c_long, c_char_p, POINTER(LaunchConfig), POINTER(c_void_p), c_int)
    def prepare_launch(ptx, config, parameters, registers):
        config = config.contents
        with _errors_go_to_the_driver():
            return _keep(config.stream, prepare(ptx, config, parameters, registers))
        return 0

    @CFUNCTYPE(c_bool, c_long)
    def run_work(number):
        with _errors_go_to_the_driver():
            work = _replayed.get(number) or _run_once.pop(number)
            work()
            return True
        return False

    _callbacks.extend([prepare_launch, run_work])
    _library.sim_connect(prepare_launch, run_work)


def _keep(stream, work):
    number = next(_numbers)
    table = _replayed if capture_id(stream) else _run_once
    table[number] = work
    return number


@contextlib.contextmanager
def _errors_go_to_the_driver():
    """ctypes would swallow an exception that left a callback."""
    try:
        yield
    except LaunchError as error:
        _library.sim_set_error_text(str(error).encode())
    except BaseException as error:
        traceback.print_exception(error)
        _library.sim_set_error_text(f"{type(error).__name__}: {error}".encode())
