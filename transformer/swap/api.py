"""`swap` and `unswap`."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from fusedformer.kernels.attention.routing import Backend, check_backend
from fusedformer.transformer.swap.mechanism import (
    Swap,
    apply_swap,
    overrides_forward,
    set_class,
    state_of,
    swap_of,
)
from fusedformer.transformer.swap.migration import provide_old_names
from fusedformer.transformer.swap.plan import Part, Plan
from fusedformer.transformer.swap.reader.bytecode import unknown_python
from fusedformer.transformer.swap.report import SwapReport
from fusedformer.transformer.swap.rules import RULES

__all__ = ["SwapReport", "report_of", "snapshot", "swap", "unswap"]

provide_old_names()


def swap(
    model: nn.Module,
    *,
    attention: bool = True,
    norm: bool = True,
    rope: bool = True,
    blocks: bool = True,
    loss: bool = False,
    strict: bool = False,
    backend: Backend = "auto",
) -> SwapReport:
    """Make `model` run the fused kernels, in place, and report what changed.

    Parameters, state-dict keys and hooks stay as they are. Whatever is not shown to compute the
    same thing is left alone, with the reason in the report. A second call changes nothing.

    Args:
        model: Any module, on any device, `meta` included.
        attention: Swap attention.
        norm: Swap LayerNorm, RMSNorm and their relatives.
        rope: Swap rotary position embeddings.
        blocks: Also fuse across the sublayers of a block.
        loss: Fuse a language model's output projection with its loss. A training call with labels
            then returns no logits.
        strict: Raise if any attention would be left, or if there is none to swap.
        backend: `"auto"` leaves to PyTorch what it does faster. `"triton"` always runs our kernels.

    Raises:
        ValueError: In strict mode. The model is then untouched.
    """
    _check_model(model, "swap")
    if strict and not attention:
        raise ValueError(
            "strict=True demands that all attention is swapped, but attention=False was given. "
            "Drop one of the two."
        )
    check_backend(backend)
    switches: dict[Part, bool] = {
        "attention": attention,
        "norm": norm,
        "rope": rope,
        "blocks": blocks,
        "loss": loss,
    }
    plan = _make_plan(model, [part for part, wanted in switches.items() if wanted])
    if strict:
        _require_all_attention(plan)
    for module, labels in plan.labels.items():
        rules = tuple(rule for rule in RULES if rule in labels or rule in swap_of(module).rules)
        apply_swap(module, Swap(rules, backend))
    return _report(plan)


def unswap(model: nn.Module) -> None:
    """Undo `swap`, in place. Modules that were never swapped are not touched."""
    _check_model(model, "unswap")
    for module in model.modules():
        apply_swap(module, Swap())


def report_of(model: nn.Module) -> SwapReport:
    """What is swapped in `model` now, and what `swap` would leave. It changes nothing."""
    return _report(_make_plan(model, ["attention", "norm", "rope", "blocks"]))


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that makes `model` exactly as swapped, or as unswapped, as it is now."""
    saved = [(module, type(module), state_of(module)) for module in model.modules()]

    def put_back() -> None:
        for module, cls, state in saved:
            if type(module) is not cls:
                set_class(module, cls, state)

    return put_back


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function} expects a torch.nn.Module, got {type(model).__name__}. "
            "Pass the model itself, such as `pipeline.model` or `trainer.model`."
        )


def _make_plan(model: nn.Module, parts: Collection[Part]) -> Plan:
    plan = Plan(model)
    if reason := unknown_python():
        plan.reasons[model, "attention"] = reason
        return plan
    for module in model.modules():
        if _is_scripted(module) and not any(map(_is_scripted, plan.ancestors(module))):
            plan.reasons[module, "attention"] = "TorchScript code cannot be changed"
    children_first = _children_first(model, set())
    for rule in RULES:
        for module in children_first:
            if rule.part in (*parts, None) or rule in swap_of(module).rules:
                plan.examine(rule, module)
            # A wrapper that came after the swap, such as `Trainer`'s autocast, calls ours.
            is_new = rule in plan.labels.get(module, ()) and rule not in swap_of(module).rules
            if is_new and overrides_forward(module):
                del plan.labels[module][rule]
                plan.reasons[module, rule.part] = (
                    "its `forward` was replaced on the instance; swap before that is done"
                )
    return plan


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))  # Newer PyTorch drops it.


def _children_first(module: nn.Module, seen: set[nn.Module]) -> list[nn.Module]:
    if module in seen or _is_scripted(module):
        return []
    seen.add(module)
    return [*(m for child in module.children() for m in _children_first(child, seen)), module]


def _report(plan: Plan) -> SwapReport:
    reasons: dict[nn.Module, list[str]] = {}
    for (module, _), reason in plan.reasons.items():
        reasons.setdefault(module, []).append(reason)
    swapped, skipped, attention = {}, {}, set()
    for name, module in plan.model.named_modules():
        labels = {
            r: t for r, t in plan.labels.get(module, {}).items() if r in swap_of(module).rules
        }
        if labels:
            swapped[name] = ", ".join(labels.values())
        if any(rule.part == "attention" for rule in labels):
            attention.add(name)
        if module in reasons:
            skipped[name] = "; ".join(dict.fromkeys(reasons[module]))
    notes = tuple(note for rule in RULES for note in rule.notes(plan))
    return SwapReport(swapped, skipped, frozenset(attention), notes)


def _require_all_attention(plan: Plan) -> None:
    left = {
        name: plan.reasons[module, "attention"]
        for name, module in plan.model.named_modules()
        if (module, "attention") in plan.reasons
    }
    advice = "The model is unchanged. Use strict=False to swap the rest."
    if left:
        raise ValueError(
            f"strict=True, but some attention would be left:\n{SwapReport({}, left)}\n{advice}"
        )
    if not any(plan.rule_for(module, "attention") for module in plan.labels):
        raise ValueError(f"strict=True, but no attention was recognised in the model. {advice}")
