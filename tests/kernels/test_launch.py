"""The GPU launch path, up to the driver: repeated launches must reach it as the JIT's do."""

import types

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import fusedformer as ff
from fusedformer.kernels.offline import interpreter
from fusedformer.kernels.runtime import launch


class RecordingDriver:
    def __init__(self):
        self.calls = []
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 232448},
            # No module, or Triton would unload it later, through the real driver.
            load_binary=lambda name, cubin, *_: (None, cubin, 0, 0, 1024),
        )

    def get_current_device(self):
        return "recording"

    def get_current_stream(self, _):
        return 7

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, *_):
        # Grid, stream and binary; then, after metadata and hooks, the kernel's arguments.
        return lambda *args: self.calls.append((args[:5], [id(arg) for arg in args[9:]]))


@pytest.fixture
def recorded(monkeypatch):
    """Each launch is sent three times: through the JIT, then twice through `run_compiled`."""
    recorder = RecordingDriver()

    def send(one):
        one.kernel.run(*one.args, grid=one.grid, warmup=False, **one.options)
        for _ in range(2):
            launch.run_compiled(one.kernel, one.grid, -1, one.args, one.options)

    monkeypatch.setattr(driver, "_active", recorder)
    monkeypatch.setattr(interpreter, "run_interpreted", send)
    monkeypatch.setattr(launch, "_compiled", {})
    with ff.interpret():
        yield recorder.calls


def test_remembered_launches_match_the_jit(recorded):
    storage = torch.zeros(1100, dtype=torch.half)
    for start, dtype in ((0, torch.half), (1, torch.half), (16, torch.half), (0, torch.bfloat16)):
        ff.layer_norm(storage.view(dtype)[start : start + 512].view(4, 128), (128,))
    q = storage[:512].view(1, 2, 16, 16).requires_grad_()
    ff.attention(q, q, q, causal=True).backward(torch.zeros_like(q))

    assert len(recorded) == 3 * 6
    assert recorded[0::3] == recorded[1::3] == recorded[2::3]
    aligned, shifted, aligned_again, other_dtype = (call[0][4] for call in recorded[:12:3])
    assert aligned == aligned_again and len({aligned, shifted, other_dtype}) == 3
    assert len(launch._compiled) == 5
