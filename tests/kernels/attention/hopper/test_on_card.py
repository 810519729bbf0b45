"""The Hopper kernels on a card. Each check is a child process: a wrong barrier hangs for good."""

import shutil
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def run(pytestconfig):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")

    def run(group, seconds, *tool):
        command = [*tool, sys.executable, "-m", "tests.kernels.attention.hopper.cases", group]
        child = subprocess.run(
            command, cwd=pytestconfig.rootpath, timeout=seconds, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]

    run("smallest", 90)  # If this hangs, the other tests fail at once.
    return run


@pytest.mark.parametrize("group", ["small", "large"])
def test_accuracy(run, group):
    run(group, 300)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(run, tool):
    if (sanitizer := shutil.which("compute-sanitizer")) is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    ours = ("--kernel-name", "kns=attention_hopper")
    # If the limit ends the tool, `timeout` ends the process under it too.
    limit = ("timeout", "--signal=KILL", "240")
    run("sanitised", 300, *limit, sanitizer, "--tool", tool, "--error-exitcode", "1", *ours)
