"""From an op's inputs and its implementations to a workload: rotation, gradients and checks."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Role, Stage, Work
from fusedformer.benchmarks.core.spec import OURS, Candidate, Check, Workload
from fusedformer.benchmarks.core.timing import Step, copy_steps, rotation_for
from fusedformer.kernels.accuracy import Formula, Terms, compare

Inputs = dict[str, Tensor]
Checker = Callable[[Formula, Inputs], Check]


@dataclass(frozen=True)
class Implementation:
    """`make` returns a function that takes a set of inputs by keyword."""

    name: str
    make: Callable[[], Formula]
    compiles: bool = False
    capturable: bool = True
    overwrites: bool = False
    """Works in place, so it gets its own inputs and incoming gradients."""
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    note: str = ""


def compiled(function: Callable[..., Any], device: torch.device, **options: Any) -> Any:
    """`function` compiled for one shape. A rehearsal traces it, but generates no code."""
    if device.type != "cuda":
        return torch.compile(function, backend="aot_eager", dynamic=False)
    return torch.compile(function, dynamic=False, **options)


def compiled_peer(function: Formula, device: torch.device, **options: Any) -> Implementation:
    return Implementation("compile", lambda: compiled(function, device, **options), compiles=True)


def function_and_compiled(function: Formula, device: Device) -> list[Implementation]:
    return [
        Implementation(OURS, lambda: function),
        Implementation(
            f"{OURS} compiled", lambda: compiled(function, device.torch_device), compiles=True
        ),
    ]


def as_function(module: nn.Module, *parameters: str) -> Formula:
    """Call `module` on the input `x`, with the inputs named in `parameters` as its own."""

    def call(x: Tensor, **inputs: Any) -> Any:
        for name in parameters:
            module._parameters[name] = inputs[
                name
            ]  # `functional_call` would cost more than the op.
        return module(x)

    return call


def draw_sets(device: Device, draw: Callable[[], Inputs], *, rotate: bool = True) -> list[Inputs]:
    """Enough sets of inputs that none is in L2 when its turn comes."""
    first = draw()
    count = rotation_for(device, sum(x.nbytes for x in first.values())) if rotate else 1
    return [first, *(draw() for _ in range(count - 1))]


def needs_terms(dtype: torch.dtype, summed: int) -> bool:
    """Whether a check needs the rule's full floor, which follows the size of the terms summed.

    In 16 bits that floor outgrows a long sum of random terms, and would hide a missing tile. Such
    sums do not all cancel, so the floor can follow the result instead, which is stricter.
    """
    return dtype == torch.float32 or summed < 32


def check_whole(formula: Formula, terms: Terms | None = None) -> Checker:
    """Judge a function on the whole of its inputs."""
    return lambda function, inputs: Check.worst(compare(function, formula, inputs, terms=terms))


def seeded(function: Formula) -> Formula:
    """`function` with the same dropout mask on every call."""

    def call(**inputs: Tensor) -> Tensor | Sequence[Tensor]:
        torch.manual_seed(0)
        return function(**inputs)

    return call


def describe_dropout(dropped: int, total: int, p: float, check: Check) -> Check:
    """Add the real drop rate to a check. A rate six deviations off is outside the rule."""
    rate, deviation = dropped / total, (p * (1 - p) / total) ** 0.5
    # Some peers round the rate to sixteenths; for a peer, an error under 2 is only noted.
    error = min(abs(rate - p) / (6 * deviation), 2.0 if abs(rate - p) < 1 / 16 else float("inf"))
    return Check(max(check.error, error), f"{check.note} Drops {rate:.1%}.".strip())


def op_workload(
    device: Device,
    sets: list[Inputs],
    work: dict[Stage, Work],
    check: Checker,
    implementations: Iterable[Implementation],
    *,
    against_copy: bool = False,
    note: str = "",
) -> Workload:
    """Inputs that require a gradient get one in the `training` stage."""
    gradients: list[list[Tensor]] = []
    candidates = [_candidate(item, sets, gradients, check) for item in implementations]
    if against_copy:
        candidates += _copies(device, work)
    return Workload(work, candidates, rotation=len(sets), note=note)


def _candidate(
    implementation: Implementation,
    sets: list[Inputs],
    gradients: list[list[Tensor]],
    check: Checker,
) -> Candidate:
    make = functools.cache(implementation.make)

    def start(stage: Stage) -> Step:
        function, count = make(), len(sets)
        inputs = [_for_stage(one, stage, copy=implementation.overwrites) for one in sets]
        if stage == "forward":
            return lambda call: function(**inputs[call % count])
        if not gradients:
            outputs = _outputs(function(**inputs[0]))
            gradients.extend([torch.randn_like(out) for out in outputs] for _ in sets)
        incoming = gradients
        if implementation.overwrites:
            incoming = [[gradient.clone() for gradient in one] for one in gradients]
        leaves = [[x for x in one.values() if x.requires_grad] for one in inputs]

        def step(call: int) -> object:
            turn = call % count
            return torch.autograd.grad(function(**inputs[turn]), leaves[turn], incoming[turn])

        return step

    def on_copies(**inputs: Tensor) -> list[Tensor]:
        result = make()(**{name: x.clone() for name, x in inputs.items()})
        return [out * 1 for out in _outputs(result)]  # Backward then gets copies as well.

    def run_check(stage: Stage) -> Check:
        return check(on_copies if implementation.overwrites else make(), _for_stage(sets[0], stage))

    role: Role = "ours" if implementation.name.startswith(OURS) else "peer"
    return Candidate(
        implementation.name,
        role,
        start,
        run_check,
        implementation.compiles,
        implementation.capturable,
        implementation.context,
        implementation.note,
    )


def _copies(device: Device, work: dict[Stage, Work]) -> list[Candidate]:
    """Copies that move as many bytes as each pass must."""
    forward = work["forward"].bytes

    def start(name: str, stage: Stage) -> Step:
        passes = [forward] if stage == "forward" else [forward, work[stage].bytes - forward]
        steps = [copy_steps(device, moved)[name]() for moved in passes]
        return lambda call: [step(call) for step in steps]

    return [
        Candidate(name, "ceiling", functools.partial(start, name))
        for name in copy_steps(device, forward)
    ]


def _for_stage(inputs: Inputs, stage: Stage, *, copy: bool = False) -> Inputs:
    return {
        name: (x.detach().clone() if copy else x.detach()).requires_grad_(
            x.requires_grad and stage == "training"
        )
        for name, x in inputs.items()
    }


def _outputs(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
