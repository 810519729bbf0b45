"""The fused loss under DDP and FSDP2, on two gloo ranks with the kernels in the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.transformer.swap.loss import two_ranks


@pytest.mark.slow
def test_two_ranks_have_the_gradients_of_one_unswapped_process():
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    done = subprocess.run(
        [sys.executable, "-m", *torchrun.split(), "-m", two_ranks.__name__],
        cwd=Path(__file__).parents[4],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 2 * len(two_ranks.CASES)
