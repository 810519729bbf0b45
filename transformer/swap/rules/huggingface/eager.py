"""A family's `eager_attention_forward`, as a formula."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.swap.reader.bytecode import (
    globals_of,
    methods_of,
    operands_in,
    undecorated,
)
from fusedformer.transformer.swap.reader.reading import Case, Reader
from fusedformer.transformer.swap.report import LeftAlone

_OPTIONS = ("scaling", "dropout", "softcap", "position_bias")


class Eager(NamedTuple):
    """What `function` computes for `module`.

    Attributes:
        groups: How many query heads share a key head.
        sinks: One more logit for each head, or None.
        defaults: The options that it acts on, and their defaults.
        others: Its further parameters, which were only read with their defaults.
        scales_itself: Whether it takes `head_dim**-0.5` for a scaling of None.
        sinks_as_factor: Whether it scales the output by the share that the sinks leave.
    """

    module: Any
    function: Callable[..., Any]
    groups: int
    sinks: Tensor | None
    defaults: dict[str, Any]
    others: frozenset[str]
    scales_itself: bool = False
    sinks_as_factor: bool = False

    def formula(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        k, v = (x.repeat_interleave(self.groups, dim=1) for x in (k, v))
        scaling, softcap = options.get("scaling"), options.get("softcap")
        scores = q @ k.mT * (q.size(-1) ** -0.5 if scaling is None else scaling)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        for added in (options.get("position_bias"), mask):
            scores = scores if added is None else scores + added
        if self.sinks is None or self.sinks_as_factor:
            weights = scores.softmax(-1)
        else:
            sinks = self.sinks.reshape(1, -1, 1, 1).expand(q.size(0), -1, q.size(2), -1)
            weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
        if "dropout" in options:
            weights = F.dropout(weights, options["dropout"], self.module.training)
        out = weights @ v
        if self.sinks is not None and self.sinks_as_factor:
            out = out * (scores.logsumexp(-1) - self.sinks.view(1, -1, 1)).sigmoid().unsqueeze(-1)
        return out.transpose(1, 2), weights


def read_eager(reader: Reader) -> Eager:
    """The form of the eager function that `reader.root` hands to the attention interface."""
    function = _find(reader)
    defaults, others = _parameters(function)
    sinks = getattr(reader.root, "sinks", None)
    reader.trace.ignores_rounding = True
    stand_in = reader.see(reader.guard.constant(function), function)

    def code(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        return stand_in(reader.root, q, k, v, mask, **options)

    # Some modules repeat their keys before they call it.
    groups = int(getattr(reader.root, "num_key_value_groups", 1))
    groups = groups if "num_key_value_groups" in operands_in(function, "LOAD_(ATTR|CONST)") else 1
    cases = _cases(reader, groups, sinks, defaults)
    forms = [Eager(reader.root, stand_in, groups, s, defaults, others) for s in (sinks, None)]
    if sinks is not None:
        forms.append(forms[0]._replace(sinks_as_factor=True))
    form = reader.find(code, cases, forms, "softmax attention in its eager function")
    try:
        unscaled = (*cases[0][:4], {**cases[0][4], "scaling": None})
        return form._replace(scales_itself=reader.computes(code, unscaled, form))
    except LeftAlone:
        return form


def _find(reader: Reader) -> FunctionType:
    methods = methods_of(original_class(reader.subject)).values()
    found = {
        value: reader.guard.global_of(function, name)
        for function in itertools.chain.from_iterable(map(undecorated, methods))
        for name, value in globals_of(function).items()
        if name.endswith("eager_attention_forward")
    }
    for function, variable in found.items():
        reader.guard.require_same(variable, function)
    if len(found) != 1 or not isinstance(function, FunctionType):
        raise LeftAlone("it has no single eager attention function")
    return function


def _parameters(function: FunctionType) -> tuple[dict[str, Any], frozenset[str]]:
    used = operands_in(function, r"\w*LOAD_(FAST|DEREF|CLOSURE)")
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if any(p.name in used for p in parameters if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)):
        raise LeftAlone("its eager function looks into its variable arguments")
    defaults = {p.name: p.default for p in parameters[5:] if p.name in used}
    options = {name: defaults[name] for name in _OPTIONS if name in defaults}
    return options, frozenset(defaults.keys() - options.keys())


def _cases(reader: Reader, groups: int, sinks: Any, defaults: dict[str, Any]) -> list[Case]:
    trace = reader.trace
    batch, length, source = trace.size("B", 2), trace.size("L", 3), trace.size("S", 5)
    kv_heads = trace.size("H", 2) if sinks is None else sinks.size(0) // groups
    head_dim = getattr(reader.root, "head_dim", None) or trace.size("D", 8)
    q = trace.tensor("q", batch, kv_heads * groups, length, head_dim)
    k = trace.tensor("k", batch, kv_heads, source, head_dim)
    v = trace.tensor("v", batch, kv_heads, source, trace.size("Dv", 8))
    mask = trace.tensor("mask", batch, 1, length, source)
    values = {
        "scaling": [trace.number("scaling", 0.3)],
        "dropout": [trace.number("dropout", 0.1)],
        "softcap": [trace.number("softcap", 3.0), None],
        "position_bias": [trace.tensor("bias", batch, kv_heads * groups, length, source), None],
    }
    choices: Iterable[Any] = itertools.product([mask, None], *(values[name] for name in defaults))
    return [(q, k, v, m, dict(zip(defaults, given, strict=True))) for m, *given in choices]
