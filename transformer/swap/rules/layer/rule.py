"""Which layers are rewritten."""

import functools
import inspect
import itertools
import sys
import weakref
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.torch_compat import own_children
from fusedformer.transformer.fused.guard import Guard, is_stock, original_class
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import undecorated
from fusedformer.transformer.swap.rules.layer import steps
from fusedformer.transformer.swap.rules.layer.patterns import PREFIX, Fusion, Rewriter
from fusedformer.transformer.swap.rules.layer.source import edited

Rewritten = tuple[CodeType | None, list[Fusion]]

_KNOWN = ("torch.", "fusedformer.")  # Other rules know these classes.
_done: weakref.WeakKeyDictionary[type, dict[CodeType, Rewritten]] = weakref.WeakKeyDictionary()
_STEPS = {PREFIX + name: getattr(steps, name) for name in steps.__all__}
_STEPS[PREFIX + "is_compiling"] = torch.compiler.is_dynamo_compiling


class LayerRule(Rule):
    name, part = "layer", "blocks"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls, children = original_class(module), own_children(module)
        norms = {name for name, child in children.items() if plan.rule_for(child, "norm")}
        attention = plan.rule_for(module, "attention")
        # A formula or a mixin replaces the module's own code.
        if isinstance(attention, FormulaRule) or (attention and attention.mixin):
            return None
        is_covered = (module, "attention") in plan.covered  # Its parent does its work.
        if not children or is_covered or plan.is_settled(module, "blocks"):
            return None
        is_in_layer = attention is not None or _is_in_layer(module, plan)
        if not (norms or is_in_layer):
            return None
        found = [each for layer in undecorated(cls.forward) for each in _rewritten(cls, layer)[1]]
        targets = {
            "add norm": ("residual + norm", norms),
            "norm rope": ("q/k norm + RoPE", norms if plan.rule_for(module, "rope") else set()),
            "projections": ("joined projections", set(children)),
        }
        fused = [(kind, names) for kind, names in found if kind in targets]
        labels = [targets[kind][0] for kind, names in fused if targets[kind][1].issuperset(names)]
        calls = any(name in children for _, names in found for name in names)
        if calls and not labels and is_in_layer:
            return "direct calls"
        return ", ".join(dict.fromkeys(labels)) or None

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        package = sys.modules.get("transformers")
        if package is None or not is_stock(value, "apply_chunking_to_forward", package):
            return value

        def chunk(forward_fn: Any, chunk_size: int, chunk_dim: int, *tensors: Any) -> Any:
            # Even with no chunks it inspects the signature, which takes as long as three modules.
            if chunk_size > 0:
                return value(forward_fn, chunk_size, chunk_dim, *tensors)
            return forward_fn(*tensors)

        return chunk

    def rewrite(self, cls: type, function: FunctionType) -> tuple[CodeType, dict[str, Any]] | None:
        code, _ = _rewritten(cls, function)
        return None if code is None else (code, _STEPS)


def _is_in_layer(module: nn.Module, plan: Plan) -> bool:
    """Whether `module` is, or is inside, one of a list of layers with swapped attention."""
    path = [module, *plan.ancestors(module)]
    lists = (nn.ModuleList, nn.Sequential)
    layers = [child for child, parent in itertools.pairwise(path) if isinstance(parent, lists)]
    return any(
        plan.once((LayerRule, layer), functools.partial(_has_attention, layer, plan))
        for layer in layers
    )


def _has_attention(layer: nn.Module, plan: Plan) -> bool:
    return any(plan.rule_for(each, "attention") for each in layer.modules())


def _rewritten(cls: Any, function: FunctionType) -> Rewritten:
    """The new code, if `function` is a forward method of the class, beneath its decorators."""
    code = function.__code__
    own = (base for base in cls.__mro__ if not base.__module__.startswith(_KNOWN))
    owner, _, name = code.co_qualname.rpartition(".")
    if "forward" not in name or not any(owner == base.__qualname__ for base in own):
        return None, []
    if type(inspect.getattr_static(cls, name, None)) is not FunctionType:  # Or it has no `self`.
        return None, []
    if (cls.__getattr__, cls.__getattribute__) != (nn.Module.__getattr__, object.__getattribute__):
        return None, []
    known = _done.setdefault(cls, {})
    if code not in known:
        rewriter = Rewriter(cls)
        new = edited(function, rewriter)
        known[code] = (new, rewriter.found) if new and rewriter.found else (None, [])
    return known[code]
