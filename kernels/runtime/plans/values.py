"""What a plan calls each value that the recorded function handles."""

import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.plans.script import Script
from fusedformer.kernels.runtime.plans.signature import SCALARS, SMALLEST_VARYING, walk
from fusedformer.kernels.runtime.plans.sizes import Size
from fusedformer.kernels.runtime.plans.steps import Effect
from fusedformer.kernels.runtime.torch_compat import tensor_guard

ALIGNMENT = 16  # Bytes. Triton specialises on it, and TMA needs it.
_CONSTANTS = (*SCALARS, type(...), torch.memory_format, torch.layout)


class Variable:
    """A tensor in a plan: an argument, or the result of a step if it is `late`."""

    def __init__(self, script: Script, name: str, late: bool, varies: bool) -> None:
        self.script, self.name, self.late = script, name, late
        self.varies = varies  # Whether its shape or strides may differ from the recorded ones.
        self.fixed: dict[str, list[int | None]] = {}  # The sizes of an argument that do not.
        self.is_fresh = False  # Straight from the allocator, and so aligned.
        self._read: dict[str, list[Any]] = {}

    def lay_out(self, shape: tuple[Any, ...], strides: tuple[Any, ...], varies: bool) -> None:
        """Say how a fresh tensor was allocated, so that the plan need not ask it."""
        self.is_fresh, self.varies = True, varies
        self.know("shape", shape)
        self.know("stride()", strides)

    def know(self, query: str, sizes: Sequence[Any]) -> None:
        self._read[query] = list(sizes)

    def layout(self) -> tuple[list[Any], list[Any]] | None:
        """The shape and strides, if the plan knows them without asking."""
        shape, strides = self._read.get("shape"), self._read.get("stride()")
        return None if shape is None or strides is None else (shape, strides)

    def number(self, query: str, value: int) -> Size:
        """What a query such as `data_ptr()` gives on each call."""
        if query not in self._read:
            name = self.script.variable("n")
            self.script.write(f"{name} = {self.name}.{query}", Effect.NONE, self.late)
            self._read[query] = [Size(self.script, name, value, self.late)]
        size: Size = self._read[query][0]
        return size

    def vector(self, query: str, values: tuple[int, ...]) -> list[Any]:
        """What `shape` or `stride()` gives on each call: ints, or a `Size` where one varies."""
        fixed = self.fixed.get(query, [None] * len(values))
        if not self.varies or None not in fixed:
            return list(values)
        if query not in self._read:
            names = [self.script.variable("n") if size is None else "_" for size in fixed]
            line = f"[{', '.join(names)}] = {self.name}.{query}"
            self.script.write(line, Effect.NONE, self.late)
            self.script.sizes.update(names)
            least = SMALLEST_VARYING if query == "shape" and not self.late else 0
            for name in names:
                if least and name != "_":
                    self.script.require(f"{name} >= {least}")
            self._read[query] = [
                value if name == "_" else Size(self.script, name, value, self.late, least)
                for name, value in zip(names, values, strict=True)
            ]
        return self._read[query]


class Values:
    """Names the arguments and guards them, and names what the steps make."""

    def __init__(self, script: Script, varying: Set[str]) -> None:
        self.script, self._varying = script, varying
        self._variables: dict[int, Variable] = {}
        self._watches: list[weakref.ref[Tensor]] = []

    def admit(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Guard the arguments, and return what the function is to get in their place."""
        tensors = {
            source: value
            for name, argument in arguments.items()
            for source, value in walk(name, argument)
            if isinstance(value, Tensor)
        }
        # The options come first, because they turn other calls away soonest.
        for name, argument in arguments.items():
            for source, value in walk(name, argument):
                if source not in tensors:
                    self._admit_other(source, value)
        self._admit_tensors(tensors)
        return [self._with_sizes(name, value) for name, value in arguments.items()]

    def _with_sizes(self, source: str, value: Any) -> Any:
        if source in self._varying:
            return Size(self.script, source, value, late=False)
        if not isinstance(value, tuple | list):
            return value
        return _like(value, [self._with_sizes(f"{source}[{i}]", x) for i, x in enumerate(value)])

    def _admit_other(self, source: str, value: object) -> None:
        require, constant = self.script.require, self.script.constant
        if value is None or isinstance(value, bool | torch.dtype):
            require(f"{source} is {constant(value)}")
            return
        has_type = f"type({source}) is {constant(type(value))}"
        if isinstance(value, tuple | list):
            require(f"{has_type} and len({source}) == {len(value)}")
        elif source in self._varying:
            require(has_type)
        else:  # It is mostly the very same object.
            same = self.script.named(value)
            require(f"{source} is {same} or {has_type} and {source} == {same}")

    def _admit_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        require, distinct = self.script.require, {}
        for source, tensor in tensors.items():
            if self.knows(tensor):
                require(f"{source} is {self.variable(tensor).name}")
                continue
            varies = any(size.startswith(f"{source}.") for size in self._varying)
            variable = self._variables[id(tensor)] = Variable(self.script, source, False, varies)
            variable.fixed["shape"] = self._fixed(f"{source}.shape", tensor.shape)
            variable.fixed["stride()"] = self._fixed(f"{source}.stride()", tensor.stride())
            distinct[source] = variable
            # These also turn away what has no strides, before `tensor_guard` sees it.
            require(f"type({source}) is {self.script.constant(type(tensor))}")
            require(f"not {source}.is_nested")
            (variable.number("data_ptr()", tensor.data_ptr()) % ALIGNMENT).pin()
        guard = tensor_guard(
            [tensors[source] for source in distinct],
            [variable.fixed["shape"] for variable in distinct.values()],
            [variable.fixed["stride()"] for variable in distinct.values()],
        )
        require(f"{self.script.constant(guard)}({', '.join(distinct)})")

    def _fixed(self, source: str, sizes: tuple[int, ...]) -> list[int | None]:
        return [None if f"{source}[{axis}]" in self._varying else n for axis, n in enumerate(sizes)]

    def add(self, tensor: Tensor, varies: bool) -> str:
        """Name the result of a step. The plan lets go of it where the function does."""
        name, key = self.script.variable("t"), id(tensor)

        def release(_: object) -> None:
            self._variables.pop(key, None)
            self.script.write(f"del {name}", Effect.RELEASE)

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
    return _like(value, [map_leaves(function, member) for member in _members(value)])


def _like(value: Any, members: list[Any]) -> Any:
    if isinstance(value, slice) or hasattr(value, "_fields"):
        return type(value)(*members)
    return type(value)(members)


def concrete(value: Any) -> Any:
    """`value` with each `Size` as the int that it is in the recorded call."""
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Size) else leaf, value)
