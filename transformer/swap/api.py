"""`swap` and `unswap`."""

from collections.abc import Collection

import torch
from torch import nn

from fusedformer.transformer.swap.mechanism import Part, overrides_forward, remove_layers
from fusedformer.transformer.swap.plan import LeftAlone, Plan, Rule, undo_edits
from fusedformer.transformer.swap.probe import sandbox
from fusedformer.transformer.swap.report import SwapReport
from fusedformer.transformer.swap.rules import RULES

__all__ = ["SwapReport", "swap", "unswap"]


def swap(
    model: nn.Module,
    *,
    attention: bool = True,
    norm: bool = True,
    rope: bool = True,
    blocks: bool = True,
    strict: bool = False,
) -> SwapReport:
    """Make `model` run the fused kernels, in place, and report what changed.

    Parameters, state-dict keys and hooks stay as they are. Whatever cannot be confirmed to compute
    the same thing is left alone, with the reason in the report. A second call changes nothing.

    Args:
        model: Any module, on any device, `meta` included.
        attention: Swap attention.
        norm: Swap LayerNorm, RMSNorm and their relatives.
        rope: Swap rotary position embeddings.
        blocks: Also fuse across the sublayers of a block.
        strict: Raise if any attention would be left, or if there is none to swap.

    Raises:
        ValueError: In strict mode. The model is then untouched.
    """
    _check_model(model, "swap")
    if strict and not attention:
        raise ValueError(
            "strict=True demands that all attention is swapped, but attention=False was given. "
            "Drop one of the two."
        )
    switches: dict[Part, bool] = {
        "attention": attention,
        "norm": norm,
        "rope": rope,
        "blocks": blocks,
    }
    plan = _make_plan(model, [part for part, wanted in switches.items() if wanted])
    if strict:
        _require_all_attention(plan)
    report = _report(plan)
    for (module, part), change in plan.changes.items():
        change.apply(module, part)
    return report


def unswap(model: nn.Module) -> None:
    """Undo `swap`, in place. Modules that were never swapped are not touched."""
    _check_model(model, "unswap")
    for module in model.modules():
        undo_edits(module)
        remove_layers(module)


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function} expects a torch.nn.Module, got {type(model).__name__}. "
            "Pass the model itself, such as `pipeline.model` or `trainer.model`."
        )


def _make_plan(model: nn.Module, parts: Collection[Part]) -> Plan:
    plan = Plan(model)
    children_first = _children_first(model, {})
    for module in model.modules():
        if _is_scripted(module) and not any(
            _is_scripted(above) for above in plan.ancestors(module)
        ):
            plan.reasons[module, "attention"] = "TorchScript code cannot be changed"
    with sandbox():
        for rule in RULES:
            if rule.part in parts:
                for module in children_first:
                    _examine(rule, module, plan)
    return plan


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))  # Newer PyTorch drops it.


def _children_first(module: nn.Module, seen: dict[nn.Module, None]) -> list[nn.Module]:
    if module in seen or _is_scripted(module):
        return []
    seen[module] = None
    return [*(m for child in module.children() for m in _children_first(child, seen)), module]


def _examine(rule: Rule, module: nn.Module, plan: Plan) -> None:
    key = (module, rule.part)
    if key in plan.changes or key in plan.covered:
        return
    try:
        change = rule.examine(module, plan)
        if change is not None and change.mixin is not None and overrides_forward(module):
            raise LeftAlone("its `forward` was replaced on the instance; swap before that is done")
    except LeftAlone as reason:
        plan.reasons.setdefault(key, str(reason))
        return
    except Exception as error:  # Rules read and run code that anyone may have written.
        plan.reasons.setdefault(key, f"it could not be examined: {error!r}")
        return
    if change is not None:
        plan.changes[key] = change
        for child in change.covers:
            plan.covered.add((child, rule.part))
            plan.changes.pop((child, rule.part), None)


def _left(plan: Plan) -> dict[tuple[nn.Module, Part], str]:
    return {
        key: reason
        for key, reason in plan.reasons.items()
        if key not in plan.covered and plan.change_for(*key) is None
    }


def _report(plan: Plan) -> SwapReport:
    reasons: dict[nn.Module, list[str]] = {}
    for (module, _), reason in _left(plan).items():
        reasons.setdefault(module, []).append(reason)
    report = SwapReport({}, {})
    for name, module in plan.model.named_modules():
        if labels := [change.label for _, change in plan.changes_of(module)]:
            report.swapped[name] = ", ".join(labels)
        if module in reasons:
            report.skipped[name] = "; ".join(reasons[module])
    return report


def _require_all_attention(plan: Plan) -> None:
    reasons = _left(plan)
    left = {
        name: reasons[module, "attention"]
        for name, module in plan.model.named_modules()
        if (module, "attention") in reasons
    }
    advice = "The model is unchanged. Use strict=False to swap the rest."
    if left:
        raise ValueError(
            f"strict=True, but some attention would be left:\n{SwapReport({}, left)}\n{advice}"
        )
    if not any(plan.change_for(module, "attention") for module in plan.model.modules()):
        raise ValueError(f"strict=True, but no attention was recognised in the model. {advice}")
