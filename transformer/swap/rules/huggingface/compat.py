"""Every use of Transformers' private API."""

import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.torch_compat import constant_when_compiled, has_hooks
from fusedformer.transformer.fused.guard import Guard, is_stock
from fusedformer.transformer.swap.reader.bytecode import globals_of, operands_in
from fusedformer.transformer.swap.report import LeftAlone


def is_attention_registry(value: object) -> bool:
    """Whether `value` is an `ALL_ATTENTION_FUNCTIONS`."""
    utils = sys.modules.get("transformers.modeling_utils")
    return utils is not None and isinstance(value, utils.AttentionInterface)


def stock_name(function: Any) -> str | None:
    """The name of the function that Transformers shipped, and that is or has made `function`."""
    name = getattr(getattr(function, "__code__", None), "co_qualname", "")
    return name.partition(".")[0] if is_stock(function, name, sys.modules["transformers"]) else None


def is_tracing(tensor: Tensor | None = None) -> bool:
    """Whether values cannot be read now: under a compiler, a CUDA graph or fake tensors."""
    if torch.compiler.is_compiling():
        return True
    utils = sys.modules["transformers.utils.import_utils"]
    return bool(utils.is_tracing(tensor)) or (tensor is not None and tensor.is_meta)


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


def stock_entries(*names: str) -> list[FunctionType]:
    """The registered attention functions that Transformers shipped under these names."""
    registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.values()
    return [entry for entry in registered if stock_name(entry) in names]


def home_of(function: FunctionType) -> ModuleType:
    return sys.modules[function.__module__]


def is_flash_function(function: Any) -> bool:
    """Whether a flash-attention library defined `function`, of whatever version or origin."""
    return torch.compiler.is_compiling() or "flash" in _package_of(function)


def _package_of(function: Any) -> str:
    name = getattr(function, "__globals__", {}).get("__name__", "")
    is_wrapper = name.startswith("torch.") and hasattr(function, "__wrapped__")
    return _package_of(function.__wrapped__) if is_wrapper else name.partition(".")[0]


def sdpa_entry() -> Callable[..., tuple[Tensor, None]]:
    return sys.modules["transformers.modeling_utils"].sdpa_attention_forward  # type: ignore[no-any-return]


def eager_of(family: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """The eager attention in the Python module `family`."""
    eager = getattr(sys.modules[family], "eager_attention_forward", None)
    if eager is None:
        raise ValueError(
            f"this call needs eager attention, and {family} has no eager_attention_forward. "
            'Load the model with attn_implementation="eager".'
        )
    return eager  # type: ignore[no-any-return]


_takes_sdpa: dict[str, bool] = {}


@constant_when_compiled
def family_takes_sdpa(family: str) -> bool:
    """Whether the models that go with this Python module take the bool masks of `sdpa`."""
    if family not in _takes_sdpa:
        home = sys.modules.get(family.replace("configuration_", "modeling_"))
        members = vars(home).values() if home else ()
        base = sys.modules["transformers.modeling_utils"].PreTrainedModel
        models = [
            x for x in members if isinstance(x, type) and issubclass(x, base) and x is not base
        ]
        uses_interface = any(map(is_attention_registry, members))
        _takes_sdpa[family] = uses_interface and all(x._supports_sdpa for x in models)  # type: ignore[attr-defined]
    return _takes_sdpa[family]


def masking_utils() -> Any:
    """The module that makes masks, if any model has imported it."""
    return sys.modules.get("transformers.masking_utils")


def are_stock_masks(implementation: str, function: object) -> bool:
    """Whether `function` makes the masks of `sdpa` or `eager` as Transformers shipped it."""
    home = masking_utils()
    names = ("sdpa_mask", f"{implementation}_mask", "and_masks", "padding_mask_function")
    is_shipped = all(stock_name(inspect.unwrap(getattr(home, name))) == name for name in names)
    return is_shipped and function is getattr(home, names[1]) and stock_name(function) is not None


def is_paged_cache(cache: object) -> bool:
    """Whether `cache` is that of `generate_batch`."""
    home = sys.modules.get("transformers.generation.continuous_batching.cache")
    return home is not None and type(cache) is home.PagedAttentionCache


def modules_update(cache: object) -> bool:
    """Whether attention modules fill this paged cache. In 5.17 the attention functions do."""
    return hasattr(cache, "layer_to_allocator")


def paged_window(cache: Any) -> int:
    """The width of the window in the masks of sliding layers. 1 is none."""
    return getattr(cache.config, "sliding_window", None) or 1


def paged_sequences(kwargs: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor, int, int]]:
    """For each type of layer, the bounds of queries and keys, and the longest of each."""
    longest = "max_length" if modules_update(kwargs["cache"]) else "max_seqlen"
    bounds, most = kwargs["cu_seq_lens_k"], kwargs[f"{longest}_k"]
    if not isinstance(bounds, dict):
        slides = max(kwargs["cache"].sliding_windows.values()) > 1
        kind = "sliding_attention" if slides else "full_attention"
        bounds, most = {kind: bounds}, {kind: most}
    queries, most_queries = kwargs["cu_seq_lens_q"], kwargs[f"{longest}_q"]
    return {kind: (queries, bounds[kind], most_queries, most[kind]) for kind in bounds}


def pages_of(cache: Any, layer: int) -> tuple[int, Tensor, Tensor] | None:
    """A layer's group, and its pages of keys and of values. None if it keeps only a window."""
    if modules_update(cache):
        allocator = cache.layer_to_allocator[layer]
        if type(allocator).__name__ != "FullAttentionCacheAllocator":
            return None
        return allocator.index, *allocator.get_cache_for_block_table(layer)
    if cache.sliding_windows[layer] > 1:
        return None
    group, index = cache.layer_index_to_group_indices[layer]
    k, v = (
        x[index].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)
    )
    return group, k, v


def update_paged_cache(
    cache: Any, k: Tensor, v: Tensor, layer: int, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Store `k` and `v`, and return copies of all that the layer attends to, `[1, Hkv, S, D]`."""
    if modules_update(cache):
        return cache.update(k, v, layer, kwargs)  # type: ignore[no-any-return]
    k, v = cache.update(k, v, layer, kwargs["read_index"], kwargs["write_index"])
    return k.transpose(0, 1)[None], v.transpose(0, 1)[None]


def updated_cache(k: Tensor, v: Tensor) -> Any:
    """For an attention function of 5.17, whose update has been made and returned `k` and `v`."""
    return SimpleNamespace(update=lambda **_: (k[0].transpose(0, 1), v[0].transpose(0, 1)))


def refuses_softcap(sdpa: Any) -> bool:
    """Whether this version's `sdpa` entry raises on a soft cap. Earlier ones drop it."""
    return "softcap" in operands_in(sdpa, "LOAD_CONST")


def collects_attentions(module: Any) -> bool:
    """Whether the running model gathers attention weights, which it does with hooks."""
    collector = sys.modules["transformers.utils.output_capturing"]._active_collector
    if torch.compiler.is_compiling() and not collector.compiling:  # Only a layer is compiled.
        return bool(getattr(getattr(module, "config", None), "output_attentions", False))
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
