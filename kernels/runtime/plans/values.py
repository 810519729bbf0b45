"""What a plan calls each value that the recorded function handles."""

import weakref
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.plans.script import Script
from fusedformer.kernels.runtime.plans.signature import SCALARS
from fusedformer.kernels.runtime.plans.sizes import Size

ALIGNMENT = 16  # Bytes. Triton specialises on it, and TMA needs it.
_CONSTANTS = (*SCALARS, type(...), torch.memory_format, torch.layout)


class Variable:
    """A tensor in a plan: an argument, or the result of a step if it is `late`."""

    def __init__(self, script: Script, name: str, late: bool, varies: bool) -> None:
        self.script, self.name, self.late = script, name, late
        self.varies = varies  # Whether its shape or strides may differ from the recorded ones.
        self._read: dict[str, list[Any]] = {}

    def number(self, query: str, value: int) -> Size:
        """What a query such as `data_ptr()` gives on each call."""
        if query not in self._read:
            name = self.script.variable("n")
            self.script.write(f"{name} = {self.name}.{query}", self.late)
            self._read[query] = [Size(self.script, name, value, self.late)]
        size: Size = self._read[query][0]
        return size

    def vector(self, query: str, values: tuple[int, ...]) -> list[Any]:
        """What `shape` or `stride()` gives on each call: ints, or a `Size` where one varies."""
        if not self.varies or not values:
            return list(values)
        if query not in self._read:
            sizes = [Size(self.script, self.script.variable("n"), n, self.late) for n in values]
            targets = "".join(f"{size.source}, " for size in sizes)
            self.script.write(f"{targets}= {self.name}.{query}", self.late)
            self._read[query] = sizes
        return self._read[query]


class Values:
    """Names the arguments and guards them, and names what the steps make."""

    def __init__(self, script: Script, varying: Set[str]) -> None:
        self.script, self._varying = script, varying
        self._variables: dict[int, Variable] = {}
        self._watches: list[weakref.ref[Tensor]] = []

    def admit(self, source: str, value: Any) -> Any:
        """Guard an argument, and return what the function is to get in its place."""
        require, constant = self.script.require, self.script.constant
        if value is None or isinstance(value, bool | torch.dtype):
            require(f"{source} is {constant(value)}")
            return value
        require(f"type({source}) is {constant(type(value))}")
        if isinstance(value, Tensor):
            self._admit_tensor(source, value)
        elif isinstance(value, tuple | list):
            require(f"len({source}) == {len(value)}")
            for index, member in enumerate(value):
                self.admit(f"{source}[{index}]", member)
        elif source in self._varying:
            return Size(self.script, source, value, late=False)
        else:
            require(f"{source} == {constant(value)}")
        return value

    def _admit_tensor(self, source: str, tensor: Tensor) -> None:
        require, constant = self.script.require, self.script.constant
        if id(tensor) in self._variables:
            require(f"{source} is {self._variables[id(tensor)].name}")
            return
        varies = any(size.startswith(f"{source}.") for size in self._varying)
        variable = self._variables[id(tensor)] = Variable(self.script, source, False, varies)
        for query, values in (("shape", tensor.shape), ("stride()", tensor.stride())):
            if not varies:
                require(f"{source}.{query} == {tuple(values)}")
                continue
            sizes = variable.vector(query, values)
            for axis, size in enumerate(sizes):
                if f"{source}.{query}[{axis}]" not in self._varying:
                    sizes[axis] = size.pin()
        require(f"{source}.dtype is {constant(tensor.dtype)}")
        require(f"{source}.device == {constant(tensor.device)}")
        require(f"{source}.requires_grad is {tensor.requires_grad}")
        (variable.number("data_ptr()", tensor.data_ptr()) % ALIGNMENT).pin()

    def add(self, tensor: Tensor, varies: bool) -> str:
        """Name the result of a step. The plan lets go of it where the function does."""
        name, key = self.script.variable("t"), id(tensor)

        def release(_: object) -> None:
            self._variables.pop(key, None)
            self.script.write(f"del {name}", late=True)

        self._variables[key] = Variable(self.script, name, True, varies)
        self._watches.append(weakref.ref(tensor, release))
        return name

    def close(self) -> None:
        self._watches.clear()

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._variables

    def variable(self, tensor: Tensor) -> Variable:
        if not self.knows(tensor):
            self.script.abandon("it uses a tensor that it neither got nor made")
            return Variable(self.script, "unknown", late=True, varies=False)
        return self._variables[id(tensor)]

    def varies(self, value: object) -> bool:
        """Whether `value` holds a `Size`, or a tensor whose shape or strides vary."""
        if isinstance(value, Tensor):
            return self.variable(value).varies
        return isinstance(value, Size) or any(map(self.varies, _members(value)))

    def source(self, value: Any) -> str:
        """Source that gives `value` in the plan."""
        if isinstance(value, Tensor):
            return self.variable(value).name
        if isinstance(value, Size):
            return value.source
        if type(value) in _CONSTANTS:
            return self.script.constant(value)
        members = "".join(f"{self.source(member)}, " for member in _members(value))
        if type(value) in (tuple, torch.Size):
            return f"({members})"
        if type(value) is list:
            return f"[{members}]"
        if type(value) is not slice and not hasattr(value, "_fields"):
            self.script.abandon(f"it passes on a {type(value).__name__}")
        return f"{self.script.constant(type(value))}({members})"


def _members(value: object) -> tuple[Any, ...]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return tuple(value) if isinstance(value, tuple | list) else ()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to whatever its tuples, lists and slices hold."""
    if not isinstance(value, tuple | list | slice):
        return function(value)
    members = [map_leaves(function, member) for member in _members(value)]
    if isinstance(value, slice) or hasattr(value, "_fields"):
        return type(value)(*members)
    return type(value)(members)


def concrete(value: Any) -> Any:
    """`value` with each `Size` as the int that it is in the recorded call."""
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Size) else leaf, value)
