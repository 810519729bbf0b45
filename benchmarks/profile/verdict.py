"""Whether one step is faster than another."""

from typing import NamedTuple

from fusedformer.benchmarks.profile.step import StepProfile

NO_DIFFERENCE = "no difference beyond the noise"
# Samples that agree closely still share a memory layout and a clock, which another run will not.
_LEAST_SPREAD = 0.02


class Speedup(NamedTuple):
    """A ratio of median times, above 1 if the second is faster, and both spreads together."""

    ratio: float
    spread: float

    @classmethod
    def between(cls, first: StepProfile, second: StepProfile) -> "Speedup":
        return cls(first.seconds / second.seconds, max(first.spread + second.spread, _LEAST_SPREAD))

    @property
    def significant(self) -> bool:
        return max(self.ratio, 1 / self.ratio) > 1 + self.spread

    def __str__(self) -> str:
        figure = f"{self.ratio:.2f}x the speed, ± {self.spread:.0%}"
        if not self.significant:
            return f"{NO_DIFFERENCE} ({figure})"
        return f"{'faster' if self.ratio > 1 else 'SLOWER'}: {figure}"
