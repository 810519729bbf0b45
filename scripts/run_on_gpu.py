"""Test, measure and tune on a GPU, in stages of under nine minutes, the most valuable first.

Run it again to go on where it stopped. It needs no network and no installation.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

CHECKOUT = Path(__file__).resolve().parents[1]
STAGES = ("smoke", "bench", "tests", "tune", "bench-tuned", "sanitizer")

OUT_OF_TIME = 75  # How `bench` and `tune` exit when their budget ends with work left.
WIND_DOWN = 0.15  # The part of a stage's time that a budget leaves for starting and for reports.
FAMILIES_PER_STEP = 4  # Enough cases to keep the cores compiling, and few enough to finish.

FUSEDFORMER = [sys.executable, "-m", "fusedformer"]
# A hung kernel can only be ended with its process, which is what the thread method does.
PYTEST = [sys.executable, "-m", "pytest", "-v", "--timeout=240", "--timeout-method=thread"]
HOPPER_TESTS = "tests/kernels/attention/hopper/test_accuracy.py"

Status = Literal["passed", "failed", "skipped", "unfinished"]


@dataclass(frozen=True)
class Step:
    """One command. It is the unit that is kept or repeated."""

    name: str
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    takes_budget: bool = False


class Outcome(TypedDict):
    status: Status
    attempts: int


@dataclass(frozen=True)
class Schedule:
    """The steps of each stage. A dry run has fewer and smaller ones."""

    folder: Path
    families: Sequence[str]
    dry_run: bool

    def steps(self, stage: str) -> list[Step]:
        return {
            "smoke": self._smoke,
            "bench": lambda: self._bench("bench", tiles="untuned"),
            "tests": self._tests,
            "tune": self._tune,
            "bench-tuned": lambda: self._bench("bench-tuned", tiles="tuned"),
            "sanitizer": self._sanitizer,
        }[stage]()

    def _fusedformer(self, name: str, arguments: Sequence[str], tiles: str) -> Step:
        """`tiles` names the cache with the tile table, so no run sees the user's or another's."""
        if self.dry_run and "--dry-run" not in arguments:
            arguments = [*arguments, "--dry-run"]
        environment = {"FUSEDFORMER_CACHE": str(self.folder / tiles)}
        return Step(name, [*FUSEDFORMER, *arguments], environment, takes_budget=True)

    @property
    def _quick_suite(self) -> list[str]:
        return ["bench", *(self.families if self.dry_run else []), "--suite", "quick"]

    def _smoke(self) -> list[Step]:
        tiny = [*self._quick_suite, "--dry-run", "--output", str(self.folder / "smoke")]
        return [
            self._fusedformer("tiny-bench", tiny, tiles="untuned"),
            Step("hopper", [*PYTEST, f"{HOPPER_TESTS}::test_accuracy[full-128]"]),
        ]

    def _bench(self, stage: str, tiles: str) -> list[Step]:
        """Each step writes a results file of its own, so none has to read one back."""
        suites = {"quick": self._quick_suite}
        for first in range(0, len(self.families), FAMILIES_PER_STEP):
            group = self.families[first : first + FAMILIES_PER_STEP]
            suites["-".join(group)] = ["bench", *group, "--suite", "standard"]
        return [
            self._fusedformer(name, [*suite, "--output", str(self.folder / stage / name)], tiles)
            for name, suite in suites.items()
        ]

    def _tests(self) -> list[Step]:
        selections = {
            "gpu": ["-m", "gpu and not slow"],
            "kernels": ["-m", "not gpu and not slow", "tests/kernels"],
            "others": ["-m", "not gpu and not slow", "--ignore", "tests/kernels"],
            "slow-gpu": ["-m", "gpu and slow"],
        }
        if self.dry_run:
            selections = {"kernels": ["tests/kernels/test_dropout.py"]}
        return [Step(name, [*PYTEST, "-n", "auto", *tests]) for name, tests in selections.items()]

    def _tune(self) -> list[Step]:
        """`tune` keeps its own progress in the cache."""
        if self.dry_run:
            searches = {"standard": [*self.families, "--candidates", "2"]}
        else:
            searches = {"standard": [], "attention-sweeps": ["A7", "A1", "A4", "--suite", "full"]}
        return [
            self._fusedformer(name, ["tune", *search], tiles="tuned")
            for name, search in searches.items()
        ]

    def _sanitizer(self) -> list[Step]:
        cases = ["causal_ragged-128", "packed_documents_with_dropout-64"]
        hopper = [f"{HOPPER_TESTS}::test_accuracy[{case}]" for case in cases]
        only_hopper = ["--kernel-name", "kns=attention_hopper"]
        portable = ["-n", "auto", "tests/kernels", "-k", "combination or any_width"]
        checks = {
            "hopper-memcheck": ["--tool", "memcheck", *only_hopper, *PYTEST, *hopper],
            "hopper-racecheck": ["--tool", "racecheck", *only_hopper, *PYTEST, *hopper],
            "memcheck": ["--tool", "memcheck", *PYTEST, *portable],
        }
        sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
        # With caching, an access past a tensor's end would still be inside an allocation.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return [Step(name, [*sanitizer, *check], environment) for name, check in checks.items()]


class Progress:
    """The outcome of each step so far, kept in the folder beside their logs and results."""

    def __init__(self, folder: Path, setting: str) -> None:
        self.folder, self.setting = folder, setting
        self.path = folder / "progress.json"
        self.outcomes: dict[str, Outcome] = {}
        if self.path.exists():
            stored = json.loads(self.path.read_text())
            if stored["setting"] != setting:
                sys.exit(
                    f"{folder} is from {stored['setting']}, not {setting}: use another --folder."
                )
            self.outcomes = stored["outcomes"]
        folder.mkdir(parents=True, exist_ok=True)

    def of(self, stage: str, step: Step) -> Outcome:
        return self.outcomes.get(f"{stage}/{step.name}", {"status": "unfinished", "attempts": 0})

    def record(self, stage: str, step: Step, status: Status) -> None:
        attempts = self.of(stage, step)["attempts"] + 1
        self.outcomes[f"{stage}/{step.name}"] = {"status": status, "attempts": attempts}
        partial = self.path.with_suffix(".partial")
        partial.write_text(
            json.dumps({"setting": self.setting, "outcomes": self.outcomes}, indent=1)
        )
        partial.replace(self.path)


def run_step(step: Step, log: Path, seconds: float, budget: float) -> Status:
    """Run `step`, and end it with all its processes after `seconds`."""
    if shutil.which(step.command[0]) is None:
        return "skipped"
    command = [*step.command, *(["--budget", f"{budget:.0f}"] if step.takes_budget else [])]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as output:
        print("$", *command, file=output, flush=True)
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        code = OUT_OF_TIME
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return "passed" if code == 0 else "unfinished" if code == OUT_OF_TIME else "failed"


def run_stage(
    stage: str, steps: Sequence[Step], progress: Progress, seconds: float, retry: bool = False
) -> None:
    """Work on the steps that are left for at most `seconds`."""
    deadline = time.monotonic() + seconds
    settled = ("passed",) if retry else ("passed", "failed")
    left = [step for step in steps if progress.of(stage, step)["status"] not in settled]
    # The least tried first, so that a step which never finishes cannot starve the others.
    for step in sorted(left, key=lambda step: progress.of(stage, step)["attempts"]):
        remaining = deadline - time.monotonic()
        if remaining < 2 * WIND_DOWN * seconds:
            return
        log = progress.folder / stage / f"{step.name}.log"
        print(f"{stage}/{step.name}: ", end="", flush=True)
        status = run_step(step, log, remaining, budget=remaining - WIND_DOWN * seconds)
        progress.record(stage, step, status)
        print(f"{status} ({log})", flush=True)


def pack(folder: Path, destination: Path) -> Path:
    """Put all of `folder` into one archive in `destination`, replacing the last one whole."""
    partial = destination / f"{folder.name}.partial"
    made = shutil.make_archive(str(partial), "gztar", folder.parent, folder.name)
    return Path(made).replace(destination / f"{folder.name}.tar.gz")


def survey() -> tuple[str, list[str]]:
    """The GPU's name and the benchmark families. A child asks, so this process holds no GPU."""
    script = (
        "import json, torch; from fusedformer.benchmarks.cases.suite import FAMILIES;"
        "gpu = torch.cuda.is_available() and torch.cuda.get_device_name();"
        "print(json.dumps([gpu, [id for id, family in FAMILIES.items() if family.available]]))"
    )
    answer = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    gpu, families = json.loads(answer.splitlines()[-1])
    if not gpu:
        sys.exit("PyTorch sees no GPU. docs/testing.md says how to try this on the simulated one.")
    return gpu, families


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; by default all")
    folder = CHECKOUT / "fusedformer-results" / "gpu"
    option("--folder", type=Path, default=folder, help="for progress, logs and results")
    option("--archive-in", type=Path, help="where the archive goes; by default beside the folder")
    option("--minutes", type=float, default=8.5, help="the most that each stage may take")
    option("--retry", action="store_true", help="also repeat the steps that failed")
    option("--dry-run", action="store_true", help="go through the stages at tiny sizes")
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    arguments.folder = arguments.folder.resolve()
    arguments.archive_in = (arguments.archive_in or arguments.folder.parent).resolve()
    if arguments.archive_in.is_relative_to(arguments.folder):
        parser.error("the archive cannot go inside the folder that it holds")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    gpu, families = survey()
    dry_run = arguments.dry_run or "simulated" in gpu.lower()
    schedule = Schedule(arguments.folder, ["rope"] if dry_run else families, dry_run)
    progress = Progress(arguments.folder, f"a {'dry' if dry_run else 'full'} run on {gpu}")

    statuses = []
    for stage in arguments.stages or STAGES:
        steps = schedule.steps(stage)
        try:
            run_stage(stage, steps, progress, 60 * arguments.minutes, arguments.retry)
        finally:
            archive = pack(arguments.folder, arguments.archive_in)
        statuses += [progress.of(stage, step)["status"] for step in steps]

    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    print(f"Steps of {progress.setting}: {counts}. Everything is in {archive}.")
    return 1 if "failed" in statuses else OUT_OF_TIME if "unfinished" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
