"""The interpreter's checked mode: stray accesses, races, and lanes that a GPU leaves undefined."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from fusedformer.kernels.offline.arithmetic import BFLOAT16_NAN, RepairedBuilder
from fusedformer.kernels.offline.interpreter import interpreting_with
from fusedformer.kernels.runtime.language import tl

_SEVERAL = 0xFFFF


def checked() -> contextlib.AbstractContextManager[None]:
    """Check every memory access of interpreted kernels, and run their programs out of order."""
    return interpreting_with(CheckedBuilder)


@contextlib.contextmanager
def count_multiplies() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the multiplications `tl.dot` has done since the block began."""
    start = CheckedBuilder.multiplies
    with checked():
        yield lambda: CheckedBuilder.multiplies - start


class KernelCheckError(AssertionError):
    """A kernel did something whose result on a GPU is undefined."""


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors among kernel arguments, however deep in tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from tensors_in(member)


def check_nesting(value: Any) -> None:
    """Raise unless each tuple that holds tuples ends with a constant, such as `None`.

    Triton 3.6 works out an outer tuple's type before the inner tuples' constants are set, and only
    a later constant refreshes it. Otherwise those constants become `None` after the first loop.
    """
    if isinstance(value, tuple) and any(isinstance(member, tuple) for member in value):
        if value[-1] is not None and not isinstance(value[-1], tl.constexpr):
            raise KernelCheckError(f"{type(value).__name__} holds tuples, so must end with None")
        for member in value:
            check_nesting(member)


class _Shadow:
    """For each element of a storage: whether an argument covers it, who wrote it, who read it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.start, self.itemsize = storage.data_ptr(), tensor.element_size()
        self.end = self.start + storage.nbytes()
        # Zeroed pages cost nothing until touched, so huge, sparsely used storages are fine.
        self.covered = np.zeros(storage.nbytes() // self.itemsize, bool)
        self.writer = np.zeros(self.covered.size, np.uint16)
        self.reader = np.zeros(self.covered.size, np.uint16)

    def cover(self, tensor: torch.Tensor) -> None:
        first = self.covered[tensor.storage_offset() :]
        np.lib.stride_tricks.as_strided(first, tensor.shape, tensor.stride())[...] = True

    def races(self, access: str, elements: NDArray[Any], program: int) -> bool:
        writers, readers = self.writer[elements], self.reader[elements]
        if ((writers != 0) & (writers != program)).any():
            return True
        read_by_others = (readers != 0) & (readers != program)
        if access == "store":
            self.writer[elements] = program
            return bool(read_by_others.any())
        self.reader[elements] = np.where(read_by_others, _SEVERAL, program)
        return False


class CheckedBuilder(RepairedBuilder):
    """Every active lane must hit an element of a tensor argument that no other program writes."""

    multiplies = 0

    def begin(self, name: str, arguments: tuple[Any, ...], programs: list[tuple[int, ...]]) -> None:
        random.Random(0).shuffle(programs)
        self.name = name
        for argument in arguments:
            check_nesting(argument)
        self.shadows: dict[int, _Shadow] = {}
        for tensor in tensors_in(arguments):
            if tensor.numel():
                start = tensor.untyped_storage().data_ptr()
                if start not in self.shadows:
                    self.shadows[start] = _Shadow(tensor)
                self.shadows[start].cover(tensor)

    def _check(self, access: str, pointers: Any, mask: Any) -> None:
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[active].astype(np.int64)
        if not addresses.size:
            return
        where = f"{self.name}, program {self.grid_idx}"
        low, high = addresses.min(), addresses.max()
        shadow = next((s for s in self.shadows.values() if s.start <= low and high < s.end), None)
        if shadow is not None:
            elements = (addresses - shadow.start) // shadow.itemsize
            if shadow.covered[elements].all():
                (x, y, z), (width, height, _) = self.grid_idx, self.grid_dim
                program = (x + width * (y + height * z)) % (_SEVERAL - 1) + 1
                if access != "atomic" and shadow.races(access, elements, program):
                    raise KernelCheckError(f"{where}: a {access} races with another program")
                return
        raise KernelCheckError(f"{where}: {access} out of bounds")

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        self._check("load", pointers, mask)
        if other is None:
            dtype = pointers.get_element_ty()
            junk = BFLOAT16_NAN if dtype == tl.bfloat16 else np.nan if dtype.is_floating() else 113
            other = TensorHandle(np.full(pointers.data.shape, junk, _get_np_dtype(dtype)), dtype)
        return super().create_masked_load(pointers, mask, other, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("store", pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("atomic", pointers, mask)
        return super().create_atomic_rmw(op, pointers, value, mask, *rest)

    def create_dot(self, a: Any, b: Any, *rest: Any) -> Any:
        CheckedBuilder.multiplies += a.data.size * b.data.shape[-1]
        return super().create_dot(a, b, *rest)
