"""Sets the simulator up in a process, if and when that imports torch."""

import atexit
import importlib.machinery
import sys
import time

from tests.support.simulator.settings import Settings


def after_torch_is_imported():
    sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _install(module)


def _install(torch):
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Autograd's device thread aborts the process if it is still waiting for the GIL at exit.
    atexit.register(time.sleep, 0.05)
    if Settings.current().values:
        from tests.support.simulator import aten, driver, launch

        aten.give_values_to_cuda_ops()
        driver.connect(launch.prepare)
