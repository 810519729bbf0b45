"""The record of a run, and its JSON file."""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fusedformer.kernels.runtime.files import write_atomically

FORMAT_VERSION = 1

Stage = Literal["forward", "training"]
"""What one timed call does. `training` is forward plus backward, and for models the update too."""

Role = Literal["ours", "peer", "ceiling"]
Status = Literal["ok", "wrong", "missing", "refused", "out of memory", "failed"]

Kind = Literal["measurement", "rehearsal", "checks"]
"""Only a `measurement` was timed on a GPU. A `rehearsal` timed tiny cases on the CPU."""


@dataclass(frozen=True)
class Case:
    """One family at one shape. Holds plain data only, so it can travel to another process."""

    family: str
    options: dict[str, int | str]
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

    def word(self, name: str) -> str:
        return str(self.options[name])


@dataclass(frozen=True)
class Target:
    """Ours should be `ratio` times better than the best candidate whose name starts `against`."""

    ratio: float
    against: str | None = None
    """`None` is the fastest of all peers."""
    stage: Stage | Literal["backward"] = "training"
    metric: Literal["device", "wall", "memory"] = "device"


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
    first_call: float | None = None
    peak_bytes: int | None = None
    launches: int | None = None

    @property
    def time(self) -> Timing | None:
        """Device time where there is one; whole models are timed by the wall clock alone."""
        return self.device or self.wall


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
    def problems(self) -> list[str]:
        """What makes the command exit non-zero. Nothing that happens to a peer does."""
        ours = [
            f"{row.candidate}, {row.stage}: {row.status}. {''.join(row.notes[-1:])}".strip()
            for row in self.measurements
            if row.role == "ours" and row.status != "ok"
        ]
        return [self.failure] if self.failure else ours


@dataclass(frozen=True)
class Ceilings:
    gemm_flops: dict[str, float]
    """FLOP/s of a large `torch.matmul`, by dtype."""
    copy_bytes: float
    """Bytes read plus bytes written per second by a large copy."""


@dataclass
class Run:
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
    ceilings: Ceilings | None = None
    results: list[CaseResult] = field(default_factory=list)

    @property
    def pending(self) -> list[Case]:
        done = {result.case.key for result in self.results}
        return [case for case in self.plan if case.key not in done]


def check_destination(run: Run, path: Path) -> None:
    if run.kind != "measurement" and "/benchmarks/results/" in path.resolve().as_posix():
        raise ValueError(
            f"{path.parent} holds only results measured on a GPU, and this run was not. "
            "Choose another folder with --output."
        )


def save(run: Run, path: Path) -> None:
    check_destination(run, path)
    document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def load(path: Path) -> Run:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        version = document.pop("format_version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"expected format version {FORMAT_VERSION}, found {version!r}")
        run: Run = _decode(Run, document)
    except (ValueError, TypeError, KeyError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a readable results file ({reason}). "
            "Give a .json file written by `fusedformer bench`."
        ) from error
    return run


def _decode(kind: Any, value: Any) -> Any:
    """Rebuild a value of the annotated type `kind` from JSON, checking it on the way."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _decode(option, value)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is list:
        if isinstance(value, list):
            return [_decode(arguments[0], item) for item in value]
    elif origin is dict:
        if isinstance(value, dict):
            return {_decode(arguments[0], k): _decode(arguments[1], v) for k, v in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, dict):
            hints = typing.get_type_hints(kind)
            return kind(**{name: _decode(hint, value[name]) for name, hint in hints.items()})
    elif isinstance(value, int | float if kind is float else kind):
        return value
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {value!r:.40}")
