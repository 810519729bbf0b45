"""Run one launch in Triton's interpreter. Triton is patched only while that launch lasts."""

import contextlib
import functools
import inspect
import itertools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from fusedformer.kernels.offline.arithmetic import OPTIONS, RepairedBuilder
from fusedformer.kernels.runtime.language import tl
from fusedformer.kernels.runtime.launch import Launch

_MISSING = object()
_lock = threading.RLock()
_builders: list[type[RepairedBuilder]] = [RepairedBuilder]


@contextlib.contextmanager
def interpreting_with(builder: type[RepairedBuilder]) -> Iterator[None]:
    """Have `builder` carry out the operations of interpreted kernels."""
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return stock.InterpretedFunction(function).rewrite()


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """What the interpreter replaces in Triton, and our repairs. Finding it takes milliseconds."""
    scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patched = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    patched |= {
        # `int()` of a one-element array is an error from NumPy 2.4 on.
        (tl.tensor, "__index__"): lambda self: int(self.handle.data.item()),
        (JITFunction, "__call__"): _call,
        (stock.InterpretedFunction, "__call__"): _call,  # What `TRITON_INTERPRET=1` makes of them.
        (JITFunction, "__get__"): _bind,
        (stock.ReduceOps, "sum"): _sum_as_tree,
        (stock, "_get_np_dtype"): _cached_by_name(stock._get_np_dtype),
        (stock.interpreter_builder, "options"): OPTIONS,
    }
    return [(owner, name, value) for (owner, name), value in patched.items()]


def _call(helper: Any, *args: Any, **named: Any) -> Any:
    return _rewritten(helper.fn)(*args, **named)


def _bind(helper: Any, instance: Any, owner: Any = None) -> Any:
    """Lets a jitted helper serve as a method, as in `x.sum()`."""
    return helper if instance is None else functools.partial(helper, instance)


def _sum_as_tree(reduction: Any, tensor: Any) -> Any:
    """A GPU sums pairwise, and NumPy does so only along a contiguous axis."""
    data, axis = tensor.handle.data, reduction.axis
    if axis is None:
        return reduction.to_tensor(data.sum(keepdims=reduction.keep_dims), tensor.dtype)
    total = np.ascontiguousarray(np.moveaxis(data, axis, -1)).sum(-1)
    total = np.expand_dims(total, axis) if reduction.keep_dims else total
    return reduction.to_tensor(total, tensor.dtype)


def _cached_by_name(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[str, Any] = {}

    def cached(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = convert(dtype)
        return known[name]

    return cached


@contextlib.contextmanager
def _patched_triton(builder: type[RepairedBuilder]) -> Iterator[Any]:
    """Make `triton.language` and `@triton.jit` helpers compute on NumPy arrays."""
    with _lock, np.errstate(all="ignore"):
        before = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in _patches()]
        stock_builder = type(stock.interpreter_builder)
        try:
            stock.interpreter_builder.__class__ = builder
            for owner, name, value in _patches():
                setattr(owner, name, value)
            yield stock.interpreter_builder
        finally:
            stock.interpreter_builder.__class__ = stock_builder
            for owner, name, value in before:
                if value is _MISSING:
                    delattr(owner, name)
                else:
                    setattr(owner, name, value)


def _as_argument(value: Any) -> Any:
    """`value` as a kernel sees it."""
    if isinstance(value, tuple):
        members = [_as_argument(member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, float):  # The stock interpreter keeps Python's double precision.
        return tl.tensor(stock.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return stock._implicit_cvt(value)


def run_interpreted(launch: Launch) -> None:
    """Run `launch` on its CPU tensors, in place."""
    kernel = launch.kernel
    named = {name: value for name, value in launch.options.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*launch.args, **named)
    bound.apply_defaults()
    grid = (*launch.grid, 1, 1)[:3]
    programs = list(itertools.product(*map(range, grid)))
    with _patched_triton(_builders[-1]) as builder:
        builder.begin(launch.name, bound.args, programs)
        arguments = [
            value if kernel.fn.__annotations__.get(name) is tl.constexpr else _as_argument(value)
            for name, value in bound.arguments.items()
        ]
        builder.set_grid_dim(*grid)
        for program in programs:
            builder.set_grid_idx(*program)
            kernel(*arguments)
