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

from fusedformer.kernels.backend import autocast_dtype, warn_fallback
from fusedformer.kernels.rope.api import rope_qk
from fusedformer.transformer.modules.fallback import kernels_serve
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

    def fits(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        """Whether the probe covered a call like this."""
        if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.shape != sin.shape:
            return False
        batch, _, length, features = q.shape
        rotated = cos.shape[2] * (2 if self.layout == "once" else 1)
        return (
            (k.shape[0], k.shape[2], k.shape[3]) == (batch, length, features)
            and (cos.shape[0] == 1 or cos.shape[0] == batch)
            and cos.shape[1] == length
            and (rotated == features or (self.partial and 0 < rotated < features))
            and rotated % 2 == 0
            and q.dtype == k.dtype
            and cos.dtype == sin.dtype
            and not (cos.requires_grad or sin.requires_grad)
        )

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The fused op. Under autocast q stays narrow: attention would cast it back anyway."""
        if self.promotes and cos.dtype != q.dtype and autocast_dtype(q) is None:
            dtype = torch.promote_types(q.dtype, cos.dtype)
            q, k = q.to(dtype), k.to(dtype)
        return rope_qk(q, k, self.angles(cos), self.angles(sin), interleaved=self.interleaved)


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
            if len(args) == 4 and not kwargs and form.fits(*args):
                return form.rotate(*args)
            warn_fallback(
                "a swapped RoPE expects just q and k [B, H, L, D] and fixed tables [B, L, R]"
            )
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
    for layout, interleaved in itertools.product(("tiled", "repeated", "once"), (False, True)):
        form = RopeForm(layout, interleaved)
        if _rotates(function, form, 8):
            form = form._replace(partial=_rotates(function, form, 3))
            for promotes in (False, True):
                if _rotates(function, form._replace(promotes=promotes), 8, torch.bfloat16):
                    return form._replace(promotes=promotes)
    raise LeftAlone(f"its `{name}` is not a plain rotation of (q, k) by (cos, sin)")


def _rotates(
    function: Callable[..., Any], form: RopeForm, pairs: int, dtype: torch.dtype = torch.float32
) -> bool:
    """Whether `function` is `form` on heads of 16 features, of which `pairs` pairs rotate."""
    try:
        for table_batch, length in ((2, 5), (1, 1)):
            # Not a true cosine and sine: YaRN scales both.
            cos, sin = (form.table(randn(table_batch, length, pairs)) for _ in range(2))
            q, k = (randn(2, heads, length, 16, dtype=dtype) for heads in (4, 2))
            compare(
                lambda q, k, cos=cos, sin=sin: function(q, k, cos, sin),
                lambda q, k, cos=cos, sin=sin: form.rotate(q, k, cos, sin),
                {"random tables": (q, k)},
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
