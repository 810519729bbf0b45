"""The workload of a single op: rotating its inputs, gradients, and checks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Stage
from fusedformer.benchmarks.core.spec import Accuracy, Candidate, Workload, ours
from fusedformer.benchmarks.core.timing import COPIES, copy_step, in_turn, rotation_for
from fusedformer.benchmarks.peers.compiler import compiled
from fusedformer.kernels.accuracy import Formula, Terms, compare
from fusedformer.kernels.runtime.torch_compat import own_parameters

Inputs = dict[str, Tensor]
Checker = Callable[[Formula, Inputs], Accuracy]

COPY_CEILINGS = [
    Candidate(name, lambda move=move: move, "ceiling") for name, move in COPIES.items()
]


@dataclass(kw_only=True)
class OpWorkload(Workload):
    """`Candidate.make` returns a function that takes `inputs` by keyword.

    The inputs that require a gradient get one in the `training` stage.
    """

    inputs: Inputs
    checker: Checker
    adapter: Callable[[Formula], Formula] | None = None
    """From a function with the arguments that `--peer` documents to one that takes `inputs`."""
    _functions: dict[str, Formula] = field(default_factory=dict)
    _gradients: dict[int, list[Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._device = next(iter(self.inputs.values())).device
        self.rotation = rotation_for(self._device, self.work["forward"].bytes)

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        if candidate.role == "ceiling":
            return self._copying(candidate, stage)
        sets = [_for_stage(inputs, stage, copy=candidate.overwrites) for inputs in self._sets]
        if stage == "forward":
            function = self._function(candidate)
            return in_turn(functools.partial(function, **inputs) for inputs in sets)
        return in_turn(self._training(candidate, *turn) for turn in enumerate(sets))

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        if candidate.role == "ceiling":
            return None
        function = self._function(candidate)

        def on_copies(**inputs: Tensor) -> Tensor | Sequence[Tensor]:
            result = function(**{name: x.clone() for name, x in inputs.items()})
            # Through a product, backward gets copies as well.
            return result * 1 if isinstance(result, Tensor) else [out * 1 for out in result]

        checked = on_copies if candidate.overwrites else function
        return self.checker(checked, _for_stage(self.inputs, stage))

    def adapt(self, function: Formula) -> Formula:
        if self.adapter is None:
            return super().adapt(function)
        adapted = self.adapter(function)
        expected, found = (
            _shapes(each(**_for_stage(self.inputs, "forward", copy=True)))
            for each in (self._function(self.candidates[0]), adapted)
        )
        if found != expected:
            raise ValueError(f"Expected it to return {expected}, got {found}.")
        return adapted

    @functools.cached_property
    def _sets(self) -> list[Inputs]:
        copies = (_for_stage(self.inputs, "training", copy=True) for _ in range(self.rotation - 1))
        return [self.inputs, *copies]

    def _function(self, candidate: Candidate) -> Formula:
        if candidate.name not in self._functions:
            self._functions[candidate.name] = candidate.make()
        return self._functions[candidate.name]

    def _training(self, candidate: Candidate, turn: int, inputs: Inputs) -> Call:
        function = self._function(candidate)
        leaves = [x for x in inputs.values() if x.requires_grad]
        # Drawn in the first call, and shared by the candidates that leave them as they are.
        gradients = [] if candidate.overwrites else self._gradients.setdefault(turn, [])

        def step() -> object:
            result = function(**inputs)
            if not gradients:
                gradients.extend(torch.randn_like(out) for out in _outputs(result))
            return torch.autograd.grad(result, leaves, gradients)

        return step

    def _copying(self, candidate: Candidate, stage: Stage) -> Call:
        """Copies that move as many bytes as each pass must."""
        forward = self.work["forward"].bytes
        passes = [forward] if stage == "forward" else [forward, self.work[stage].bytes - forward]
        steps = [copy_step(candidate.make(), moved, self._device) for moved in passes]
        return lambda: [step() for step in steps]


def function_and_compiled(
    function: Formula, device: torch.device, replaces: str
) -> list[Candidate]:
    return [
        ours("", lambda: function, replaces=replaces),
        ours("compiled", lambda: compiled(function, device), compiles=True),
    ]


def as_function(module: nn.Module) -> Formula:
    """Call `module` on the input `x`, with the other inputs as its parameters."""

    def call(x: Tensor, **parameters: Any) -> Any:
        own_parameters(module).update(parameters)  # `functional_call` costs more than the op.
        return module(x)

    return call


def trained(inputs: Inputs) -> Inputs:
    return {name: x.requires_grad_() for name, x in inputs.items()}


def needs_terms(dtype: torch.dtype, summed: int) -> bool:
    """Whether a check needs the rule's full floor, which follows the size of the terms summed.

    In 16 bits that floor outgrows a long sum of random terms, and would hide a missing tile. Such
    sums do not all cancel, so the floor can follow the result instead, which is stricter.
    """
    return dtype == torch.float32 or summed < 32


def check_whole(formula: Formula, terms: Terms | None = None) -> Checker:
    """Judge a function on the whole of its inputs."""

    def check(function: Formula, inputs: Inputs) -> Accuracy:
        working = next(iter(inputs.values())).dtype  # Under autocast the parameters are wider.
        return Accuracy.worst(compare(function, formula, inputs, terms=terms, dtype=working))

    return check


def check_with_dropout(dropout_p: float, given_keep: Callable[[Tensor], Checker]) -> Checker:
    """For row ops: with `x` all ones and the rest zero, the last output shows the dropout mask."""

    def check(function: Formula, inputs: Inputs) -> Accuracy:
        function = seeded(function)
        probes = {
            name: torch.full_like(x, name == "x").requires_grad_(x.requires_grad)
            for name, x in inputs.items()
        }
        keep = _outputs(function(**probes))[-1] != 0
        return with_drop_rate(given_keep(keep)(function, inputs), keep, dropout_p)

    return check


def seeded(function: Formula) -> Formula:
    """`function` with the same dropout mask on every call."""

    def call(**inputs: Tensor) -> Tensor | Sequence[Tensor]:
        torch.manual_seed(0)
        return function(**inputs)

    return call


def with_drop_rate(accuracy: Accuracy, keep: Tensor, p: float) -> Accuracy:
    """Add the real drop rate to a check. A rate six deviations off is outside the rule."""
    rate = int((~keep).sum()) / keep.numel()
    deviation = (p * (1 - p) / keep.numel()) ** 0.5
    # Some peers round the rate to sixteenths; for a peer, an error under 2 is only noted.
    error = min(abs(rate - p) / (6 * deviation), 2.0 if abs(rate - p) < 1 / 16 else float("inf"))
    return Accuracy(max(accuracy.error, error), f"{accuracy.note} Drops {rate:.1%}.".strip())


def _for_stage(inputs: Inputs, stage: Stage, *, copy: bool = False) -> Inputs:
    return {
        name: (x.detach().clone() if copy else x.detach()).requires_grad_(
            x.requires_grad and stage == "training"
        )
        for name, x in inputs.items()
    }


def _shapes(result: object) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(_shapes, result))})"
    return f"a tensor {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__


def _outputs(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
