"""Every use of Transformers' private API."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from fusedformer.kernels.runtime.torch_compat import has_hooks
from fusedformer.transformer.fused.guard import Guard, is_stock
from fusedformer.transformer.swap.reader.bytecode import globals_of, operands_in
from fusedformer.transformer.swap.report import LeftAlone


def is_attention_registry(value: object) -> bool:
    """Whether `value` is an `ALL_ATTENTION_FUNCTIONS`."""
    utils = sys.modules.get("transformers.modeling_utils")
    return utils is not None and isinstance(value, utils.AttentionInterface)


def implementation_of(module: Any) -> str:
    """The attention that this module's config selects."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"


def stock_sdpa(guard: Guard) -> Callable[..., Any]:
    """The `sdpa` entry, provided that it and its helpers are as Transformers shipped them."""
    package = sys.modules["transformers"]
    home = importlib.import_module("transformers.integrations.sdpa_attention")
    entry: Any = guard.keep(home, "sdpa_attention_forward")
    helpers = [
        name for name in ("repeat_kv", "create_position_bias_mask") if name in globals_of(entry)
    ]
    for name in ("sdpa_attention_forward", *helpers):
        if not is_stock(guard.keep(home, name), name, package):
            raise LeftAlone(f"Transformers' `{name}` has been patched")
    return entry  # type: ignore[no-any-return]


def refuses_softcap(sdpa: Any) -> bool:
    """Whether this version's `sdpa` entry raises on a soft cap. Earlier ones drop it."""
    return "softcap" in operands_in(sdpa, "LOAD_CONST")


def collects_attentions() -> bool:
    """Whether the running model gathers attention weights, which it does with hooks."""
    collector = sys.modules["transformers.utils.output_capturing"]._active_collector
    return any("attentions" in name for name in collector.get() or ())


def is_collecting_hook(hook: object) -> bool:
    """Whether Transformers put `hook` there. Those stay, and are idle while nothing is gathered."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def unwrap_hub_function(value: Any) -> Any:
    """With the `kernels` package installed, a function that it may replace is inside a module."""
    forward = getattr(type(value), "forward", None)
    is_wrapper = getattr(forward, "__qualname__", "").startswith("_create_func_module.")
    return inspect.getclosurevars(forward).nonlocals["func"] if forward and is_wrapper else value


def hub_kernel_check(value: Any) -> Callable[[], bool] | None:
    """For such a module, a test of whether it would now do more than call its function."""
    if unwrap_hub_function(value) is value:
        return None
    forward = type(value).forward
    active = forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")

    def is_replaced() -> bool:
        # The calling module has a wrapper of its own, which is what `kernelize` changes.
        own = None if active is None else (active.get() or {}).get(id(value))
        return has_hooks(value) or (own is not None and own[1] is not forward)

    return is_replaced
