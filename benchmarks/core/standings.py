"""Ratios to peers, and whether they meet the targets."""

from dataclasses import dataclass

from fusedformer.benchmarks.core.records import (
    BenchRun,
    CaseResult,
    Measurement,
    Metric,
    Stage,
    Target,
)
from fusedformer.benchmarks.core.spec import OURS

STAGE_NAMES = {"forward": "forward", "backward": "backward", "training": "fwd+bwd"}


@dataclass(frozen=True)
class Standing:
    """One of our candidates against one target. `ratio` is `None` if either side is missing."""

    result: CaseResult
    target: Target
    candidate: str
    rival: str | None
    ratio: float | None

    @property
    def attained(self) -> float | None:
        """The ratio as a share of the target: under 1 is a miss."""
        return None if self.ratio is None else self.ratio / self.target.ratio

    @property
    def outcome(self) -> str:
        if self.attained is None:
            return "not judged"
        return "met" if self.attained >= 1 else "MISSED"


def describe(target: Target) -> str:
    rival = target.against or "the fastest peer"
    if target.metric == "memory":
        return f"1/{target.ratio:g} of the peak memory of {rival}"
    clock = "" if target.metric == "device" else f", {target.metric} time"
    return f"{target.ratio:.3g}x {rival} ({STAGE_NAMES[target.stage]}{clock})"


def cost_of(row: Measurement, metric: Metric) -> float | None:
    """Seconds or bytes; `None` if that was not measured."""
    if row.status != "ok":
        return None
    if metric == "memory":
        return row.peak_bytes
    if metric == "host":
        return row.host.best if row.host else None
    timing = row.device if metric == "device" else row.wall
    return timing.median if timing else None


def fastest_peer(result: CaseResult, stage: Stage) -> Measurement | None:
    rows = [row for row in result.measurements if row.is_peer and row.stage == stage]
    timed = [row for row in rows if row.status == "ok" and row.seconds]
    return min(timed, key=lambda row: row.seconds or 0.0, default=None)


def judge(result: CaseResult) -> list[Standing]:
    """Each target for our first candidate; and each other interface must not lose to a peer."""
    ours = list(dict.fromkeys(row.candidate for row in result.measurements if row.role == "ours"))
    if not ours or not result.targets:
        return [Standing(result, target, OURS, None, None) for target in result.targets]
    parity = Target(1.0, None, result.last_stage, result.metric)
    standings = [_judge(result, target, ours[0]) for target in result.targets]
    return standings + [_judge(result, parity, name) for name in ours[1:]]


def worst_first(run: BenchRun) -> list[Standing]:
    """Every standing of a run, the widest gap first and those that could not be judged last."""
    standings = [standing for result in run.results for standing in judge(result)]
    return sorted(
        standings, key=lambda standing: (standing.attained is None, standing.attained or 0)
    )


def _judge(result: CaseResult, target: Target, candidate: str) -> Standing:
    names = {
        row.candidate
        for row in result.measurements
        if (row.candidate.startswith(target.against) if target.against else row.is_peer)
    }
    rivals = [(cost, name) for name in names if (cost := _cost(result, name, target))]
    ours = _cost(result, candidate, target)
    if not rivals or not ours:
        return Standing(result, target, candidate, None, None)
    best, rival = min(rivals)
    return Standing(result, target, candidate, rival, best / ours)


def _cost(result: CaseResult, candidate: str, target: Target) -> float | None:
    costs: dict[str, float] = {}
    for row in result.measurements:
        if row.candidate == candidate and (cost := cost_of(row, target.metric)):
            costs[row.stage] = cost
    if len(costs) == 2 and costs["training"] > costs["forward"]:
        costs["backward"] = costs["training"] - costs["forward"]
    return costs.get(target.stage)
