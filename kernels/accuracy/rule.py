"""The accuracy rule that tests, benchmarks and the tuner all apply.

The oracle is the naive formula in float64. A kernel's largest error may be twice (outputs) or three
times (gradients) that of the same formula in the kernel's dtype, plus a floor of `2 * eps` times
the size of the terms that were summed. The result itself is no measure: it can cancel to zero.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Formula = Callable[..., Tensor | Sequence[Tensor]]
# From the float64 inputs and incoming gradients to the size of the terms, by result name.
Terms = Callable[[Mapping[str, Tensor], Sequence[Tensor]], Mapping[str, Tensor]]


class Verdict(NamedTuple):
    """One result's largest error, and what the rule allows."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, allowed {self.allowed:.3g}"


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def _error(values: Tensor, exact: Tensor) -> Tensor:
    """Equal infinities agree; NaN agrees with nothing."""
    values = values.detach().to(exact)
    return (values - exact).masked_fill(values == exact, 0.0)


def judge(
    name: str,
    actual: Tensor,
    naive: Tensor,
    exact: Tensor,
    *,
    gradient: bool = False,
    terms: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Verdict:
    """Apply the rule to one result. `dtype` is the working precision, by default the result's."""
    if actual.shape != exact.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, expected {exact.shape}")
    exact = exact.detach()
    size = max(_largest(x.nan_to_num(0.0, 0.0, 0.0)) for x in (exact, terms) if x is not None)
    limits = torch.finfo(dtype or actual.dtype)
    floor = 2 * limits.eps * max(size, limits.smallest_normal)
    # Where the naive path overflows it sets no yardstick.
    yardstick = _largest(_error(naive, exact).nan_to_num(0.0, 0.0, 0.0))
    return Verdict(
        name, _largest(_error(actual, exact)), (3 if gradient else 2) * yardstick + floor
    )


def _evaluate(
    formula: Formula, inputs: Mapping[str, Tensor], gradients: list[Tensor], *, exact: bool = False
) -> dict[str, Tensor]:
    """Outputs and gradients by name. The first call fills `gradients` with seeded random ones."""
    leaves = {
        name: (x.double() if exact and x.is_floating_point() else x)
        .detach()
        .requires_grad_(x.requires_grad)
        for name, x in inputs.items()
    }
    result = formula(**leaves)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    results = {f"out{index or ''}": out.detach() for index, out in enumerate(outputs)}
    if not gradients:
        generator = torch.Generator(outputs[0].device).manual_seed(0x5EED)
        gradients += [torch.empty_like(out).normal_(generator=generator) for out in outputs]
    wanted = {f"d{name}": x for name, x in leaves.items() if x.requires_grad}
    pairs = [(y, g.to(y.dtype)) for y, g in zip(outputs, gradients, strict=True) if y.requires_grad]
    if wanted:
        ends, incoming = [y for y, _ in pairs], [g for _, g in pairs]
        found = torch.autograd.grad(ends, [*wanted.values()], incoming, materialize_grads=True)
        results |= zip(wanted, found, strict=True)
    return results


def compare(
    fused: Formula,
    formula: Formula,
    inputs: Mapping[str, Tensor],
    *,
    terms: Terms | None = None,
    yardstick: Formula | None = None,
    dtype: torch.dtype | None = None,
) -> list[Verdict]:
    """Judge `fused(**inputs)` against `formula(**inputs)`.

    The results are named `out`, `out1`, ... and `d<name>` for each input that requires a gradient.
    `yardstick` replaces `formula` as the measure of a fair error. `dtype` is the precision in which
    the gradients' terms are formed, where a gradient itself is stored in a wider one.
    """
    gradients: list[Tensor] = []
    actual = _evaluate(fused, inputs, gradients)
    naive = _evaluate(yardstick or formula, inputs, gradients)
    exact = _evaluate(formula, inputs, gradients, exact=True)
    sizes: Mapping[str, Tensor] = {}
    if terms is not None:
        doubles = {
            n: x.detach().double() if x.is_floating_point() else x for n, x in inputs.items()
        }
        sizes = terms(doubles, [g.double() for g in gradients])
    return [
        judge(
            name,
            actual[name],
            naive[name],
            exact[name],
            gradient=not name.startswith("out"),
            terms=sizes.get(name),
            dtype=None if name.startswith("out") else dtype,
        )
        for name in exact
    ]


def require(verdicts: Sequence[Verdict]) -> None:
    """Raise `AssertionError` unless every verdict passed."""
    if failed := [str(verdict) for verdict in verdicts if not verdict.passed]:
        raise AssertionError("outside the accuracy rule: " + "; ".join(failed))
