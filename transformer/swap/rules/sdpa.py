"""Modules that call an attention function themselves, and the report on all other attention."""

import functools
import re
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.attention.sdpa import routed_sdpa, scaled_dot_product_attention
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.torch_compat import builtin_sdpa
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import (
    ATTRIBUTE,
    count_products,
    delegates_of,
    methods_of,
    names_in,
    operands_in,
)
from fusedformer.transformer.swap.reader.switches import switches_that_avoid
from fusedformer.transformer.swap.rebind import find_globals, with_warning
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.libraries import PACKAGES, replacement_for

SDPA = "scaled_dot_product_attention"
_NAMED_LIKE_ATTENTION = re.compile("(Attention|Attn)(?![a-z]|.*(MLP|Mlp|FeedForward|Norm))")
_LONGEST_PATH = 4  # torch.nn.attention.flex_attention.flex_attention


def is_sdpa(value: object) -> bool:
    """PyTorch's function, or our drop-in, which users may install in its place."""
    return value is builtin_sdpa() or value is scaled_dot_product_attention


def require_stock_sdpa(guard: Guard) -> None:
    """Rely on `F.scaled_dot_product_attention` meaning what it does in PyTorch."""
    if not is_sdpa(guard.keep(F, SDPA)):
        raise LeftAlone(f"`F.{SDPA}` has been patched")


def redirected(backend: Backend) -> Callable[..., Tensor]:
    """What a swapped module calls in place of PyTorch's function."""

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not isinstance(query, Tensor):  # A proxy of torch.fx.
            return builtin_sdpa()(query, key, value, attn_mask, *args, **kwargs)
        if type(query) is not Tensor and uses_kernels(query) and splits_heads(query, key, value):
            return on_shards(lambda *x: attend(*x, *args, **kwargs), query, key, value, attn_mask)
        return routed_sdpa(backend, query, key, value, attn_mask, *args, **kwargs)

    return attend


def _replacement(value: Any, backend: Backend) -> Callable[..., Any] | None:
    if is_sdpa(value):
        return redirected(backend)
    if value is F.scaled_dot_product_attention:
        return with_warning(value, f"`F.{SDPA}` has been patched")
    return replacement_for(value, backend)


def _members(function: FunctionType, value: Any) -> dict[str, Any]:
    """If `value` is a module of an attention library, its members that `function` names."""
    if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] not in PACKAGES:
        return {}
    names = operands_in(function, ATTRIBUTE) & vars(value).keys()
    return {name: vars(value)[name] for name in sorted(names)}


def reached(function: FunctionType, value: Any, depth: int = _LONGEST_PATH) -> Iterator[Any]:
    """The attention functions that `function` gets to through its global `value`."""
    if _replacement(value, "auto") is not None:
        yield value
    for member in _members(function, value).values() if depth else ():
        yield from reached(function, member, depth - 1)


def view_of(
    function: FunctionType, value: Any, guard: Guard, backend: Backend, depth: int = _LONGEST_PATH
) -> Any:
    """`value`, or a module that is like it in all but the attention functions."""
    replaced = {
        name: view_of(function, guard.keep(value, name), guard, backend, depth - 1)
        for name, member in _members(function, value).items()
        if depth and any(reached(function, member, depth - 1))
    }
    if not replaced:
        return _replacement(value, backend) or value
    view = ModuleType(f"{__name__}.{value.__name__}")
    vars(view).update(replaced, __getattr__=functools.partial(getattr, value))
    return view


def rebindable_calls(cls: type[nn.Module]) -> list[Any]:
    """The attention functions that the code of `cls` finds among its globals."""
    found = find_globals(cls, lambda function, _, value: any(reached(function, value)))
    for function, _, _ in found:
        if any("torch" in name for name in operands_in(function, "IMPORT_NAME")):
            raise LeftAlone(f"`{function.__name__}` imports torch locally; import it at the top")
    return list(dict.fromkeys(f for caller, _, value in found for f in reached(caller, value)))


def require_call(module: nn.Module, functions: list[Any]) -> list[str]:
    """The names of those of `functions` that the module's settings do not lead past."""
    switches = {f.__name__: switches_that_avoid(module, f) for f in functions}
    if all(switches.values()):
        settings = dict.fromkeys(each for found in switches.values() for each in found or ())
        raise LeftAlone(f"it does not call {' or '.join(switches)} while {' and '.join(settings)}")
    return [name for name, found in switches.items() if not found]


class CallerRule(Rule):
    """The class's own code, in which the attention functions are ours."""

    name, part = "sdpa", "attention"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        if (module, "attention") in plan.reasons:
            return None
        functions = plan.once((self, cls), lambda: rebindable_calls(cls))
        if functions and delegates_of(cls.forward):  # Its other methods only try a library out.
            functions = [f for f in functions if switches_that_avoid(module, f) is not None]
        if not functions:
            return None
        if F.scaled_dot_product_attention in functions:
            require_stock_sdpa(Guard())
        return f"attention (its {' or '.join(require_call(module, functions))} call)"

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        return view_of(function, value, guard, backend)


class OtherAttentionRule(Rule):
    """Reports the attention that no rule has taken or refused."""

    name, part = "other attention", "attention"

    def examine(self, module: nn.Module, plan: Plan) -> None:
        cls = original_class(module)
        if not plan.once((self, cls), lambda: _resembles_attention(cls)):
            return
        if not any(plan.is_settled(each, "attention") for each in module.modules()):
            raise LeftAlone(f"no call of F.{SDPA} was found in its own code")


def _resembles_attention(cls: type[nn.Module]) -> bool:
    forwards = [vars(base).get("forward") for base in cls.__mro__]
    functions = [*methods_of(cls).values(), *(f for f in forwards if isinstance(f, FunctionType))]
    functions = [
        f for f in functions if not str(f.__module__).startswith(("torch.", "transformers.gen"))
    ]
    names = {name for function in functions for name in names_in(function)}
    by_hand = "softmax" in names and sum(map(count_products, functions)) >= 2
    return SDPA in names or by_hand or bool(_NAMED_LIKE_ATTENTION.search(cls.__name__))
