"""The accuracy rule, applied to all the results of a step."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from fusedformer.benchmarks.check.recording import Key, Results
from fusedformer.kernels.accuracy import Verdict, judge

_HIDDEN = 1e4  # A logit beyond this stands for "masked", and says nothing of the others' size.


class Comparison:
    """Judges the swapped model's results. `dtype` is the step's working precision."""

    def __init__(self, before: Results, after: Results, exact: Results, dtype: torch.dtype) -> None:
        self._before, self._after, self._exact, self._dtype = before, after, exact, dtype
        self._terms = _term_sizes(before, dtype)

    def verdicts(self, keys: Iterable[Key], redrawn: Iterable[Results]) -> dict[Key, Verdict]:
        """The original's error is the yardstick, but it is one draw of rounding noise.

        A loss can be exact by luck, and a ReLU that rounding tips over in one run only changes
        gradients by far more than rounding does. So while anything fails, the runs in `redrawn`
        are yardsticks too. They are the original with its weights rounded anew.
        """
        verdicts = {key: self._judge(key, self._before) for key in keys}
        runs = iter(redrawn)
        while failed := [key for key, verdict in verdicts.items() if not verdict.passed]:
            run = next(runs, None)
            if run is None:
                break
            for key in failed:
                verdicts[key] = max(verdicts[key], self._judge(key, run), key=lambda v: v.allowed)
        return verdicts

    def _judge(self, key: Key, yardstick: Results) -> Verdict:
        label = key.name if key.kind == "output" else f"gradient of {key.name}"
        before, after = self._before.get(key), self._after.get(key)
        if key.kind == "gradient":  # No gradient is a gradient of zero.
            before = torch.zeros_like(self._after[key]) if before is None else before
            after = torch.zeros_like(before) if after is None else after
        if before is None or after is None or before.shape != after.shape:
            return Verdict(label, math.inf, 0.0)
        naive, exact = (_like(before, run.get(key)) for run in (yardstick, self._exact))
        if not before.is_floating_point():
            return Verdict(
                label, float((after != before).sum()), 2 * float((naive != before).sum())
            )

        ignored = before.isnan() | ((before.abs() > _HIDDEN) & (after == before))
        after, before, naive, exact = (
            x.masked_fill(ignored, 0.0) for x in (after, before, naive, exact)
        )
        # Where float64 is further off than rounding explains, it computed something else, as for a
        # row masked with -1e9. That must not widen what is allowed.
        explained = (exact - before).abs() <= _far(self._dtype) * _size(before)
        return judge(
            label,
            after,
            naive,
            torch.where(explained, exact.double(), before),
            gradient=key.kind == "gradient",
            terms=torch.tensor(self._terms.get(key, 0.0)),
            dtype=self._dtype,
        )


def first_unrepeated(first: Results, second: Results, dtype: torch.dtype) -> Key | None:
    """A result in which two runs of the same model differ by more than the order of their sums."""
    largest_gradient = max(
        (_size(x) for key, x in first.items() if key.kind == "gradient"), default=0
    )
    for key, x in first.items():
        again = second.get(key)
        if again is None or again.shape != x.shape:
            return key
        size = largest_gradient if key.kind == "gradient" else _size(x)
        if x.is_floating_point() and _size(x - again) > _far(dtype) * size:
            return key
    return None


def _far(dtype: torch.dtype) -> float:
    """A relative difference that rounding does not explain: half of the digits."""
    return math.sqrt(torch.finfo(dtype).eps)


def _like(before: Tensor, other: Tensor | None) -> Tensor:
    return other if other is not None and other.shape == before.shape else before


def _size(x: Tensor) -> float:
    return float(x.nan_to_num(0.0, 0.0, 0.0).abs().max()) if x.numel() else 0.0


def _term_sizes(before: Results, dtype: torch.dtype) -> dict[Key, float]:
    """A gradient can cancel to zero, as that of a key's bias does. Its neighbours give the scale.

    These are the gradients of the same module and, at the fp32 in which sums are kept, all others.
    """
    gradients = [key for key in before if key.kind == "gradient"]
    by_module: dict[str, float] = defaultdict(float)
    for key in gradients:
        by_module[key.module] = max(by_module[key.module], _size(before[key]))
    share = min(1.0, torch.finfo(torch.float32).eps / torch.finfo(dtype).eps)
    least = share * max(by_module.values(), default=0.0)
    return {key: max(by_module[key.module], least) for key in gradients}
