"""`check`."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from fusedformer.benchmarks.check.judging import Comparison, first_unrepeated
from fusedformer.benchmarks.check.recording import Results
from fusedformer.benchmarks.check.result import CheckResult
from fusedformer.benchmarks.check.runs import Runs
from fusedformer.benchmarks.model.interpreter import MAX_SECONDS, require_within
from fusedformer.benchmarks.model.passes import evaluating
from fusedformer.benchmarks.model.routes import Routing
from fusedformer.benchmarks.model.sides import both_sides, check_arguments

INTERPRETED = "The model is on the CPU, so the kernels ran in Triton's interpreter."


def check(
    model: nn.Module,
    step: Callable[[], object],
    *,
    inference: bool = False,
    max_seconds: float = MAX_SECONDS,
    **swap_options: Any,
) -> CheckResult:
    """Compare the outputs and gradients of `step` before and after `swap`, with dropout off.

    The model is left as it was: swapped or not, with its weights, gradients and mode. So are the
    random generators.

    Args:
        model: If it is swapped already, and no options are given, that swap is the one checked.
        step: Runs `model` on the same batch each time, and returns tensors. Backward is added
            unless it runs its own.
        inference: Check in evaluation mode, without gradients.
        max_seconds: Without a GPU, refuse a batch that the interpreter would take longer for.
        **swap_options: For `swap`.
    """
    check_arguments("check", model, step)
    with both_sides(model, swap_options) as sides, evaluating(model, inference):
        runs, routing = Runs(model, step, sides), Routing(model, sides)
        if runs.interpreted:
            require_within(max_seconds, runs.swapped)
        before, dtype = runs.original_and_precision()
        _require_comparable(before, runs.original(), dtype)
        after = runs.swapped(routing.observe())
        exact, notes = _oracle(runs, before)
        # A head that is fused with its loss never makes the logits.
        has_output = any(key.kind == "output" for key in after)
        gone = [key for key in before if key.kind == "output" and key not in after]
        unmade = gone if sides.fuses_loss and has_output else []
        compared = [key for key in before | after if key not in unmade]
        verdicts = Comparison(before, after, exact, dtype).verdicts(compared, runs.redrawn(dtype))
        same = all(verdict.passed for verdict in verdicts.values())
        culprit = None if same else _first_difference(runs, dtype, sides.report.swapped)

    if gone:
        cause = "With the loss fused" if sides.fuses_loss else "After swap"
        notes.append(f"{cause}, the step no longer returns {', '.join(key.name for key in gone)}.")
    if runs.interpreted:
        notes.append(INTERPRETED)
    if any(x.isnan().any() for x in before.values()):
        notes.append("The step gives NaN before swap too. Those elements were not compared.")
    return CheckResult(
        outputs=[verdict for key, verdict in verdicts.items() if key.kind == "output"],
        gradients=[verdict for key, verdict in verdicts.items() if key.kind == "gradient"],
        first_difference=culprit,
        routes=routing.by_module(),
        missed_attention=swap_options.get("attention", True) and not routing.attention_reached,
        swap=sides.report,
        notes=notes,
    )


def _require_comparable(first: Results, second: Results, dtype: torch.dtype) -> None:
    if not first:
        raise ValueError(
            "check expects a step that returns tensors, and this one gave nothing to compare. "
            "Return the model's outputs or the loss, alone or in a tuple, list or dict."
        )
    if (key := first_unrepeated(first, second, dtype)) is not None:
        raise ValueError(
            f"check expects a step that gives the same results each time, but {key.name} changed "
            "between two runs of the original model. Fetch the batch outside the step, and make "
            "any KV cache inside it."
        )


def _oracle(runs: Runs, before: Results, inside: bool = False) -> tuple[Results, list[str]]:
    """The results in float64. Failing that, the original's, and a note that says so."""
    try:
        return runs.exact(inside), []
    except Exception as error:  # It is the user's code, which may lack a kernel or the memory.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return before, [f"Errors are against the original, as float64 failed with {cause}"]


def _first_difference(runs: Runs, dtype: torch.dtype, swapped: Collection[str]) -> str:
    """Run again, and follow the tensors from module to module, forward and then backward."""
    before = runs.original(inside=True)
    after = runs.swapped(contextlib.nullcontext(), inside=True)
    exact, _ = _oracle(runs, before, inside=True)
    # A fused module skips some of its children, and may call others with other shapes.
    shared = [key for key, x in after.items() if key in before and before[key].shape == x.shape]
    comparison = Comparison(before, after, exact, dtype)
    verdicts = comparison.verdicts(shared, runs.redrawn(dtype, inside=True))
    first = next((key.module for key, verdict in verdicts.items() if not verdict.passed), "")
    # A module that was not swapped only passes on what the swapped one around it got wrong.
    around = [name for name in swapped if not name or f"{first}.".startswith(f"{name}.")]
    return max(around, key=len, default=first)
