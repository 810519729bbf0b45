"""The simulated GPU reports the faults that docs/testing.md says it does."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from fusedformer.kernels.runtime.language import tl, triton
from tests.support import simulator

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@triton.jit
def copy(source, target, offset, count: tl.constexpr):
    lanes = tl.arange(0, count)
    tl.store(target + lanes, tl.load(source + offset + lanes))


@triton.jit
def reverse_in_place(x, count: tl.constexpr, with_barrier: tl.constexpr):
    lanes = tl.arange(0, count)
    values = tl.load(x + count - 1 - lanes)
    if with_barrier:
        tl.debug_barrier()
    tl.store(x + lanes, values)


@triton.jit
def reverse_bits(x, count):
    for _ in range(count):
        value = tl.inline_asm_elementwise(
            "brev.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1
        )
        tl.store(x, value)


def counting(count):
    return torch.arange(count, dtype=torch.float32, device="cuda")


def test_an_access_one_element_past_a_tensor_names_its_source_line():
    source, target = counting(130), counting(128)
    copy[(1,)](source, target, 2, count=128)
    assert torch.equal(target, source[2:])
    with pytest.raises(RuntimeError, match=r"out of bounds.*test_simulator.py:\d+ `ld.global"):
        copy[(1,)](source, target, 3, count=128)


def test_warps_race_without_a_barrier():
    x = counting(128)
    reverse_in_place[(1,)](x, count=128, with_barrier=True)
    assert torch.equal(x, counting(128).flip(0))
    with pytest.raises(RuntimeError, match="global race"):
        reverse_in_place[(1,)](x, count=128, with_barrier=False)


def test_an_unknown_instruction_is_a_fault_only_if_it_runs():
    x = torch.ones(1, dtype=torch.int32, device="cuda")
    reverse_bits[(1,)](x, 0)
    with pytest.raises(RuntimeError, match=r"not simulated.*brev"):
        reverse_bits[(1,)](x, 2)


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(RuntimeError, match="invalid launch"):
        copy[(1, 65536)](counting(128), counting(128), 2, count=128)


def test_a_graph_replays_triton_and_aten_on_new_values_and_counts_both():
    source, target, graph = counting(130), counting(128), torch.cuda.CUDAGraph()
    copy[(1,)](source, target, 2, count=128)
    with torch.cuda.graph(graph):
        copy[(1,)](source, target, 2, count=128)
        doubled = 2 * target
    source.fill_(3)
    before = simulator.launch_count()
    graph.replay()
    assert simulator.launch_count() - before >= 2
    assert doubled.tolist() == [6] * 128


def test_a_replay_draws_what_eager_code_would():
    def draw():
        return torch.stack([torch.rand(4, device="cuda"), torch.rand(4, device="cuda")])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = draw()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    assert torch.equal(replayed, draw())
    assert not torch.equal(*replayed)


def test_a_graph_whose_argument_was_freed_fails():
    source, target = torch.zeros(12 << 20, device="cuda"), counting(128)
    graph = torch.cuda.CUDAGraph()
    copy[(1,)](source, target, 2, count=128)
    with torch.cuda.graph(graph):
        copy[(1,)](source, target, 2, count=128)
    del source
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="launch failure"):
        graph.replay()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["efficient", "flash"])
def test_the_twins_of_fused_attention_agree_with_the_cpu(dtype):
    inputs = [torch.randn(2, 2, 9, 16).to(dtype) for _ in range(3)]
    results = []
    for place in (torch.Tensor.double, torch.Tensor.cuda):
        leaves = [place(x).requires_grad_() for x in inputs]
        out = F.scaled_dot_product_attention(*leaves, is_causal=True)
        gradients = torch.autograd.grad(out, leaves, place(inputs[0]))
        results.append([x.cpu().to(dtype) for x in (out, *gradients)])
    torch.testing.assert_close(*results)


def python_elsewhere(script, folder, **environment):
    command = [sys.executable, "-c", script]
    options = {"cwd": folder, "env": os.environ | environment, "text": True}
    return subprocess.run(command, capture_output=True, check=False, **options)


def test_a_lazy_conjugate_keeps_its_sign():
    x = torch.randn(5, dtype=torch.complex64)
    on_gpu = x.cuda()
    torch.testing.assert_close((on_gpu * on_gpu.conj()).cpu(), x * x.conj())


def test_a_child_process_has_the_device_the_checkout_and_the_capture_rules(tmp_path):
    script = """
import torch, fusedformer
x = torch.ones(2, device="cuda")
print(torch.cuda.get_device_name(), x.sum().item())
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    x.sum().item()
"""
    child = python_elsewhere(script, tmp_path)
    assert child.stdout.split()[::2] == ["Simulated", "2.0"]
    assert child.returncode != 0
    assert "not permitted when stream is capturing" in child.stderr
