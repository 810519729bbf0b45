"""Attention that goes through Transformers' interface.

The module's own code runs, and asks a registry of ours for its attention function. That asks the
real one, and wraps what it gets if it is an implementation that we know. Configs stay as they are,
and the meaning is that of the implementation which the config selects at the time of the call.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.backend import MAX_HEAD_DIM, uses_kernels
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.kernels.runtime.torch_compat import map_tensors
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.swap.deferred import real
from fusedformer.transformer.swap.formula import ReadingRule
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.rebind import find_globals
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.huggingface import compat, entries, flash, registered
from fusedformer.transformer.swap.rules.huggingface.call import Result
from fusedformer.transformer.swap.rules.huggingface.eager import Eager, read_eager
from fusedformer.transformer.swap.rules.sdpa import require_stock_sdpa

Entry = Callable[..., Result]


class InterfaceRule(ReadingRule):
    name, part, label = "transformers", "attention", "attention (Transformers interface)"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        found = plan.once((self, id(cls)), lambda: find_globals(cls, _is_registry))
        if not found:
            return None
        head_dim = getattr(module, "head_dim", None)
        if isinstance(head_dim, int) and head_dim > MAX_HEAD_DIM:
            raise LeftAlone(f"its head dim is {head_dim}; the kernels take up to {MAX_HEAD_DIM}")
        implementation = compat.implementation_of(module)
        if implementation == "eager":
            return self.confirm(module, plan)
        entry = found[0][2].get(implementation)
        if implementation == "sdpa":
            _stock_sdpa(Guard())
        if entry not in plan.once(self, lambda: _wrappers(Guard(), "auto")):
            raise LeftAlone(_unknown(implementation))
        return self.label

    def read(self, reader: Reader) -> Eager:
        return read_eager(reader)

    def prepare(self, module: nn.Module) -> None:
        if compat.implementation_of(module) == "eager":
            super().prepare(module)

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        if not _is_registry(function, name, value):
            return value
        as_eager = functools.partial(entries.as_eager, self.form, backend)
        return _Registry(value, _wrappers(guard, backend), as_eager)


def _is_registry(function: FunctionType, name: str, value: Any) -> bool:
    # Whole models look into it as well, to see which names are valid.
    is_validation = function.__module__ == "transformers.modeling_utils"
    return compat.is_attention_registry(value) and not is_validation


def _stock_sdpa(guard: Guard) -> Entry:
    require_stock_sdpa(guard)
    return compat.stock_sdpa(guard)


def _wrappers(guard: Guard, backend: Backend) -> dict[Entry, Entry]:
    """Ours for each entry of the registry that is as Transformers shipped it."""
    wrappers: dict[Entry, Entry] = {}
    try:
        sdpa = _stock_sdpa(guard)
    except LeftAlone:
        pass
    else:
        wrappers[sdpa] = entries.as_sdpa(sdpa, backend)
    wrappers[registered.attention] = registered.attention
    for entry in compat.stock_entries("flash_attention_forward", "paged_attention_forward"):
        wrappers[entry] = flash.on_our_kernels(entry)
    for entry in compat.stock_entries("flex_attention_forward"):
        wrappers[entry] = functools.partial(entries.as_flex, entry, backend)
    paged = "sdpa_attention_paged_forward", "eager_paged_attention_forward"
    for entry in compat.stock_entries(*paged):
        wrappers[entry] = functools.partial(entries.as_paged, entry, backend)
    return wrappers


def _unknown(implementation: str) -> str:
    return f"its {implementation!r} attention is none of Transformers' own"


class _Registry:
    """What the module's code finds in place of `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, real: Any, wrappers: dict[Entry, Entry], as_eager: Entry) -> None:
        self._real, self._wrappers, self._as_eager = real, tuple(wrappers.items()), as_eager

    def get_interface(self, name: str, default: Entry) -> Entry:
        entry = self._real.get_interface(name, default)
        if entry is default:
            return functools.partial(self._as_eager, entry)
        return self._wrap(name, entry)

    def __getitem__(self, name: str) -> Entry:
        return self._wrap(name, self._real[name])

    def __contains__(self, name: str) -> bool:
        return name in self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def _wrap(self, name: str, entry: Entry) -> Entry:
        for known, wrapper in self._wrappers:
            if entry is known:
                return wrapper
        return functools.partial(_warn, name, entry)


def _warn(name: str, entry: Entry, *args: Any, **kwargs: Any) -> Result:
    args, kwargs = map_tensors(real, (args, kwargs))
    if any(isinstance(x, Tensor) and uses_kernels(x) for x in (*args, *kwargs.values())):
        warn_fallback(_unknown(name))
    return entry(*args, **kwargs)
