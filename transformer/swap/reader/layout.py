"""Ops that only move elements, reduced to `reshape`, `permute`, `expand`, `slice` and `cat`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

from fusedformer.transformer.swap.reader.algebra import Expr, Size, atom, never_negative
from fusedformer.transformer.swap.report import LeftAlone


def axis(x: Expr, dim: int) -> int:
    """`dim`, counted from the front."""
    return range(len(x.dims))[dim]


def _replaced(x: Expr, first: int, last: int, *sizes: Size) -> tuple[Size, ...]:
    """The shape of `x`, with `sizes` in place of the axes `first` to `last`."""
    return (*x.dims[:first], *sizes, *x.dims[last + 1 :])


def _listed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes sizes one by one, or as a sequence."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values


def _product(sizes: Sequence[Any]) -> Any:
    return math.prod(sizes)


def reshape(x: Expr, *sizes: Any) -> Any:
    shape = _listed(sizes)
    if -1 in shape:
        rest = _product(x.dims) / -_product(shape)
        shape = tuple((int(rest) if type(rest) is float else rest) if n == -1 else n for n in shape)
    factor, x = x.split_factor()
    x, *_ = x.operands_of("reshape") or (x,)
    # In a product only the operands remain, so they hold what matters there of the shape.
    aligned = tuple(itertools.dropwhile(lambda size: size == 1, shape))
    return factor * (x if shape == x.dims else atom("reshape", x, aligned, shape=shape))


def unsqueeze(x: Expr, dim: int) -> Any:
    dim = range(len(x.dims) + 1)[dim]
    return reshape(x, _replaced(x, dim, dim - 1, 1))


def flatten(x: Expr, start_dim: int = 0, end_dim: int = -1) -> Any:
    first, last = axis(x, start_dim), axis(x, end_dim)
    return reshape(x, _replaced(x, first, last, _product(x.dims[first : last + 1])))


def unflatten(x: Expr, dim: int, sizes: tuple[Size, ...]) -> Any:
    return reshape(x, _replaced(x, axis(x, dim), axis(x, dim), *sizes))


def permute(x: Expr, *dims: Any) -> Any:
    order = tuple(axis(x, dim) for dim in _listed(dims))
    factor, x = x.split_factor()
    if earlier := x.operands_of("permute"):
        x, order = earlier[0], tuple(earlier[1][dim] for dim in order)
    if order != tuple(sorted(order)):
        x = atom("permute", x, order, shape=tuple(x.dims[dim] for dim in order))
    return factor * x


def transpose(x: Expr, dim0: int, dim1: int) -> Any:
    order = list(range(len(x.dims)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(x, *order)


def expand(x: Expr, *sizes: Any) -> Expr:
    given = _listed(sizes)
    shape = tuple(x.dims[i - len(given)] if n == -1 else n for i, n in enumerate(given))
    return x if shape == x.dims else atom("expand", x, shape, shape=shape)


def repeat_interleave(x: Expr, repeats: Size, dim: int) -> Any:
    dim = axis(x, dim)
    copies = expand(unsqueeze(x, dim + 1), _replaced(x, dim, dim, x.dims[dim], repeats))
    return flatten(copies, dim, dim + 1)


def _bound(position: Any, size: Size) -> Any:
    """A slice's end as Python clamps it."""
    if isinstance(position, int) and isinstance(size, int):
        return slice(position).indices(size)[1]
    if position != 0 and never_negative(-position):
        position += size
    inside = never_negative(position) and never_negative(size - position)
    return position if inside else atom("clamped", position, size)


def _slice(x: Expr, dim: int, part: slice) -> Expr:
    size, step = x.dims[dim], part.step or 1
    inner, *_ = x.operands_of("reshape") or (x,)
    if inner is not x and dim == len(x.dims) - 1 and inner.dims[-1:] == (size,):
        features = _slice(inner, len(inner.dims) - 1, part)
        return cast(Expr, reshape(features, _replaced(x, dim, dim, features.dims[-1])))
    # A start of 1 in steps of 2 is the odd features, of which an empty tensor has none as well.
    start = part.start if part.start in range(step) else _bound(part.start or 0, size)
    stop = size if part.stop is None else _bound(part.stop, size)
    if (start, stop, step) == (0, size, 1):
        return x
    length = (stop - start + step - 1) // step
    return atom("slice", x, dim, start, stop, step, shape=_replaced(x, dim, dim, length))


def getitem(x: Expr, index: Any) -> Any:
    if x.shape is None and isinstance(index, int):
        return atom("item", x, index, shape=None)
    parts = list(index) if isinstance(index, tuple) else [index]
    if ... in parts:
        named = sum(part is not None for part in parts) - 1
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(x.dims) - named)
    for dim, part in enumerate(parts):
        if part is None:
            x = unsqueeze(x, dim)
        elif isinstance(part, slice):
            x = _slice(x, dim, part)
        else:
            raise LeftAlone("it picks single elements of a tensor")
    return x


def unbind(x: Expr, dim: int = 0) -> tuple[Expr, ...]:
    """Of an axis that was just split off the features, as RoPE does it."""
    inner, *_ = x.operands_of("reshape") or (x,)
    dim, count, last = axis(x, dim), x.dims[dim], len(inner.dims) - 1
    if inner is x or inner.dims[:-1] != x.dims[:-2] or dim < last or not isinstance(count, int):
        raise LeftAlone("it picks single elements of a tensor")
    if dim == last:
        return chunk(inner, count, last)
    return tuple(_slice(inner, last, slice(start, None, count)) for start in range(count))


def split(x: Expr, sizes: Any, dim: int = 0) -> tuple[Expr, ...]:
    dim = axis(x, dim)
    if not isinstance(sizes, tuple):
        sizes = (sizes,) * math.ceil(x.dims[dim] / sizes)
    ends = [sum(sizes[:count]) for count in range(len(sizes) + 1)]
    return tuple(_slice(x, dim, slice(ends[i], ends[i + 1])) for i in range(len(sizes)))


def chunk(x: Expr, chunks: int, dim: int = 0) -> tuple[Expr, ...]:
    return split(x, (x.dims[dim] + chunks - 1) // chunks, dim)


def cat(tensors: tuple[Expr, ...], dim: int = 0, *, axis: int | None = None) -> Expr:
    dim = range(len(tensors[0].dims))[dim if axis is None else axis]
    parts = [x for x in tensors if x.dims[dim] != 0]
    shape = _replaced(parts[0], dim, dim, sum(x.dims[dim] for x in parts))
    return parts[0] if len(parts) == 1 else atom("cat", dim, *parts, shape=shape)


def stack(tensors: tuple[Expr, ...], dim: int = 0) -> Expr:
    return cat(tuple(unsqueeze(x, dim) for x in tensors), dim)
