"""A module's `apply_rotary_pos_emb(q, k, cos, sin)` becomes one `rope_qk` launch.

The model keeps making its own tables, and the kernel reads every entry that the original would. So
every frequency scaling carries over.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, left_to_compiler, warn_fallback
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.fused.norm import ask_once
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.reading import Case, Reader
from fusedformer.transformer.swap.rebind import find_globals
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.huggingface import compat

_FUNCTION_NAME = re.compile(r"apply\w*_(rot|rope)")
# The axes of q, and of the tables: batch, heads, length and features.
_LAYOUTS = (("BHLD", "BLD"), ("BLHD", "BLD"), ("LHD", "LD"), ("BHLD", "LD"))


class Rotation(NamedTuple):
    """One way to write RoPE.

    Attributes:
        tables: Whether they hold an angle for each feature, for each pair, or for each pair in
            their first half.
        interleaved: Whether a pair is two neighbours, and not one feature from each half.
        joins: How the two results of each pair are put together. None for `x * cos + turned * sin`.
        axes: Those of q.
        partial: Whether the tables may cover only the first part of the head.
    """

    tables: Literal["feature", "pair", "first half"]
    interleaved: bool
    joins: Literal["cat", "stack"] | None
    axes: str
    partial: bool = False

    def formula(self, *arguments: Tensor) -> Any:
        *tensors, cos, sin = arguments
        cos, sin = self._spread(cos), self._spread(sin)
        width = cos.size(-1) * (1 if self.joins is None else 2)
        rotated = [
            torch.cat([self._rotate(x[..., :width], cos, sin), x[..., width:]], dim=-1)
            for x in tensors
        ]
        return rotated[0] if len(rotated) == 1 else tuple(rotated)

    def _spread(self, table: Tensor) -> Tensor:
        if table.dim() == len(self.axes) - 1:
            table = table.unsqueeze(self.axes.index("H"))
        if self.tables == "first half":
            table = table[..., : table.size(-1) // 2]
        repeats = self.tables != "feature" and self.joins is None
        return table.repeat_interleave(2, dim=-1) if repeats else table

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, dim=-1)
        parts = [-b, a] if self.joins is None else [a * cos - b * sin, b * cos + a * sin]
        alternate = self.interleaved and self.joins != "cat"
        joined = torch.stack(parts, dim=-1).flatten(-2) if alternate else torch.cat(parts, dim=-1)
        return x * cos + joined * sin if self.joins is None else joined

    def fits(self, x: Tensor, cos: Tensor) -> bool:
        """Whether these are sizes that it was read for."""
        width = cos.shape[-1] * (2 if self.tables == "pair" else 1)
        covered = width == x.shape[-1] or (self.partial and width < x.shape[-1])
        return covered and cos.shape[-2] == x.shape[self.axes.index("L")]

    def fused(self, tensors: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        if self.tables == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        heads_first = self.axes == "BHLD"
        if not heads_first:
            tensors = [x.transpose(-3, -2) for x in tensors]
        options = {"interleaved": self.interleaved, "per_feature": self.tables == "feature"}
        if len(tensors) == 1:
            rotated = [rope(tensors[0], cos, sin, **options)]
        else:
            rotated = list(rope_qk(tensors[0], tensors[1], cos, sin, **options))
        if self.interleaved and self.joins == "cat":  # DeepSeek sorts the pairs into halves.
            rotated = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in rotated]
        return rotated if heads_first else [x.transpose(-3, -2) for x in rotated]


def _spellings(axes: str) -> Iterator[Rotation]:
    yield Rotation("feature", False, None, axes)
    yield Rotation("feature", True, None, axes)
    for tables in ("first half", "pair"):
        yield Rotation(tables, True, None, axes)
        yield Rotation(tables, False, "cat", axes)
        yield Rotation(tables, True, "cat", axes)
        yield Rotation(tables, True, "stack", axes)


def _case(reader: Reader, count: int, layout: tuple[str, str], per_pair: bool, rest: bool) -> Case:
    trace = reader.trace
    pairs = trace.size("pairs", 4)
    width = 2 * pairs + 2 * trace.size("other pairs", 1) if rest else 2 * pairs
    sizes = {"B": trace.size("B", 2), "L": trace.size("L", 5), "D": width}
    tensors = []
    for name, heads in [("q", 3), ("k", 1)][:count]:
        sizes["H"] = trace.size(f"heads of {name}", heads)
        tensors.append(trace.tensor(name, *(sizes[axis] for axis in layout[0])))
    sizes["D"] = pairs if per_pair else 2 * pairs
    tables = [trace.tensor(name, *(sizes[axis] for axis in layout[1])) for name in ("cos", "sin")]
    return (*tensors, *tables)


# By the number of arguments, the ranks of q and of the tables, and the value of `unsqueeze_dim=`.
Rotations = dict[tuple[int, int, int, int | None], Rotation]


def _read(function: Any, guard: Guard) -> Rotations:
    """What `function` computes, for each kind of call for which that is a rotation."""
    function = compat.unwrap_hub_function(function)
    reader = Reader(function, guard, guard.constant(function))
    reader.trace.ignores_rounding = True
    found: Rotations = {}
    reasons = []
    for count, axis, layout in itertools.product((2, 1), (None, 1, 2), _LAYOUTS):
        key = (count + 2, len(layout[0]), len(layout[1]), axis)
        options = {} if axis is None else {"unsqueeze_dim": axis}
        code = functools.partial(reader.root, **options)
        for per_pair in (False, True):
            if key not in found:
                try:
                    found[key] = _read_call(reader, code, count, layout, per_pair)
                except LeftAlone as reason:
                    reasons.append(str(reason))
    if not found:
        raise LeftAlone(reasons[0])
    return found


def _read_call(
    reader: Reader, code: Any, count: int, layout: tuple[str, str], per_pair: bool
) -> Rotation:
    forms = [form for form in _spellings(layout[0]) if (form.tables == "pair") == per_pair]
    whole = _case(reader, count, layout, per_pair, rest=False)
    form = reader.find(code, [whole], forms, "a plain rotation by (cos, sin)")
    try:
        partial = reader.computes(code, _case(reader, count, layout, per_pair, rest=True), form)
    except LeftAlone:
        partial = False
    return form._replace(partial=partial and not (form.interleaved and form.joins == "cat"))


def _replacement(original: Any, rotations: Rotations, backend: Backend) -> Callable[..., Any]:
    dtypes: dict[Any, list[torch.dtype]] = {}
    is_replaced = compat.hub_kernel_check(original)

    def result_dtypes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def ask() -> list[torch.dtype]:
            out = original(*args, **kwargs)
            return [x.dtype for x in (out if isinstance(out, tuple) else [out])]

        return ask_once(dtypes, tuple([x.dtype for x in args]), ask)

    def fused(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        *tensors, cos, sin = args
        form = rotations.get((len(args), tensors[0].dim(), cos.dim(), kwargs.get("unsqueeze_dim")))
        if form is None or len(kwargs) > ("unsqueeze_dim" in kwargs):
            raise ValueError("the function was not read for such a call")
        if not all(form.fits(x, cos) for x in tensors) or cos.requires_grad or sin.requires_grad:
            raise ValueError("the tables are not those of these tensors")
        # Under autocast they stay narrow, since attention would cast them back.
        if autocast_dtype(cos) is None:
            wanted = zip(tensors, result_dtypes(args, kwargs), strict=True)
            tensors = [x if x.dtype == dtype else x.to(dtype) for x, dtype in wanted]
        rotated = form.fused(tensors, cos, sin)
        return rotated[0] if len(rotated) == 1 else tuple(rotated)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()))
        expected = isinstance(x, Tensor) and uses_kernels(x) and not left_to_compiler(backend)
        if expected and is_replaced is not None and is_replaced():
            warn_fallback("swapped RoPE: its function has a hook, or a kernel from the Hub")
        elif expected and kernels_serve(x, *args[1:]):
            try:
                return fused(args, kwargs)
            except (ValueError, TypeError, AttributeError, IndexError):
                warn_fallback(
                    "swapped RoPE: its function is not shown to be a rotation for this call"
                )
        return original(*args, **kwargs)

    return rotate


def _rotates(function: FunctionType, name: str, value: Any) -> bool:
    return callable(value) and bool(_FUNCTION_NAME.search(name))


class RopeRule(Rule):
    name, part = "rope", "rope"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        functions = plan.once((self, cls), lambda: find_globals(cls, _rotates))
        for _, name, function in functions:
            try:
                plan.once((self, function), functools.partial(_read, function, Guard()))
            except LeftAlone as reason:
                raise LeftAlone(f"its `{name}` is not a plain rotation: {reason}") from None
        return "RoPE" if functions else None

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        if not _rotates(function, name, value):
            return value
        try:
            return _replacement(value, _read(value, guard), backend)
        except LeftAlone:  # It has been patched since.
            return _replacement(value, {}, backend)
