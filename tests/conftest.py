"""One suite: the kernels run on a GPU if there is one, and in the checked interpreter if not."""

import contextlib
import os
import tempfile
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedformer.kernels.offline import interpret
from fusedformer.kernels.runtime import fallback, routes
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.plans.cache import caches, forget_plans
from tests.support import simulator
from tests.support.checked_interpreter import checked

# The tests neither read nor write the user's tuned tables.
_cache = tempfile.TemporaryDirectory()
os.environ["FUSEDFORMER_CACHE"] = _cache.name

# Everything here is tiny, and threads only fight over the cores.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "run only the gpu tests, and one in N of those that use the `device` fixture"
    parser.addoption("--on-device", type=int, metavar="N", help=text)


def pytest_collection_modifyitems(config, items):
    """On the simulated GPU most tests compile kernels of their own, so CI takes a sample."""
    if not (step := config.getoption("on_device")):
        return

    def is_chosen(item):
        # By name, so that a new test does not change which others run.
        is_sampled = zlib.crc32(item.nodeid.encode()) % step == 0
        return item.get_closest_marker("gpu") or (is_sampled and "device" in item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: a gpu test that only the simulated GPU can run")


def pytest_runtest_setup(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & {"gpu", "hardware"} and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if "hardware" in markers and simulator.is_active():
        pytest.skip("needs a real GPU")
    if "simulated" in markers and not simulator.is_active():
        pytest.skip("needs the simulated GPU")


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.setattr(fallback, "SMALL_INPUT", 0)  # Or tiny norms would not reach the kernels.
    torch.manual_seed(0)
    routes._warned.clear()
    forget_plans()  # Tests patch what a plan has recorded.


@contextlib.contextmanager
def _fresh_memory_is_nan():
    """Make `torch.empty` and its kin return NaN, so that an element left unwritten shows."""

    def poisoned(allocate):
        def call(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("empty", "empty_like", "empty_strided", "empty_permuted"):
            patch.setattr(torch, name, poisoned(getattr(torch, name)))
        for name in ("new_empty", "new_empty_strided"):
            patch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
        yield


@pytest.fixture
def poison():
    """Fill uninitialised tensors with NaN. Not for use with `torch.compile`."""
    with _fresh_memory_is_nan():
        yield


@pytest.fixture
def device():
    """Where the Triton kernels run."""
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with interpret(), checked():
            yield torch.device("cpu")


@pytest.fixture
def launches():
    """The Triton launches so far: the proof that a test did not take the PyTorch path."""
    with record_launches() as recorded:
        yield recorded


@pytest.fixture
def triton_ran(launches):
    """Fail a test that passed on the PyTorch path."""
    yield
    assert launches


@pytest.fixture
def plan_recorded():
    """Like `triton_ran`, which would turn plans off. The PyTorch path never records one."""
    yield
    assert any(cache.plans for cache in caches)
