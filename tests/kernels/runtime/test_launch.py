"""On a GPU, a plan starts the very kernels that Triton's JIT would, with the same results."""

import contextlib

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.offline.compiler import compile_launch
from fusedformer.kernels.runtime import triton_compat
from fusedformer.kernels.runtime.backend import architecture
from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.plans.cache import planned

pytestmark = pytest.mark.gpu

attention = planned(lambda q, k, v, p=0.0: ff.attention(q, k, v, dropout_p=p))


def randn(*shape, dtype=torch.half):
    return torch.randn(shape, device="cuda", dtype=dtype)


@pytest.fixture
def through_jit(monkeypatch):
    """The names of the kernels that went through Triton's JIT."""
    names, run = [], triton.JITFunction.run

    def counted(kernel, *args, **options):
        names.append(kernel.__name__)
        return run(kernel, *args, **options)

    monkeypatch.setattr(triton.JITFunction, "run", counted)
    return names


def outputs_and_gradients(op, *inputs):
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves)
    return out, *torch.autograd.grad(out, leaves, out.detach())


def assert_planned_alike(op, *inputs, through_jit):
    with without_plans():
        expected = outputs_and_gradients(op, *inputs)
    for _ in range(5):
        through_jit.clear()
        found = outputs_and_gradients(op, *inputs)
        assert all(map(torch.equal, found, expected))
    assert not through_jit


def test_alignment_and_dtype_choose_the_binary(through_jit):
    storage = randn(1100)
    inputs = [storage[start : start + 512].view(4, 128) for start in (0, 1, 16)]
    inputs.append(inputs[0].bfloat16())
    with record_launches() as launches:
        expected = [ff.layer_norm(x, (128,)) for x in inputs]
    aligned, shifted, aligned_again, other_dtype = (
        compile_launch(launch, architecture(storage.device)) for launch in launches
    )
    assert aligned is aligned_again and len({aligned, shifted, other_dtype}) == 3
    for _ in range(3):
        through_jit.clear()
        assert all(map(torch.equal, [ff.layer_norm(x, (128,)) for x in inputs], expected))
    assert not through_jit


def test_norm_with_gradients(through_jit):
    op = lambda x, residual, weight: ff.add_norm(x, residual, weight, dropout_p=0.25)[0]  # noqa: E731
    assert_planned_alike(op, randn(5, 64), randn(5, 64), randn(64), through_jit=through_jit)


def test_tma_descriptors_follow_their_tensors(through_jit):
    if architecture(torch.device("cuda", 0)) != 90:
        pytest.skip("needs Hopper")
    with tiles.forced(family="hopper"):
        for length in (192, 256, 320):
            inputs = [randn(1, 1, length, 64) for _ in "qkv"]
            with record_launches() as launches:
                expected = attention(*inputs)
            assert "hopper" in launches[0].name
            for _ in range(2):
                through_jit.clear()
                assert torch.equal(attention(*(x.clone() for x in inputs)), expected)
        assert not through_jit


def test_a_growing_kv_cache_reuses_one_plan(through_jit):
    q = randn(1, 4, 1, 16)
    for length in range(20, 32):
        k, v = randn(1, 2, length, 16), randn(1, 2, length, 16)
        through_jit.clear()
        out = attention(q, k, v)
        assert length < 22 or not through_jit
        with without_plans():
            assert torch.equal(out, attention(q, k, v))


def test_plans_follow_the_stream_and_can_be_captured(through_jit):
    x = randn(4, 128)
    for _ in range(2):
        ff.rms_norm(x, (128,))
    graph = torch.cuda.CUDAGraph()
    through_jit.clear()
    with torch.cuda.graph(graph):  # On a stream of its own, where a stray launch is an error.
        out = ff.rms_norm(x, (128,))
    assert not through_jit
    x.copy_(randn(4, 128))
    graph.replay()
    assert torch.equal(out, ff.rms_norm(x, (128,)))


@contextlib.contextmanager
def launch_hook(heard):
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(heard.append)
    try:
        yield
    finally:
        hooks.remove(heard.append)


def test_triton_s_launch_hooks_hear_planned_calls():
    x, heard = randn(4, 128), []
    for _ in range(3):
        ff.rms_norm(x, (128,))
    with launch_hook(heard):
        for _ in range(3):
            ff.rms_norm(x, (128,))
    assert len(heard) == 3


def test_an_unknown_triton_takes_the_public_path(monkeypatch, through_jit):
    monkeypatch.setattr(triton_compat.triton, "__version__", "9.0.0")
    x = randn(4, 128)
    results = [ff.rms_norm(x, (128,)) for _ in range(4)]
    assert through_jit == ["norm_forward"] * 4
    assert torch.equal(results[0], results[-1])
