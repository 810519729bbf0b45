"""A simulated CUDA device: `python -m tests.support.simulator COMMAND...`. See docs/testing.md.

driver/ stands in for CUDA's driver, runtime and cuBLAS, with host memory as device memory. An ATen
op runs its real CUDA host code and then its CPU twin (aten.py). A Triton launch has its PTX decoded
(ptx/) and executed (engine/). Graphs replay both.

This module is what a test can ask. It imports without a simulator, and without torch.
"""

from tests.support.simulator.history import Finding, history
from tests.support.simulator.settings import is_active

__all__ = ["Finding", "history", "is_active", "launch_count"]


def launch_count():
    """Kernels, cuBLAS calls, copies and fills so far. Those in a graph count at each replay."""
    from tests.support.simulator import driver

    return driver.launch_counter.value
