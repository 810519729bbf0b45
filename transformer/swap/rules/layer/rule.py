"""Which layers are rewritten."""

import weakref
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from fusedformer.kernels.runtime.torch_compat import own_children
from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import undecorated
from fusedformer.transformer.swap.reader.objects import is_linear
from fusedformer.transformer.swap.rules.layer import steps
from fusedformer.transformer.swap.rules.layer.patterns import PREFIX, Fusion, Rewriter
from fusedformer.transformer.swap.rules.layer.source import edited

Rewritten = tuple[CodeType | None, list[Fusion]]

_KNOWN = ("torch.", "fusedformer.")  # Other rules know these classes.
_done: weakref.WeakKeyDictionary[type, dict[CodeType, Rewritten]] = weakref.WeakKeyDictionary()
_STEPS = {PREFIX + name: getattr(steps, name) for name in steps.__all__}
_STEPS[PREFIX + "is_compiling"] = torch.compiler.is_compiling


class LayerRule(Rule):
    name, part = "layer", "blocks"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls, children = original_class(module), own_children(module)
        norms = {name for name, child in children.items() if plan.rule_for(child, "norm")}
        attention = plan.rule_for(module, "attention")
        # A formula or a mixin replaces the module's own code.
        if isinstance(attention, FormulaRule) or (attention and attention.mixin):
            return None
        if plan.is_settled(module, "blocks") or not (norms or attention):
            return None
        linears = {name for name, child in children.items() if attention and is_linear(child)}
        found = [each for layer in undecorated(cls.forward) for each in _rewritten(cls, layer)[1]]
        targets = {
            "add norm": ("residual + norm", norms),
            "norm rope": ("q/k norm + RoPE", norms if plan.rule_for(module, "rope") else set()),
            "projections": ("projections", linears),
            "call": ("projections", linears),
        }
        labels = [targets[kind][0] for kind, names in found if targets[kind][1].issuperset(names)]
        return ", ".join(dict.fromkeys(labels)) or None

    def rewrite(self, cls: type, function: FunctionType) -> tuple[CodeType, dict[str, Any]] | None:
        code, _ = _rewritten(cls, function)
        return None if code is None else (code, _STEPS)


def _rewritten(cls: Any, function: FunctionType) -> Rewritten:
    """The new code, if `function` is a `forward` in the class's own source, beneath decorators."""
    code = function.__code__
    own = (base for base in cls.__mro__ if not base.__module__.startswith(_KNOWN))
    if not any(code.co_qualname == f"{base.__qualname__}.forward" for base in own):
        return None, []
    if (cls.__getattr__, cls.__getattribute__) != (nn.Module.__getattr__, object.__getattribute__):
        return None, []
    known = _done.setdefault(cls, {})
    if code not in known:
        rewriter = Rewriter(cls)
        new = edited(function, rewriter)
        known[code] = (new, rewriter.found) if new and rewriter.found else (None, [])
    return known[code]
