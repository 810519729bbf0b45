"""The RoPE rule: a module's `apply_rotary_pos_emb(q, k, cos, sin)` becomes one `rope_qk` launch.

The model keeps making its own tables, so every frequency scaling carries over.
"""

import functools
import itertools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.kernels.runtime.backend import autocast_dtype, warn_fallback
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import compare, fingerprint, probe_copy, randn
from fusedformer.transformer.swap.rebind import Rebinding, rebound_methods

_FUNCTION_NAME = re.compile(r"apply\w*_(rot|rope)")
_TABLE_MAKER_NAME = re.compile("Rotary|Rope|RoPE")


class RopeForm(NamedTuple):
    """What one rotating function computes."""

    # How a table holds the angles a, b: "once" is `a b`, "tiled" `a b a b`, "repeated" `a a b b`.
    layout: str
    interleaved: bool
    tensors: int  # It rotates q and k in one call, or one tensor.
    head_axes: tuple[int, ...] = ()  # The values of `unsqueeze_dim=` that it was probed with.
    partial: bool = False  # It takes tables that cover only the first part of the head.
    promotes: bool = False  # Wider tables make the result wider than q.

    def angles(self, table: Tensor) -> Tensor:
        """Each angle once, as a view."""
        if self.layout == "tiled":
            return table[..., : table.shape[-1] // 2]
        return table[..., ::2] if self.layout == "repeated" else table

    def table(self, angles: Tensor) -> Tensor:
        """The reverse of `angles`."""
        if self.layout == "tiled":
            return torch.cat([angles, angles], dim=-1)
        return angles.repeat_interleave(2, dim=-1) if self.layout == "repeated" else angles

    def fits(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        """Whether the probe covered tables like these for `x`, which is `[B, H, L, D]`."""
        if cos.dim() != 3 or cos.shape != sin.shape or cos.dtype != sin.dtype:
            return False
        batch, _, length, features = x.shape
        rotated = cos.shape[2] * (2 if self.layout == "once" else 1)
        return (
            (cos.shape[0] == 1 or cos.shape[0] == batch)
            and cos.shape[1] == length
            and (rotated == features or (self.partial and 0 < rotated < features))
            and rotated % 2 == 0
            and not (cos.requires_grad or sin.requires_grad)
        )

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        """The fused op, or None for a call that the probe did not cover."""
        axis = kwargs.pop("unsqueeze_dim", None)
        if kwargs or len(args) != self.tensors + 2 or axis not in (None, *self.head_axes):
            return None
        *xs, cos, sin = args
        first = xs[0]
        if any(x.dim() != 4 or x.dtype != first.dtype or x.shape[3] != first.shape[3] for x in xs):
            return None
        if axis == 2:
            xs = [x.transpose(1, 2) for x in xs]
        if xs[-1].shape[0] != first.shape[0] or not all(self.fits(x, cos, sin) for x in xs):
            return None
        # Under autocast they stay narrow, since attention would cast them back.
        if self.promotes and cos.dtype != first.dtype and autocast_dtype(first) is None:
            xs = [x.to(torch.promote_types(x.dtype, cos.dtype)) for x in xs]
        cos, sin = self.angles(cos), self.angles(sin)
        if self.tensors == 1:
            out = rope(xs[0], cos, sin, interleaved=self.interleaved)
            return out.transpose(1, 2) if axis == 2 else out
        q, k = rope_qk(xs[0], xs[1], cos, sin, interleaved=self.interleaved)
        return (q.transpose(1, 2), k.transpose(1, 2)) if axis == 2 else (q, k)


class CallsFusedRope(Rebinding):
    """The class's own code, with the rotating functions in `_rope_forms` replaced."""

    _rope_forms: tuple[tuple[str, RopeForm], ...]

    @classmethod
    def _substitute(cls, function: FunctionType, name: str, value: Any) -> Any:
        form = dict(cls._rope_forms).get(name)
        return value if form is None else _fused(value, form)


def _fused(original: Callable[..., Any], form: RopeForm) -> Callable[..., Any]:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and kernels_serve(*args[:4]):
            if (rotated := form.rotate(*args, **kwargs)) is not None:
                return rotated
            warn_fallback("a swapped RoPE got other arguments or shapes than its probe covered")
        return original(*args, **kwargs)

    return rotate


def examine_rope(module: nn.Module, plan: Plan) -> Change | None:
    """The rule."""
    cls = original_class(module)
    forms = plan.once(("rope", cls), lambda: _forms_of(cls))
    if not forms:
        return None
    for _, form in forms:
        if form.layout != "once":
            _confirm_tables(module, plan, form)
    return Change("RoPE", CallsFusedRope, {"_rope_forms": forms})


def _forms_of(cls: type[nn.Module]) -> tuple[tuple[str, RopeForm], ...]:
    found: dict[str, Any] = {}

    def collect(function: FunctionType, name: str, value: Any) -> Any:
        if not (callable(value) and _FUNCTION_NAME.search(name)):
            return value
        if found.setdefault(name, value) is not value:
            raise LeftAlone(f"it calls two different functions named `{name}`")
        return None

    rebound_methods(cls, collect)
    return tuple((name, _identify(name, function)) for name, function in found.items())


def _identify(name: str, function: Callable[..., Any]) -> RopeForm:
    for tensors, layout, interleaved in itertools.product(
        (2, 1), ("tiled", "repeated", "once"), (False, True)
    ):
        form = RopeForm(layout, interleaved, tensors, head_axes=(1, 2), partial=True)
        if not _rotates(function, form):
            continue
        form = form._replace(
            head_axes=tuple(axis for axis in (1, 2) if _rotates(function, form, axis=axis)),
            partial=_rotates(function, form, pairs=3),
        )
        for candidate in (form, form._replace(promotes=True)):
            if _rotates(function, candidate, dtype=torch.bfloat16):
                return candidate
    raise LeftAlone(f"its `{name}` is not a plain rotation by (cos, sin)")


def _rotates(
    function: Callable[..., Any],
    form: RopeForm,
    pairs: int = 8,
    axis: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> bool:
    """Whether `function` is `form` on heads of 16 features, of which `pairs` pairs rotate."""
    options = {} if axis is None else {"unsqueeze_dim": axis}

    def with_tables(rotate: Callable[..., Any], tables: list[Tensor], *xs: Tensor) -> Any:
        return rotate(*xs, *tables, **options)

    try:
        for table_batch, length in ((2, 5), (1, 1)):
            # Not a true cosine and sine: YaRN scales both.
            tables = [form.table(randn(table_batch, length, pairs)) for _ in range(2)]
            xs = [randn(2, heads, length, 16, dtype=dtype) for heads in (4, 2)[: form.tensors]]
            compare(
                functools.partial(with_tables, function, tables),
                functools.partial(with_tables, form.rotate, tables),
                {"random tables": [x.transpose(1, 2) if axis == 2 else x for x in xs]},
                gradients=dtype == torch.float32,
                tolerance=1e-5 if dtype == torch.float32 else 0.05,
            )
    except LeftAlone:
        return False
    return True


def _confirm_tables(module: nn.Module, plan: Plan, form: RopeForm) -> None:
    """The kernel reads each angle once, so whatever makes the tables has to store it twice."""
    for scope in (module, *plan.ancestors(module)):
        makers = plan.once(("table makers", scope), functools.partial(_table_makers, scope))
        for maker in makers:
            key = ("tables", form.layout, fingerprint(maker))
            plan.once(key, functools.partial(_confirm_maker, maker, form))
        if makers:
            return
    raise LeftAlone("found no rotary embedding module by which to check the layout of its tables")


def _table_makers(scope: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in scope.modules()
        if _TABLE_MAKER_NAME.search(type(module).__name__)
        and not any(True for _ in module.children())
    ]


def _confirm_maker(maker: nn.Module, form: RopeForm) -> None:
    name = type(maker).__name__
    twin = probe_copy(maker)
    for buffer in twin.buffers():
        if buffer.is_floating_point() and not buffer.any():  # It was on `meta`.
            buffer.uniform_(0.1, 1.0)
    # Models with several kinds of layer keep tables for each.
    kinds = getattr(twin, "layer_types", None)
    try:
        calls = [(kind,) for kind in sorted(set(kinds))] if kinds else [()]
        tables = [t for kind in calls for t in twin(randn(1, 5, 8), torch.arange(5)[None], *kind)]
        stored_twice = len(tables) == 2 * len(calls) and all(
            torch.allclose(form.table(form.angles(table)), table, atol=1e-6) for table in tables
        )
    except Exception as error:
        raise LeftAlone(f"the tables of {name} could not be checked: {error!r}") from error
    if not stored_twice:
        raise LeftAlone(f"{name} gives the two features of a pair different angles")
