"""Stand-ins for modules, functions, containers and other objects. They record the guard."""

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.runtime.torch_compat import own_buffers, own_children, own_parameters
from fusedformer.transformer.fused.guard import Guard, is_stock, original_class
from fusedformer.transformer.swap.reader.bytecode import require_readable
from fusedformer.transformer.swap.reader.operations import HIDDEN_SCORE, LOWEST
from fusedformer.transformer.swap.reader.symbols import (
    Symbol,
    Trace,
    apply,
    exprs_of,
    is_plain,
    opaque_call,
)
from fusedformer.transformer.swap.report import LeftAlone

_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "len", "list"),
    *("max", "min", "range", "reversed", "slice", "sum", "tuple", "zip"),
)
_SEQUENCES = (list, tuple, nn.ModuleList, nn.Sequential)


class StandIn:
    """Stands for a real object. Whatever is asked of it goes to its `World`."""

    def __init__(self, world: "World", variable: str, real: Any) -> None:
        object.__setattr__(
            self, "state", SimpleNamespace(world=world, variable=variable, real=real)
        )

    def __getattribute__(self, name: str) -> Any:
        return StandIn if name == "__class__" else _state(self).world.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _state(self).world.store(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _state(self).world.call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(_state(self).world.items(self)))

    def __getitem__(self, index: Any) -> Any:
        return _state(self).world.items(self)[index]

    def __len__(self) -> int:
        return len(_state(self).world.items(self))

    def __bool__(self) -> bool:
        world, real = _state(self).world, real_of(self)
        if hasattr(type(real), "__len__") or hasattr(type(real), "__bool__"):
            return len(self) > 0
        world.require_class(self)
        return True

    def _refuse(self, *_: Any) -> NoReturn:
        raise LeftAlone(f"it inspects a {type(real_of(self)).__name__}")

    __eq__ = __hash__ = __repr__ = __format__ = _refuse


def _state(stand_in: StandIn) -> Any:
    return object.__getattribute__(stand_in, "state")


def real_of(value: Any) -> Any:
    """The object that a stand-in stands for."""
    return _state(value).real if type(value) is StandIn else value


def is_linear(module: object) -> bool:
    """Whether `module` is an `nn.Linear`, or has the sizes of one, as adapters around it do."""
    return all(type(getattr(module, name, None)) is int for name in ("in_features", "out_features"))


class World:
    """Hands out the stand-ins of one reading, and runs code among them.

    Attributes:
        called: The submodules whose calls are opaque, in the order of their first call.
        tensors: The parameters and buffers that the code has read.
        inlined: Submodules to read, although they have parameters.
        opaque: Functions and submodules that are not read. A formula has to call them too.
        scratch: Attributes that the code may assign.
    """

    def __init__(self, guard: Guard) -> None:
        self.guard, self.trace = guard, Trace()
        self.called: list[Any] = []
        self.tensors: list[Symbol] = []
        self.inlined: list[nn.Module] = []
        self.opaque: list[Callable[..., Any]] = []
        self.scratch: set[str] = set()
        self._stand_ins: dict[int, tuple[str, Any, Any]] = {}
        self._variables: dict[int, str] = {}

    def see(self, variable: str, value: Any) -> Any:
        """The stand-in for `value`, which the guard will find in `variable`."""
        if is_plain(value) or (type(value) in (tuple, torch.Size) and all(map(is_plain, value))):
            self.guard.require_same(variable, value)
            return value
        if inspect.isroutine(value) or isinstance(value, ModuleType | type):
            if not isinstance(value, MethodType):
                self.guard.require_same(variable, value)
                variable = self.guard.constant(value)
            return StandIn(self, variable, value)
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = (variable, self._new_stand_in(variable, value), value)
        first, stand_in, _ = self._stand_ins[id(value)]
        if first != variable:
            self.guard.require(f"{variable} is {first}")
        return stand_in

    def _new_stand_in(self, variable: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            self.guard.require(f"{variable} is not None")
            return StandIn(self, variable, value)
        self.guard.require(f"{variable}.shape == {tuple(value.shape)}")
        self.tensors.append(self.trace.tensor(variable, *value.shape))
        self._variables[id(self.tensors[-1])] = variable
        return self.tensors[-1]

    def variable_of(self, value: Any) -> str:
        """Where the guard has the real counterpart of `value`."""
        if type(value) is StandIn:
            return str(_state(value).variable)
        return self._variables[id(value)] if type(value) is Symbol else self.guard.constant(value)

    def require_class(self, stand_in: StandIn) -> type:
        """The class of the real object, on which the reading now relies."""
        variable, real = self.variable_of(stand_in), real_of(stand_in)
        find: Any = original_class if isinstance(real, nn.Module) else type
        cls: type = find(real)
        self.guard.require_same(self.guard.apply(find, variable), cls)
        return cls

    def attribute(self, owner: StandIn, name: str) -> Any:
        variable, real = self.variable_of(owner), real_of(owner)
        if (variable, name) in self.trace.stored:
            return self.trace.stored[variable, name]
        if isinstance(real, nn.Module):
            if name == "training":
                return self.trace.decide("training", variable)
            for table in (own_parameters, own_buffers, own_children):
                if name in table(real):
                    return self.see(self.guard.member(variable, table, name), table(real)[name])
            if (method := self._method(owner, name)) is not None:
                return method
        if not hasattr(real, name):
            self.guard.require(f"not hasattr({variable}, {name!r})")
            raise AttributeError(name)
        return self.see(self.guard.attribute(variable, name), getattr(real, name))

    def _method(self, owner: StandIn, name: str) -> Any:
        """A method of the module's class, which may have been swapped or may be yet."""
        cls = original_class(real_of(owner))
        declared = inspect.getattr_static(cls, name, None)
        if name in vars(real_of(owner)) or not isinstance(declared, FunctionType):
            return None
        self.require_class(owner)
        self.guard.require(f"{name!r} not in {self.variable_of(owner)}.__dict__")
        return self.bind(cls, name, owner)

    def bind(self, cls: type, name: str, instance: Any) -> Any:
        """The method `name` of `cls`, as a method of the stand-in `instance`."""
        function = self.see(
            self.guard.attribute(self.guard.constant(cls), name), getattr(cls, name)
        )
        return _BoundMethod(function, instance)

    def store(self, owner: StandIn, name: str, value: Any) -> None:
        if name not in self.scratch:
            raise LeftAlone(f"it stores `{name}`")
        self.trace.stored[self.variable_of(owner), name] = value

    def items(self, container: StandIn) -> list[Any]:
        variable, real = self.variable_of(container), real_of(container)
        if self.require_class(container) not in _SEQUENCES:
            raise LeftAlone(f"it looks into a {type(real).__name__}")
        if isinstance(real, nn.Module):
            names = list(own_children(real))
            self.guard.require(f"list({self.guard.apply(own_children, variable)}) == {names}")
            return [self.attribute(container, name) for name in names]
        self.guard.require(f"len({variable}) == {len(real)}")
        return [self.see(self.guard.fetch(f"{variable}[{i}]"), real[i]) for i in range(len(real))]

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = real_of(callee)
        name = getattr(real, "__name__", type(real).__name__)
        if isinstance(real, nn.Module):
            return self._call_module(callee, args, kwargs)
        if isinstance(real, MethodType):
            return callee.__func__(callee.__self__, *args, **kwargs)
        if type(real) is functools.partial:
            keywords = self.guard.attribute(self.variable_of(callee), "keywords")
            self.guard.require(f"{keywords} == {self.guard.constant(dict(real.keywords))}")
            return callee.func(*callee.args, *args, **{**real.keywords, **kwargs})
        if any(real is each for each in self.opaque):
            others = [self.variable_of(each) for each in args[1:]]
            return opaque_call(self.trace, name, (args[0], *others), exprs_of(args[0]).shape)
        if real is vars(math).get(name, math) and all(map(is_plain, args)):
            return real(*args)
        if real is torch.finfo and type(args[0]) is Symbol:
            return SimpleNamespace(min=Symbol(self.trace, LOWEST, HIDDEN_SCORE))
        if real is torch.jit.is_scripting:  # type: ignore[attr-defined]
            return False
        if is_stock(real, name) and real in (getattr(torch, name, None), getattr(F, name, None)):
            return apply(real, *args, **kwargs)
        if isinstance(real, FunctionType) and not _is_torchs_helper(real):
            return self._run(real, args, kwargs)
        raise LeftAlone(f"it calls `{name}`")

    def _call_module(self, child: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real, variable = real_of(child), self.variable_of(child)
        is_dropout = original_class(real) is nn.Dropout
        if not is_dropout and self._is_inlined(real, args):
            return self.skip_call(child)(*args, **kwargs)
        if not any(child is each for each in self.called):
            self.called.append(child)
        if is_dropout:
            self.skip_dropout(child)
            return opaque_call(self.trace, variable, args, exprs_of(args[0]).shape)
        operands = self._by_position(child, args, kwargs) if kwargs else args
        if is_linear(real) and (shape := exprs_of(operands[0]).shape):
            shape = (*shape[:-1], child.out_features)
            return opaque_call(self.trace, variable, operands, shape, allocates=True)
        return opaque_call(self.trace, variable, operands, None)

    def _is_inlined(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Activations and mere wiring are read as part of their caller."""
        if module in self.opaque:
            return False
        is_activation = not (own_children(module) or own_parameters(module) or own_buffers(module))
        takes_code = any(type(each) is not Symbol and callable(each) for each in args)
        is_wiring = takes_code or original_class(module) is nn.Sequential
        return is_wiring or module in self.inlined or (is_activation and not is_linear(module))

    def _by_position(self, child: StandIn, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        forward = self.guard.keep(self.require_class(child), "forward")
        bound = inspect.signature(forward).bind(None, *args, **kwargs)
        return (*bound.args[1:], *sorted(bound.kwargs.items()))

    def skip_call(self, child: StandIn) -> Any:
        """Rely on a call of `child` being no more than its class's `forward`, and return that."""
        cls = self.guard.skip_call(self.variable_of(child), real_of(child))
        if self.guard.keep(cls, "__call__") is not nn.Module.__call__:
            raise LeftAlone(f"{cls.__name__} overrides `__call__`")
        return self.bind(cls, "forward", child)

    def skip_dropout(self, child: StandIn) -> None:
        """Rely on `child` only dropping out. Its rate and mode are read on each call."""
        self.skip_call(child)
        if original_class(real_of(child)) is not nn.Dropout:
            raise LeftAlone(f"its dropout is a {type(real_of(child)).__name__}, not nn.Dropout")
        self.require_stock(nn.Dropout, "forward")
        self.require_stock(F, "dropout")

    def require_stock(self, owner: Any, name: str, package: ModuleType = torch) -> None:
        """Rely on a function of a library's class or module being what the library shipped."""
        qualified = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
        if not is_stock(self.guard.keep(owner, name), qualified, package):
            raise LeftAlone(f"`{qualified}` has been patched")

    def _run(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a copy of `function` whose globals, closure and defaults are stand-ins."""
        require_readable(function.__code__)
        variable = self.guard.constant(function)
        cells = []
        for index, cell in enumerate(function.__closure__ or ()):
            found = self.guard.fetch(f"{variable}.__closure__[{index}].cell_contents")
            cells.append(CellType(self.see(found, cell.cell_contents)))
        defaults = self.see(self.guard.attribute(variable, "__defaults__"), function.__defaults__)
        namespace = _Globals(self, function, args[0] if args else None)
        copy = FunctionType(function.__code__, namespace, None, tuple(defaults or ()), tuple(cells))
        copy.__kwdefaults__ = {
            name: self.see(self.guard.fetch(f"{variable}.__kwdefaults__[{name!r}]"), value)
            for name, value in (function.__kwdefaults__ or {}).items()
        }
        return copy(*args, **kwargs)


def _is_torchs_helper(function: FunctionType) -> bool:
    """The `forward` methods of torch.nn are read. Its other functions are known, or refused."""
    code = function.__code__
    return is_stock(function, code.co_qualname) and code.co_name != "forward"


class _BoundMethod:
    def __init__(self, function: StandIn, instance: Any) -> None:
        self._call = functools.partial(function, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __eq__(self, other: object) -> NoReturn:
        raise LeftAlone("it compares methods")


class _Globals(dict[str, Any]):
    """The globals and builtins of one call of `function`, whose first argument is `instance`."""

    def __init__(self, world: World, function: FunctionType, instance: Any) -> None:
        super().__init__(__builtins__={})
        self._world, self._function, self._instance = world, function, instance

    def __missing__(self, name: str) -> Any:
        if name in self._function.__globals__:
            variable = self._world.guard.global_of(self._function, name)
            return self._world.see(variable, self._function.__globals__[name])
        if name in ("super", "isinstance"):
            return getattr(self, f"_{name}")
        if name in (*_PURE_BUILTINS, "getattr", "hasattr") or name.endswith("Error"):
            return getattr(builtins, name)
        raise LeftAlone(f"it uses `{name}`")

    def _super(self, after: Any = None, instance: Any = None) -> Any:
        if after is None:
            cells = zip(
                self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True
            )
            after, instance = dict(cells)["__class__"].cell_contents, self._instance
        order = self._world.require_class(instance).__mro__
        return _Super(self._world, order[order.index(real_of(after)) + 1 :], instance)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        wanted = tuple(map(real_of, classes if type(classes) is tuple else [classes]))
        if type(value) is StandIn:
            return issubclass(self._world.require_class(value), wanted)
        if type(value) is not Symbol:
            return isinstance(value, wanted)
        is_tensor = bool(exprs_of(value).shape) and Tensor in wanted
        return is_tensor or self._world.trace.decide("isinstance", exprs_of(value), wanted)


class _Super:
    def __init__(self, world: World, classes: tuple[type, ...], instance: StandIn) -> None:
        self._world, self._classes, self._instance = world, classes, instance

    def __getattr__(self, name: str) -> Any:
        for cls in self._classes:
            if name in vars(cls):
                return self._world.bind(cls, name, self._instance)
            if hasattr(cls, name):  # It may come to override the method.
                self._world.guard.keep(cls, name)
        raise AttributeError(name)
