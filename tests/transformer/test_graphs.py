"""Capturing and replaying CUDA graphs."""

import gc

import pytest
import torch

from fusedformer.transformer.graphs import Graphed, bucket

CUDA = torch.device("cuda")
POOLED_STREAMS = 32


def captured(function, *inputs):
    graphed = Graphed(function, CUDA)
    for _ in range(2):
        graphed(*inputs)
    assert graphed.captures == 1
    return graphed


def square(x):
    return x @ x


@pytest.mark.gpu
def test_shapes_past_the_limit_run_without_a_graph():
    multiply = Graphed(lambda x, factor: x * factor, CUDA, limit=2)
    for _ in range(3):
        for size, factor in ((1, 2), (1, 3), (2, 2), (3, 2)):
            x = torch.randn(size)
            assert torch.equal(multiply(x, factor).cpu(), x * factor)
    assert multiply.captures == 2


@pytest.mark.gpu
def test_a_graph_outlives_others_that_were_captured_on_its_stream():
    x = torch.randn(8, 8, device=CUDA)
    survivor = captured(square, x)
    for _ in range(POOLED_STREAMS):
        captured(square, x)
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(survivor(x), square(x))


@pytest.mark.gpu
@pytest.mark.parametrize("mistake", [lambda x: x.sum().item(), lambda x: 1 / 0])
def test_a_failed_capture_leaves_the_process_as_it_was(mistake):
    mistakes = []

    def noisy(x):
        y = square(x) + torch.rand_like(x)
        if mistakes:
            mistakes.pop()(y)
        return y

    small, large = torch.eye(4, device=CUDA), torch.eye(8, device=CUDA)
    graphed = captured(noisy, small)
    graphed(large)
    stream, state = torch.cuda.current_stream(), torch.cuda.get_rng_state()
    expected = torch.rand(5, device=CUDA)
    torch.cuda.set_rng_state(state)

    mistakes.append(mistake)
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        graphed(large)
    assert torch.cuda.current_stream() == stream
    assert torch.equal(torch.rand(5, device=CUDA), expected)

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 26, dtype=torch.uint8, device=CUDA)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    for x in (small, large, small, large):
        assert torch.equal(graphed(x).floor(), x)
    assert graphed.captures == 2


def test_a_cpu_runs_every_call_without_a_graph():
    graphed = Graphed(square, torch.device("cpu"))
    for x in torch.randn(3, 4, 4):
        assert torch.equal(graphed(x), square(x))
    assert graphed.captures == 0


def test_buckets_are_few_and_waste_little():
    sizes = range(4096, 8192)
    assert len({bucket(size) for size in sizes}) == 9
    assert all(size <= bucket(size) <= 1.125 * size for size in sizes)
