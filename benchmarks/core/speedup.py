"""Whether two timings differ beyond their noise: one rule for `profile`, `compare` and `tune`."""

from typing import NamedTuple

from fusedformer.benchmarks.core.records import Timing

NO_DIFFERENCE = "no difference beyond the noise"


class Speedup(NamedTuple):
    """A ratio of median times, above 1 if the second is faster, and both spreads together."""

    ratio: float
    spread: float

    @classmethod
    def between(cls, first: Timing, second: Timing, least_spread: float = 0.02) -> "Speedup":
        """Samples that agree closely still share a memory layout and a clock, unlike two runs."""
        return cls(first.median / second.median, max(first.spread + second.spread, least_spread))

    @property
    def significant(self) -> bool:
        return max(self.ratio, 1 / self.ratio) > 1 + self.spread

    def __str__(self) -> str:
        figure = f"{self.ratio:.2f}x the speed, ± {self.spread:.0%}"
        if not self.significant:
            return f"{NO_DIFFERENCE} ({figure})"
        return f"{'faster' if self.ratio > 1 else 'SLOWER'}: {figure}"
