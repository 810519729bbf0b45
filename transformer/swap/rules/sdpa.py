"""Modules that call `F.scaled_dot_product_attention`, and the report on all other attention."""

import functools
import re
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.attention.sdpa import routed_sdpa, scaled_dot_product_attention
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.kernels.runtime.torch_compat import builtin_sdpa
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import (
    count_products,
    methods_of,
    names_in,
    operands_in,
)
from fusedformer.transformer.swap.reader.switches import switches_that_avoid
from fusedformer.transformer.swap.rebind import find_globals
from fusedformer.transformer.swap.report import LeftAlone

_SDPA = "scaled_dot_product_attention"


def _is_sdpa(value: object) -> bool:
    """PyTorch's function, or our drop-in, which users may install in its place."""
    return value is builtin_sdpa() or value is scaled_dot_product_attention


def require_stock_sdpa(guard: Guard) -> None:
    """Rely on `F.scaled_dot_product_attention` meaning what it does in PyTorch."""
    if not _is_sdpa(guard.keep(F, _SDPA)):
        raise LeftAlone(f"`F.{_SDPA}` has been patched")


def _redirected(backend: Backend) -> Callable[..., Tensor]:
    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not isinstance(query, Tensor):  # A proxy of torch.fx.
            return builtin_sdpa()(query, key, value, attn_mask, *args, **kwargs)
        if type(query) is not Tensor and uses_kernels(query) and splits_heads(query, key, value):
            return on_shards(lambda *x: attend(*x, *args, **kwargs), query, key, value, attn_mask)
        return routed_sdpa(backend, query, key, value, attn_mask, *args, **kwargs)

    return attend


def _patched(*args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(x, Tensor) and uses_kernels(x) for x in (*args, *kwargs.values())):
        warn_fallback(f"`F.{_SDPA}` has been patched")
    return F.scaled_dot_product_attention(*args, **kwargs)


def _view_of(real: ModuleType, **replaced: object) -> ModuleType:
    """A module that is `real` in all but the replaced attributes."""
    view = ModuleType(f"{__name__}.{real.__name__}")
    vars(view).update(replaced, __getattr__=functools.partial(getattr, real))
    return view


def _leads_to_sdpa(function: FunctionType, name: str, value: Any) -> bool:
    is_on_the_way = value is F or value is nn or value is torch
    return _is_sdpa(value) or (is_on_the_way and _SDPA in operands_in(function, "LOAD_(ATTR|METH)"))


class CallerRule(Rule):
    """The class's own code, in which torch's function is ours."""

    name, part = "sdpa", "attention"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        if (module, "attention") in plan.reasons or not plan.once((self, cls), lambda: _calls(cls)):
            return None
        require_stock_sdpa(Guard())
        if switches := switches_that_avoid(module, F.scaled_dot_product_attention):
            raise LeftAlone(f"it does not call {_SDPA} while {' and '.join(switches)}")
        return f"attention (its {_SDPA} call)"

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        if not _leads_to_sdpa(function, name, value):
            return value
        if _is_sdpa(value):
            return _redirected(backend)
        attend = _redirected(backend) if _is_sdpa(guard.keep(F, _SDPA)) else _patched
        functional = _view_of(F, scaled_dot_product_attention=attend)
        layers = _view_of(nn, functional=functional)
        return {F: functional, nn: layers, torch: _view_of(torch, nn=layers)}[value]


def _calls(cls: type[nn.Module]) -> bool:
    callers = [function for function, _, _ in find_globals(cls, _leads_to_sdpa)]
    for function in callers:
        if any("torch" in name for name in operands_in(function, "IMPORT_NAME")):
            raise LeftAlone(f"`{function.__name__}` imports torch locally; import it at the top")
    return bool(callers)


class OtherAttentionRule(Rule):
    """Reports the attention that no rule has taken or refused."""

    name, part = "other attention", "attention"

    def examine(self, module: nn.Module, plan: Plan) -> None:
        cls = original_class(module)
        reason = plan.once((self, cls), lambda: _why_out_of_reach(cls))
        if any(map(_is_sdpa, vars(module).values())):
            reason = f"it keeps {_SDPA} in an attribute; call it as F.{_SDPA}"
        if reason and not any(plan.is_settled(each, "attention") for each in module.modules()):
            raise LeftAlone(reason)


def _why_out_of_reach(cls: type[nn.Module]) -> str | None:
    forwards = [vars(base).get("forward") for base in cls.__mro__]
    functions = [*methods_of(cls).values(), *(f for f in forwards if isinstance(f, FunctionType))]
    functions = [
        f for f in functions if not str(f.__module__).startswith(("torch.", "transformers.gen"))
    ]
    names = {name for function in functions for name in names_in(function)}
    if _SDPA in names:
        return f"its {_SDPA} call cannot be redirected: it is in a parent's method, or not torch's"
    named = re.search("(Attention|Attn)(?![a-z])", cls.__name__)
    if named or ("softmax" in names and sum(map(count_products, functions)) >= 2):
        return f"no call of F.{_SDPA} was found in its own code"
    return None
