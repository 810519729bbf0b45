"""The models above the attention modules, which make the masks and hand out the KV cache."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.rebind import find_globals, rebound_function
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.attention import InterfaceRule
from fusedformer.transformer.swap.rules.huggingface.masks import make_mask, prepared_once
from fusedformer.transformer.swap.rules.huggingface.paged import with_paged_attention

_MAKERS = (
    *("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"),
    *("create_bidirectional_mask", "create_bidirectional_sliding_window_mask"),
    "create_masks_for_generate",
)


class MaskRule(Rule):
    """The class's own code, in which Transformers' functions return a `LazyMask`."""

    name, part = "transformers masks", None

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        if module not in plan.once(self, lambda: _above_swapped_attention(plan)):
            return None
        cls = original_class(module)
        try:
            found = plan.once((self, id(cls)), lambda: find_globals(cls, _is_maker))
        except LeftAlone:
            return None
        return "masks" if found else None

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        if not _is_maker(function, name, value):
            return value
        return _maker(name, for_generate="generat" in function.__name__)

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        @functools.wraps(forward)
        def paging(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if "read_index" in kwargs:
                kwargs = with_paged_attention(kwargs)
            return forward(module, *args, **kwargs)

        return {"forward": paging}


def _above_swapped_attention(plan: Plan) -> set[nn.Module]:
    swapped = [m for m in plan.labels if isinstance(plan.rule_for(m, "attention"), InterfaceRule)]
    return {ancestor for module in swapped for ancestor in plan.ancestors(module)}


def _is_maker(function: FunctionType, name: str, value: Any) -> bool:
    return name in _MAKERS and value is getattr(compat.masking_utils(), name, None)


@functools.cache
def _maker(name: str, for_generate: bool) -> Callable[..., Any]:
    def substitute(function: FunctionType, name: str, value: Any, guard: Guard) -> Any:
        if name == "ALL_MASK_ATTENTION_FUNCTIONS":
            return _Registry(value, for_generate)
        if name == "LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING":
            return _ByLayerType(value)
        return _maker(name, for_generate) if _is_maker(function, name, value) else value

    home = compat.masking_utils()
    make = rebound_function(home, name, substitute)

    def create(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(home, name)(*args, **kwargs)
        mask = make(*args, **kwargs)
        return mask if for_generate else prepared_once(mask)

    return create


class _Registry:
    """What the mask makers find in place of `ALL_MASK_ATTENTION_FUNCTIONS`."""

    def __init__(self, real: Any, for_generate: bool) -> None:
        self._real, self._for_generate = real, for_generate

    def __getitem__(self, name: str) -> Callable[..., Any]:
        stock = self._real[name]
        if name not in ("sdpa", "eager") or not compat.are_stock_masks(name, stock):
            return stock  # type: ignore[no-any-return]

        def make(**given: Any) -> Any:
            # `generate` may compile its decoding steps, whose masks are small.
            if self._for_generate and given["q_length"] == 1:
                return stock(**given)
            return make_mask(stock, **given)

        return make

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _ByLayerType:
    """The table by which `create_masks_for_generate` finds a layer type's maker."""

    def __init__(self, real: dict[str, Any]) -> None:
        self._real = real

    def __contains__(self, layer_type: str) -> bool:
        return layer_type in self._real

    def __getitem__(self, layer_type: str) -> Any:
        maker = self._real[layer_type]
        name = getattr(maker, "__name__", "")
        return _maker(name, for_generate=True) if _is_maker(maker, name, maker) else maker
