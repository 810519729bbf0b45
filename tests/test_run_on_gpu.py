"""The script for a real GPU keeps what it has, stops in time, and goes on where it stopped."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from scripts import run_on_gpu
from scripts.run_on_gpu import STAGES, Progress, Schedule, Step, pack, run_stage


def shell(name, script, **options):
    return Step(name, ["sh", "-c", script, "sh"], **options)


def run(folder, *steps, seconds=30, retry=False):
    """As a new run of the script would. Returns each step's status and attempts."""
    progress = Progress(folder, "a test")
    run_stage("stage", steps, progress, seconds, retry)
    return [tuple(progress.of("stage", step).values()) for step in steps]


def test_a_failure_stops_nothing_and_only_unfinished_steps_run_again(tmp_path):
    steps = [shell("a", "exit 1"), shell("b", "exit 75"), shell("c", "true")]
    assert run(tmp_path, *steps) == [("failed", 1), ("unfinished", 1), ("passed", 1)]
    assert run(tmp_path, *steps) == [("failed", 1), ("unfinished", 2), ("passed", 1)]
    assert run(tmp_path, *steps, retry=True) == [("failed", 2), ("unfinished", 3), ("passed", 1)]


def test_a_hung_step_is_ended_with_its_children_and_does_not_starve_the_next(tmp_path):
    steps = [shell("hangs", "sleep 600 & echo $!; wait"), shell("next", "true")]
    assert run(tmp_path, *steps, seconds=1) == [("unfinished", 1), ("unfinished", 0)]
    child = (tmp_path / "stage" / "hangs.log").read_text().split()[-1]
    assert run(tmp_path, *steps, seconds=1)[1] == ("passed", 1)
    state = Path(f"/proc/{child}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_a_budget_leaves_time_for_the_reports(tmp_path):
    run(tmp_path, shell("bench", 'echo "$@"', takes_budget=True), seconds=500)
    *_, flag, budget = (tmp_path / "stage" / "bench.log").read_text().split()
    assert flag == "--budget"
    assert 400 < float(budget) < 450


def test_a_missing_tool_is_skipped_and_not_passed(tmp_path):
    assert run(tmp_path, Step("tool", [str(tmp_path / "absent")])) == [("skipped", 1)]


def test_results_of_different_gpus_are_not_mixed(tmp_path):
    run(tmp_path, shell("a", "true"))
    with pytest.raises(SystemExit, match="use another --folder"):
        Progress(tmp_path, "another GPU")


def test_the_archive_restores_the_progress_on_a_bare_machine(tmp_path):
    step = shell("a", "echo measured")
    run(tmp_path / "gpu", step)
    with tarfile.open(pack(tmp_path / "gpu", tmp_path / "out")) as archive:
        archive.extractall(tmp_path / "bare", filter="data")
    assert "measured" in (tmp_path / "bare" / "gpu" / "stage" / "a.log").read_text()
    assert run(tmp_path / "bare" / "gpu", step) == [("passed", 1)]


def test_each_family_is_measured_before_and_after_tuning(tmp_path):
    families = [f"F{number}" for number in range(9)]
    schedule = Schedule(tmp_path, families, dry_run=False)
    caches = {}
    for stage in ("bench", "tune", "bench-tuned"):
        steps = schedule.steps(stage)
        (caches[stage],) = {step.environment["FUSEDFORMER_CACHE"] for step in steps}
        named = [word for step in steps for word in step.command if word in families]
        assert named == ([] if stage == "tune" else families)
    assert caches["bench"] != caches["tune"] == caches["bench-tuned"]


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.slow
def test_a_dry_run_on_the_simulated_gpu(tmp_path):
    command = [sys.executable, run_on_gpu.__file__, "--folder", tmp_path / "gpu"]
    subprocess.run(command, check=True)
    with tarfile.open(tmp_path / "gpu.tar.gz") as archive:
        outcomes = json.load(archive.extractfile("gpu/progress.json"))["outcomes"]
        results = [name for name in archive.getnames() if name.endswith(".json")]
    passed = {name.split("/")[0] for name, x in outcomes.items() if x["status"] == "passed"}
    assert passed >= set(STAGES) - {"sanitizer"}
    assert any(name.startswith("gpu/bench-tuned/quick/") for name in results)
