"""A function like `apply_rotary_pos_emb(q, k, cos, sin)` becomes one launch.

The model keeps making its own tables, and the kernel reads every entry that the original would. So
every frequency scaling carries over. Each kind of call is read when it is first made.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.fallback import kernels_serve, left_to_pytorch, warn_fallback
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import constant_when_compiled
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import delegates_of
from fusedformer.transformer.swap.reader.reading import Case, Reader
from fusedformer.transformer.swap.reader.symbols import is_plain, samples_of
from fusedformer.transformer.swap.rebind import find_globals
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.huggingface import compat

_FUNCTION_NAME = re.compile(r"apply\w*_(rot|rope)")
# The axes of q, and of the tables: batch, heads, length, features, and those of size 1.
_LAYOUTS = (
    *(("BHLD", tables) for tables in ("BLD", "LD", "B1LD")),
    *(("BLHD", tables) for tables in ("BLD", "LD", "L1D", "BL1D")),
    ("LHD", "LD"),
)
_MOST_KINDS = 32


class Rotation(NamedTuple):
    """One way to write RoPE.

    Attributes:
        axes: Those of q.
        table_axes: Those of the tables.
        given: How the tables arrive: as two tensors, as one complex, or as one of sin and then cos.
        tables: Whether they hold an angle for each feature, for each pair, or for each pair in
            their first half.
        interleaved: Whether a pair is two neighbours, and not one feature from each half.
        joins: How the two results of each pair are put together. None for `x * cos + turned * sin`.
        padded: Whether the code gives the tables the rank of q, where broadcasting would do.
        partial: Whether the tables may cover only the first part of the head.
        dtypes: Those of the results.
    """

    axes: str
    table_axes: str
    given: Literal["cos, sin", "sin, cos", "complex", "joined"]
    tables: Literal["feature", "pair", "first half"]
    interleaved: bool
    joins: Literal["cat", "stack"] | None
    padded: bool = True
    partial: bool = False
    dtypes: tuple[torch.dtype, ...] = ()

    @property
    def table_count(self) -> int:
        """How many tensors hold the tables."""
        return 2 if "," in self.given else 1

    def formula(self, *operands: Tensor) -> Any:
        tensors, tables = operands[: -self.table_count], operands[-self.table_count :]
        if self.given == "complex":
            pairs = [torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in tensors]
            rotated = [torch.view_as_real(x * self._spread(*tables)).flatten(-2) for x in pairs]
        else:
            cos, sin = map(self._spread, self._cos_and_sin(tables))
            width = cos.size(-1) * (1 if self.joins is None else 2)
            rotated = [
                torch.cat([self._rotate(x[..., :width], cos, sin), x[..., width:]], dim=-1)
                for x in tensors
            ]
        return rotated[0] if len(rotated) == 1 else tuple(rotated)

    def _cos_and_sin(self, tables: Any) -> tuple[Tensor, Tensor]:
        if self.given == "complex":
            tables = torch.view_as_real(tables[0].resolve_conj()).unbind(-1)
        elif self.given != "cos, sin":
            tables = (tables[0].chunk(2, dim=-1) if self.given == "joined" else tables)[::-1]
        if self.tables == "first half":
            tables = [x[..., : x.size(-1) // 2] for x in tables]
        return tables[0], tables[1]

    def _spread(self, table: Tensor) -> Tensor:
        if self.padded:
            sizes = dict(zip(self.table_axes, table.shape, strict=True))
            table = table.reshape([sizes.get(axis, 1) for axis in self.axes])
        repeats = self.tables != "feature" and self.joins is None and self.given != "complex"
        return table.repeat_interleave(2, dim=-1) if repeats else table

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, dim=-1)
        parts = [-b, a] if self.joins is None else [a * cos - b * sin, b * cos + a * sin]
        alternate = self.interleaved and self.joins != "cat"
        joined = torch.stack(parts, dim=-1).flatten(-2) if alternate else torch.cat(parts, dim=-1)
        return x * cos + joined * sin if self.joins is None else joined

    def fits(self, operands: Any) -> bool:
        """Whether these are sizes that it was read for, and tables that need no gradient."""
        shape, axes = operands[-1].shape, self.table_axes
        width = shape[-1] * (2 if self.tables == "pair" else 1)
        scale = 2 if self.given == "joined" else 1
        return (
            not any(table.requires_grad for table in operands[-self.table_count :])
            and ("1" not in axes or shape[axes.index("1")] == 1)
            and all(
                (width == scale * x.shape[-1] or (self.partial and width < scale * x.shape[-1]))
                and shape[axes.index("L")] == x.shape[self.axes.index("L")]
                for x in operands[: -self.table_count]
            )
        )

    def fused(self, operands: Any) -> Any:
        tensors, tables = operands[: -self.table_count], operands[-self.table_count :]
        # Under autocast they stay narrow, since attention would cast them back.
        if autocast_dtype(operands[0]) is None:
            wanted = zip(tensors, self.dtypes, strict=True)
            tensors = [x if x.dtype == dtype else x.to(dtype) for x, dtype in wanted]
        if "1" in self.table_axes:
            tables = [x.squeeze(self.table_axes.index("1")) for x in tables]
        cos, sin = self._cos_and_sin(tables)
        heads_first = self.axes == "BHLD"
        if not heads_first:
            tensors = [x.transpose(-3, -2) for x in tensors]
        options: dict[str, Any] = {
            "interleaved": self.interleaved,
            "per_feature": self.tables == "feature",
        }
        if len(tensors) == 1:
            rotated = [rope(tensors[0], cos, sin, **options)]
        else:
            rotated = list(rope_qk(tensors[0], tensors[1], cos, sin, **options))
        if self.interleaved and self.joins == "cat":  # DeepSeek sorts the pairs into halves.
            rotated = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in rotated]
        rotated = rotated if heads_first else [x.transpose(-3, -2) for x in rotated]
        return rotated[0] if len(rotated) == 1 else tuple(rotated)


def _spellings(layout: tuple[str, str], given: Any, per_pair: bool) -> Iterator[Rotation]:
    tables: Any = "pair" if per_pair else "first half"
    forms: list[Any] = [] if per_pair else [("feature", False, None), ("feature", True, None)]
    forms += [(tables, True, None), (tables, False, "cat"), (tables, True, "cat")]
    forms += [(tables, True, "stack")]
    for padded, form in itertools.product((True, False), forms):
        yield Rotation(*layout, given, *form)._replace(padded=padded)


def _case(reader: Reader, count: int, form: Rotation, rest: bool) -> Case:
    trace = reader.trace
    pairs = trace.size("pairs", 4)
    width = 2 * pairs + 2 * trace.size("other pairs", 1) if rest else 2 * pairs
    sizes = {"B": trace.size("B", 2), "L": trace.size("L", 5), "D": width, "1": 1}
    tensors = []
    for name, heads in [("q", 3), ("k", 1)][:count]:
        sizes["H"] = trace.size(f"heads of {name}", heads)
        tensors.append(trace.tensor(name, *(sizes[axis] for axis in form.axes)))
    sizes["D"] = pairs * (1 if form.tables == "pair" else 2) * (1 + (form.given == "joined"))
    shape = [sizes[axis] for axis in form.table_axes]
    if form.given == "complex":
        return (*tensors, torch.view_as_complex(trace.tensor("table", *shape, 2)))  # type: ignore[arg-type]
    return (*tensors, *(trace.tensor(f"table {i}", *shape) for i in range(form.table_count)))


# A kind of call has one of these for each argument: a keyword or None, and a tensor's rank and
# dtype, a pair of those, or a constant.
Kind = tuple[tuple[str | None, str, Any], ...]


def _kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Kind, list[Tensor]]:
    """The kind of a call, and its tensors."""
    kind: list[Any] = []
    tensors = []
    for name, x in [*zip([None] * len(args), args, strict=True), *kwargs.items()]:
        if isinstance(x, Tensor):
            kind.append((name, "tensor", (x.ndim, x.dtype)))
            tensors.append(x)
        elif type(x) is tuple and all(isinstance(each, Tensor) for each in x):
            kind.append((name, "tensors", tuple([(each.ndim, each.dtype) for each in x])))
            tensors += x
        else:
            kind.append((name, type(x).__name__, x) if is_plain(x) else (name, "other", None))
    return tuple(kind), tensors


def _call(function: Any, kind: Kind, *tensors: Any) -> Any:
    """The reverse of `_kind_of`."""
    left, given = iter(tensors), []
    for name, sort, value in kind:
        if sort.startswith("tensor"):
            value = next(left) if sort == "tensor" else tuple(next(left) for _ in value)
        given.append((name, value))
    return function(*(x for name, x in given if not name), **{n: x for n, x in given if n})


def _tensors_in(kind: Kind) -> list[tuple[int, torch.dtype]]:
    groups = [[x] if sort == "tensor" else x for _, sort, x in kind if sort.startswith("tensor")]
    return [each for group in groups for each in group]


def _read(function: Any, kind: Kind, guard: Guard) -> Iterator[Rotation]:
    """The rotation that `function` is in each layout. Raises `LeftAlone` if it is in none."""
    function = compat.unwrap_hub_function(function)
    reader = Reader(function, guard, guard.constant(function))
    reader.trace.ignores_rounding = True
    code = functools.partial(_call, reader.root, kind)
    reasons, found = [], set()
    for count, layout, given, per_pair in _candidates(kind):
        if layout in found:
            continue
        forms = list(_spellings(layout, given, per_pair))
        whole = _case(reader, count, forms[0], rest=False)
        try:
            form = reader.find(code, [whole], forms, "a plain rotation by (cos, sin)")
        except LeftAlone as reason:
            reasons.append(str(reason))
            continue
        found.add(layout)
        with contextlib.suppress(LeftAlone):
            if (form.interleaved, form.joins) != (True, "cat"):
                wider = _case(reader, count, form, rest=True)
                form = form._replace(partial=reader.computes(code, wider, form))
        # Equality is over the reals, so only the function itself knows its results' dtypes.
        samples = zip(samples_of(whole), _tensors_in(kind), strict=True)
        out = _call(function, kind, *(x.to(dtype).contiguous() for x, (_, dtype) in samples))
        yield form._replace(dtypes=tuple(x.dtype for x in (out if count == 2 else [out])))
    if not found:
        raise LeftAlone(reasons[0] if reasons else "it was given other arguments than q and tables")


def _candidates(kind: Kind) -> Iterator[tuple[int, tuple[str, str], str, bool]]:
    """How many tensors may be rotated, the layout, `given`, and whether the tables are by pair."""
    tensors = _tensors_in(kind)
    if not tensors or any(sort == "other" for _, sort, _ in kind):
        return
    ways = ["complex"] if tensors[-1][1].is_complex else ["cos, sin", "sin, cos", "joined"]
    for given, layout, per_pair in itertools.product(ways, _LAYOUTS, (False, True)):
        tables = 2 if "," in given else 1
        count = len(tensors) - tables
        ranks = [len(layout[0])] * count + [len(layout[1])] * tables
        fits = count in (1, 2) and ranks == [rank for rank, _ in tensors]
        if fits and (per_pair or given != "complex"):
            yield count, layout, given, per_pair


class _Reading:
    """One kind of call. `guard` returns its forms, or None if they are stale."""

    def __init__(self, function: Any, kind: Kind) -> None:
        guard = Guard()
        forms: tuple[Rotation, ...] = ()
        # Tracers, transforms and autocast, which the caller may be under, belong to its thread.
        with ThreadPoolExecutor(1) as thread, contextlib.suppress(LeftAlone, RuntimeError):
            forms = thread.submit(tuple, _read(function, kind, guard)).result()
        self.guard = guard.compile(guard.constant(forms), "None")

        @planned
        def rotate(*operands: Tensor) -> Any:
            for form in forms:
                if form.fits(operands):
                    return form.fused(operands)
            raise ValueError("the function was not read for these sizes")

        self.rotate = rotate


class _Readings:
    """Has an attribute for each kind of call. Dynamo would not see a dict grow as it traces."""


def _replacement(original: Any, backend: Backend) -> Callable[..., Any]:
    is_replaced = compat.hub_kernel_check(original)
    names: dict[Kind, str] = {}
    readings = _Readings()

    @constant_when_compiled
    def refresh(kind: Kind) -> str:
        kind = kind if kind in names or len(names) < _MOST_KINDS else ()  # A position, perhaps.
        if kind not in names or getattr(readings, names[kind]).guard(None) is None:
            reading = _Reading(original, kind)
            setattr(readings, name := f"of_{id(reading)}", reading)
            names[kind] = name
        return names[kind]

    def reading_of(kind: Kind) -> Any:
        name = None if is_compiling() else names.get(kind)
        if name is None or (forms := getattr(readings, name).guard(None)) is None:
            name = refresh(kind)
            forms = getattr(readings, name).guard(None)
        return getattr(readings, name), forms

    def rotate(*args: Any, **kwargs: Any) -> Any:
        kind, tensors = _kind_of(args, kwargs)
        if not (tensors and kernels_serve(*tensors)) or left_to_pytorch(backend):
            return original(*args, **kwargs)
        if is_replaced is not None and is_replaced():
            warn_fallback("swapped RoPE: its function has a hook, or a kernel from the Hub")
            return original(*args, **kwargs)
        reading, forms = reading_of(kind)
        if forms:
            try:
                return reading.rotate(*tensors)
            except (ValueError, TypeError):
                pass
        warn_fallback("swapped RoPE: its function is not shown to be a rotation for this call")
        return original(*args, **kwargs)

    def pairs_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool | None:
        """If this call is `rope_qk` of halves with no cast, its `per_feature`. Otherwise None."""
        kind, tensors = _kind_of((q, k, cos, sin), {})
        for form in () if is_replaced and is_replaced() else reading_of(kind)[1] or ():
            is_direct = form.axes == "BHLD" and form.given == "cos, sin" and cos.ndim < 4
            keeps_dtypes = form.dtypes == (q.dtype, k.dtype) or autocast_dtype(q) is not None
            if is_direct and keeps_dtypes and not form.interleaved and form.fits(tensors):
                return None if form.tables == "first half" else form.tables == "feature"
        return None

    vars(rotate)["pairs_halves"] = pairs_halves
    return rotate


def _require_rotation(function: Any) -> None:
    """Raise `LeftAlone` unless some call without options is a rotation."""
    reasons = []
    for count, ranks in itertools.product((2, 1), ((4, 3), (4, 2), (3, 2), (4, 4))):
        x, table = ((None, "tensor", (rank, torch.float32)) for rank in ranks)
        pair = (None, "tensors", (table[2], table[2]))
        in_one = (None, "tensor", (ranks[1], torch.complex64))
        for tables in ((table, table), (pair,), (in_one,), (table,)):
            try:
                next(_read(function, (x,) * count + tables, Guard()))
                return
            except LeftAlone as reason:
                reasons.append(str(reason))
    # An error may be that of a wrong guess at the arguments, which says nothing of the function.
    telling = (each for each in reasons if not re.search("Error|arguments", each))
    raise LeftAlone(next(telling, "it fails on tables in each of the known layouts"))


def _rotates(function: FunctionType, name: str, value: Any) -> bool:
    return callable(value) and bool(_FUNCTION_NAME.search(name))


class RopeRule(Rule):
    name, part = "rope", "rope"
    reaches_delegates = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        own = original_class(module)
        delegates = plan.once((delegates_of, own), lambda: delegates_of(own.forward))
        functions = []
        helpers = [type(vars(module).get(name)) for name in delegates]
        for cls in (own, *helpers):
            functions += plan.once((self, cls), functools.partial(find_globals, cls, _rotates))
        for _, name, function in functions:
            try:
                plan.once((self, function), functools.partial(_require_rotation, function))
            except LeftAlone as reason:
                raise LeftAlone(f"its `{name}` is not read as RoPE: {reason}") from None
        return "RoPE" if functions else None

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        return _replacement(value, backend) if _rotates(function, name, value) else value
