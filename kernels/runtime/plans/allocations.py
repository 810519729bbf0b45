"""The layout of a new tensor or view, worked out from the call that makes it.

A plan that knows it can go straight to the allocator, and guards on it before any step has run.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.plans.values import Values, concrete

Layout = tuple[tuple[Any, ...], tuple[Any, ...]]  # Shape and strides, which may hold `Size`s.

# Where the sizes start among the arguments of the functions that make a contiguous tensor.
_SIZES_FROM = {"empty": 0, "zeros": 0, "new_empty": 1, "new_zeros": 1, "randint": -1}


def layout_of(
    values: Values, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: object
) -> Layout | None:
    """The layout of `result` in every call that the plan serves; None if it must be asked."""
    if not isinstance(result, Tensor) or result.requires_grad or "out" in kwargs:
        return None
    if name == "empty_like":
        like = values.variable(args[0])
        if not like.varies:
            return tuple(result.shape), result.stride()
        if kwargs.get("memory_format") != torch.contiguous_format:
            return None
        layout = _dense(like.vector("shape", args[0].shape), range(result.ndim))
    elif name == "empty_permuted":
        layout = _dense(*args)
    elif name in _SIZES_FROM:
        sizes = args[_SIZES_FROM[name] :]
        listed = len(sizes) == 1 and isinstance(sizes[0], tuple | list)
        layout = _dense(sizes[0] if listed else sizes, range(len(sizes[0] if listed else sizes)))
    else:
        return None
    return layout if concrete(layout) == (result.shape, result.stride()) else None


def follow_axes(
    values: Values, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> None:
    """Note the layout of views that only reorder or drop the axes of a known one."""
    if name not in ("transpose", "permute", "unbind") or kwargs:
        return
    layout, (_, *given) = values.variable(args[0]).layout(), args
    if layout is None or any(type(axis) is not int for axis in given):
        return
    axes = list(range(args[0].ndim))
    if name == "transpose":
        axes[given[0]], axes[given[1]] = axes[given[1]], axes[given[0]]
    elif name == "permute":
        axes = given
    else:
        del axes[given[0] if given else 0]
    for view in result if name == "unbind" else [result]:
        for query, sizes in zip(("shape", "stride()"), layout, strict=True):
            values.variable(view).know(query, [sizes[axis] for axis in axes])


def _dense(shape: Sequence[Any], order: Sequence[int]) -> Layout:
    """The layout whose axes lie in memory in `order`, outermost first."""
    strides: list[Any] = [1] * len(shape)
    for inner, outer in itertools.pairwise(reversed(order)):
        strides[outer] = strides[inner] * max(shape[inner], 1)
    return tuple(shape), tuple(strides)
