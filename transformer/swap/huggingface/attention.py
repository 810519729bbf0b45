"""The rule for attention that goes through Transformers' interface.

A config selects both the attention function and the form of the masks, so all modules under one
config switch together or not at all. Each is confirmed against its family's own eager function.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fusedformer.kernels.attention.checks import MAX_HEAD_DIM
from fusedformer.transformer.swap.code import constants_in, methods_of, names_in
from fusedformer.transformer.swap.huggingface.configs import (
    implementation_of,
    make_configs_private,
    set_implementation,
)
from fusedformer.transformer.swap.huggingface.interface import (
    ADDITIVE_NAME,
    NAME,
    SwappedAttention,
    attend,
    eager_functions,
)
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import compare, fingerprint, probe_copy, randn

# Keywords by which sparse attention tells its own kernels what to skip.
_UNKNOWN_OPERANDS = {"indices", "block_indices"}


@dataclass(eq=False)
class _Group:
    """Modules that have to agree on the form of the masks."""

    attentions: list[nn.Module] = field(default_factory=list)
    owners: list[PreTrainedModel] = field(default_factory=list)

    def holders(self) -> list[nn.Module]:
        return [*self.owners, *self.attentions]


def examine(module: nn.Module, plan: Plan) -> Change | None:
    """The rule."""
    if not _uses_interface(module, plan):
        return None
    group = plan.once("interface groups", lambda: _groups(plan))[module]
    name = plan.once(("interface", group), lambda: _choose_name(group, plan))
    ran_eager = implementation_of(module) in ("eager", ADDITIVE_NAME)

    def edit() -> None:
        plan.once("private configs", lambda: make_configs_private(plan.model))
        for holder in (*group.owners, module):
            set_implementation(holder, name)

    label = "attention (Transformers interface)"
    return Change(label, SwappedAttention, {"_ran_eager": ran_eager}, edit=edit)


def _own_methods(cls: type) -> list[Any]:
    inherited = methods_of(PreTrainedModel) if issubclass(cls, PreTrainedModel) else {}
    return [
        method
        for name, method in methods_of(cls).items()
        if inherited.get(name) is not method
        and not method.__module__.startswith("transformers.generation")
    ]


def _uses_interface(module: nn.Module, plan: Plan) -> bool:
    cls = original_class(module)
    return isinstance(vars(module).get("config"), PreTrainedConfig) and plan.once(
        ("uses interface", cls),
        lambda: any("ALL_ATTENTION_FUNCTIONS" in names_in(each) for each in _own_methods(cls)),
    )


def _groups(plan: Plan) -> dict[nn.Module, _Group]:
    """Join each attention module to the nearest model above it, and to all that share a config."""
    by_config: dict[int, _Group] = {}
    attentions = [module for module in plan.model.modules() if _uses_interface(module, plan)]
    for module in attentions:
        owners = [above for above in plan.ancestors(module) if isinstance(above, PreTrainedModel)]
        # T5 hands its stacks copies of its config, and makes masks by its own when it generates.
        joined = _Group([module], [o for o in owners if type(o.config) is type(owners[0].config)])
        known = [by_config.get(id(holder.config)) for holder in joined.holders()]
        for other in dict.fromkeys(group for group in known if group is not None):
            joined.attentions = other.attentions + joined.attentions
            joined.owners = list(dict.fromkeys(other.owners + joined.owners))
        by_config.update({id(holder.config): joined for holder in joined.holders()})
    return {module: by_config[id(module.config)] for module in attentions}


def _choose_name(group: _Group, plan: Plan) -> str:
    """The implementation that the group can switch to."""
    current = {implementation_of(holder) for holder in group.holders()}
    if len(current) > 1 or not current <= {"eager", "sdpa", NAME, ADDITIVE_NAME}:
        # flash_attention finds packed sequences in a way of its own, and flex takes other masks.
        raise LeftAlone(
            f"it is set to {' and '.join(map(repr, sorted(current)))} attention; "
            "load the model with attn_implementation='sdpa' or 'eager'"
        )
    if any(getattr(holder.config, "output_attentions", False) for holder in group.holders()):
        raise LeftAlone("its config asks for attention weights, which the kernel never forms")
    was = current.pop()
    members = (member for holder in group.holders() for member in holder.modules())
    classes = list(dict.fromkeys(original_class(member) for member in members))
    # Each of our names stands in for one of theirs, so no code may single that one out.
    candidates = {NAME: "sdpa"} if was in ("sdpa", NAME) or _takes_sdpa_masks(group) else {}
    if was not in ("sdpa", NAME):
        candidates[ADDITIVE_NAME] = "eager"
    objections = {
        name: next((cls.__name__ for cls in classes if _branches_on(cls, theirs)), None)
        for name, theirs in candidates.items()
    }
    name = next((name for name, objection in objections.items() if objection is None), None)
    if name is None:
        culprit = next(iter(objections.values()))
        raise LeftAlone(f"{culprit} acts on the name of the attention implementation")
    for module in group.attentions:
        key = ("eager", fingerprint(module, ignore=["layer_idx"]))
        try:
            plan.once(key, functools.partial(_confirm, module))
        except LeftAlone as reason:
            raise LeftAlone(f"in {type(module).__name__}, {reason}") from reason
    return name


def _takes_sdpa_masks(group: _Group) -> bool:
    """Whether masks may be bool, and be left out where `is_causal` says it all."""
    # Flex shows that masks are passed along untouched. Flash should show that `is_causal` is right,
    # but some encoder-decoders that claim it have the flag wrong.
    causal = all(getattr(module, "is_causal", None) is True for module in group.attentions)
    return bool(group.owners) and all(
        owner._supports_sdpa
        or (causal and owner._supports_flash_attn and owner._supports_flex_attn)
        for owner in group.owners
    )


def _branches_on(cls: type, implementation: str) -> bool:
    return any(
        "_attn_implementation" in names_in(method) and implementation in _strings_in(method)
        for method in _own_methods(cls)
    )


def _strings_in(method: Any) -> set[str]:
    return {constant for constant in constants_in(method) if isinstance(constant, str)}


def _confirm(module: nn.Module) -> None:
    """Compare with the family's eager function, on the keywords that the module passes to it."""
    cls = original_class(module)
    functions = eager_functions(cls)
    if len(functions) != 1:
        raise LeftAlone("there is no single eager attention function to check against")
    callers = [each for each in _own_methods(cls) if "ALL_ATTENTION_FUNCTIONS" in names_in(each)]
    keywords = {keyword for method in callers for keyword in _strings_in(method)}
    if unknown := keywords & _UNKNOWN_OPERANDS:
        raise LeftAlone(f"attention takes `{min(unknown)}`, which the kernel does not know")

    twin = probe_copy(module, ignore=["layer_idx"])
    groups = getattr(twin, "num_key_value_groups", 1)
    sinks = getattr(twin, "sinks", None) if "s_aux" in keywords else None
    counts = (getattr(twin, name, None) for name in ("num_heads", "num_attention_heads", "n_heads"))
    heads = next((n for n in counts if isinstance(n, int)), 2 * groups)
    heads = heads if sinks is None else sinks.numel()
    features = getattr(twin, "head_dim", None) or 8
    if features > MAX_HEAD_DIM:
        raise LeftAlone(f"the head dim is {features}, and the kernel takes up to {MAX_HEAD_DIM}")
    offered = {
        "scaling": 0.7 * features**-0.5,
        "softcap": 3.0,
        "position_bias": randn(1, heads, 3, 5),
        "s_aux": sinks,
    }
    kwargs = {name: value for name, value in offered.items() if name in keywords}

    q, k, v = randn(2, heads, 3, features), *(randn(2, heads // groups, 5, features) for _ in "kv")
    visible = torch.rand(2, 1, 3, 5) < 0.6
    visible[..., 0] = True
    cases = {"plain inputs": (q, k, v, visible | True), "large scores": (30 * q, k, v, visible)}
    for training, dropout in ((False, 0.0), (True, 0.0), (True, 1.0)):
        if dropout and "dropout" not in keywords:
            continue
        twin.train(training)
        given = {**kwargs, "dropout": dropout} if "dropout" in keywords else kwargs
        compare(
            functools.partial(_eager_result, functions[0], twin, given),
            lambda q, k, v, mask, given=given: attend(twin, q, k, v, mask, False, True, given),
            {f"{case} in training" if training else case: args for case, args in cases.items()},
            gradients=not training,
        )


def _eager_result(
    eager: Callable[..., Any], module: nn.Module, kwargs: dict[str, Any], *inputs: Any
) -> Tensor:
    q, k, v, visible = inputs
    mask = torch.where(visible, 0.0, torch.finfo(q.dtype).min)
    out: Tensor = eager(module, q, k, v, mask, **kwargs)[0]
    return out
