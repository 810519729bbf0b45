"""DDP, FSDP2 and DTensor, on two gloo ranks with the kernels in the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.transformer.swap import two_ranks


@pytest.mark.slow
def test_two_ranks_match_one_process():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *loopback, "-m", two_ranks.__name__],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for case in two_ranks.CASES:
        assert done.stdout.count(f"passed {case.__name__}\n") == 2
