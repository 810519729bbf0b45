"""Ratios to peers, and whether they meet the targets."""

from dataclasses import dataclass

from fusedformer.benchmarks.core.records import CaseResult, Measurement, Run, Stage, Target
from fusedformer.benchmarks.core.spec import OURS

STAGE_NAMES = {"forward": "forward", "backward": "backward", "training": "fwd+bwd"}


@dataclass(frozen=True)
class Verdict:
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
    clock = ", wall time" if target.metric == "wall" else ""
    return f"{target.ratio:.3g}x {rival} ({STAGE_NAMES[target.stage]}{clock})"


def fastest_peer(result: CaseResult, stage: Stage) -> Measurement | None:
    timed = [
        (row.time.median, index)
        for index, row in enumerate(result.measurements)
        if row.role == "peer" and row.stage == stage and row.status == "ok" and row.time
    ]
    return result.measurements[min(timed)[1]] if timed else None


def judge(result: CaseResult) -> list[Verdict]:
    """Each target for our first candidate; and each other interface must not lose to a peer."""
    ours = list(dict.fromkeys(row.candidate for row in result.measurements if row.role == "ours"))
    if not ours or not result.targets:
        return [Verdict(result, target, OURS, None, None) for target in result.targets]
    parity = Target(1.0, None, result.last_stage, result.targets[0].metric)
    verdicts = [_judge(result, target, ours[0]) for target in result.targets]
    return verdicts + [_judge(result, parity, name) for name in ours[1:]]


def worst_first(run: Run) -> list[Verdict]:
    """Every verdict of a run, the widest gap first and those that could not be judged last."""
    verdicts = [verdict for result in run.results for verdict in judge(result)]
    return sorted(verdicts, key=lambda verdict: (verdict.attained is None, verdict.attained or 0))


def _judge(result: CaseResult, target: Target, candidate: str) -> Verdict:
    names = {
        row.candidate
        for row in result.measurements
        if (row.candidate.startswith(target.against) if target.against else row.role == "peer")
    }
    rivals = [(cost, name) for name in names if (cost := _cost(result, name, target))]
    ours = _cost(result, candidate, target)
    if not rivals or not ours:
        return Verdict(result, target, candidate, None, None)
    best, rival = min(rivals)
    return Verdict(result, target, candidate, rival, best / ours)


def _cost(result: CaseResult, candidate: str, target: Target) -> float | None:
    """Seconds or bytes; `None` if that was not measured."""
    costs: dict[str, float] = {}
    for row in result.measurements:
        if row.candidate == candidate and row.status == "ok":
            timing = row.wall if target.metric == "wall" else row.time
            if target.metric == "memory" and row.peak_bytes:
                costs[row.stage] = row.peak_bytes
            elif target.metric != "memory" and timing:
                costs[row.stage] = timing.median
    if len(costs) == 2 and costs["training"] > costs["forward"]:
        costs["backward"] = costs["training"] - costs["forward"]
    return costs.get(target.stage)
