"""The record of a run: plain data, which can travel to another process or into a file."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Options = dict[str, int | str]

Stage = Literal["forward", "training"]
"""What one timed call does. `training` is forward plus backward, and for models the update too."""

Role = Literal["ours", "peer", "user", "ceiling"]
"""A `user` is a peer that the user brought along."""

Status = Literal["ok", "wrong", "missing", "refused", "out of memory", "failed"]

Metric = Literal["device", "wall", "host", "memory"]

Kind = Literal["measurement", "simulation", "dry run", "checks"]
"""Only a `measurement` was timed on a real GPU at real sizes."""


@dataclass(frozen=True)
class Case:
    """One family at one shape."""

    family: str
    options: Options
    origin: Literal["suite", "odd", "user"] = "suite"
    """`odd` sizes were drawn from the seed; the tile table was not tuned on them."""

    @property
    def shape(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.options.items())

    @property
    def key(self) -> str:
        return f"{self.family} {self.shape}"

    def sizes(self, *names: str) -> list[int]:
        return [int(self.options[name]) for name in names]

    def size(self, name: str, default: int = 0) -> int:
        return int(self.options.get(name, default))

    def word(self, name: str, default: str = "") -> str:
        return str(self.options.get(name, default))

    def changed(self, **options: int | str) -> "Case":
        return Case(self.family, self.options | options, self.origin)


@dataclass(frozen=True)
class Target:
    """Ours should be `ratio` times better than the best candidate whose name starts `against`."""

    ratio: float
    against: str | None = None
    """`None` is the fastest of all peers."""
    stage: Stage | Literal["backward"] = "training"
    metric: Metric = "device"


@dataclass(frozen=True)
class Work:
    """The useful work of one call, whoever does it. Zero means that it is not counted."""

    flops: int = 0
    bytes: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Timing:
    median: float
    """Seconds per call."""
    spread: float
    """The interquartile range, as a share of the median."""
    samples: int
    best: float | None = None

    def __post_init__(self) -> None:
        if not self.median > 0:
            raise ValueError(f"expected a time above zero, found {self.median}")


@dataclass
class Measurement:
    """One candidate at one stage of one case."""

    candidate: str
    role: Role
    stage: Stage
    status: Status = "ok"
    notes: list[str] = field(default_factory=list)
    error: float | None = None
    """The largest error against float64, as a share of what the accuracy rule allows."""
    device: Timing | None = None
    wall: Timing | None = None
    host: Timing | None = None
    first_call: float | None = None
    peak_bytes: int | None = None
    launches: int | None = None
    replaces: str = ""
    """Of ours: the stock candidate that a user would give up for it."""

    @property
    def is_peer(self) -> bool:
        return self.role in ("peer", "user")

    @property
    def is_problem(self) -> bool:
        """The user's function need not take every input. What happens to other peers is theirs."""
        harmless = {"ours": ["ok"], "user": ["ok", "refused"]}
        return self.role in harmless and self.status not in harmless[self.role]

    @property
    def seconds(self) -> float | None:
        """Of one call, by the clock that the family is about."""
        if timing := self.device or self.wall:
            return timing.median
        return self.host.best if self.host else None


@dataclass
class CaseResult:
    case: Case
    targets: list[Target] = field(default_factory=list)
    work: dict[Stage, Work] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    note: str = ""
    failure: str = ""
    """Why the case as a whole gave nothing."""
    clock_mhz: int | None = None

    @property
    def last_stage(self) -> Stage:
        return "training" if "training" in self.work else "forward"

    @property
    def metric(self) -> Metric:
        return self.targets[0].metric if self.targets else "device"

    @property
    def problems(self) -> list[str]:
        """What makes the command exit with 1."""
        found = [
            f"{row.candidate}, {row.stage}: {row.status}. {''.join(row.notes[-1:])}".strip()
            for row in self.measurements
            if row.is_problem
        ]
        return [self.failure] if self.failure else found


@dataclass(frozen=True)
class Ceilings:
    gemm_flops: dict[str, float]
    """FLOP/s of a large `torch.matmul`, by dtype."""
    copy_bytes: float
    """Bytes read plus bytes written per second by a large copy."""


@dataclass
class BenchRun:
    __pydantic_config__: ClassVar[dict[str, object]] = {"strict": True, "extra": "forbid"}

    kind: Kind
    name: str
    command: str
    started: str
    environment: dict[str, str]
    plan: list[Case]
    seed: int = 0
    kernels: str | None = None
    """The kernel family that was forced, if any."""
    brief: bool = False
    """Whether the candidates that need `torch.compile` were left out."""
    peers: list[str] = field(default_factory=list)
    """The user's functions, as `--peer` names them."""
    ceilings: Ceilings | None = None
    results: list[CaseResult] = field(default_factory=list)

    @property
    def pending(self) -> list[Case]:
        done = {result.case.key for result in self.results}
        return [case for case in self.plan if case.key not in done]

    @property
    def in_planned_order(self) -> list[CaseResult]:
        order = {case.key: index for index, case in enumerate(self.plan)}
        return sorted(self.results, key=lambda result: order.get(result.case.key, len(order)))

    @property
    def idle_peers(self) -> list[str]:
        """The user's functions that refused every case, and so were never checked."""
        rows = [row for result in self.results for row in result.measurements]
        tried = {row.candidate for row in rows if row.status != "refused"}
        return [peer for peer in self.peers if rows and not self.pending and peer not in tried]

    @property
    def has_problems(self) -> bool:
        return any(result.problems for result in self.results) or bool(self.idle_peers)
