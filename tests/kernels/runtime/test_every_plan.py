"""Every op, through changing sizes, strides and alignments: a plan does what the host code does."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.runtime import triton_compat
from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.plans.cache import PlanCache
from fusedformer.kernels.runtime.plans.values import map_leaves
from fusedformer.kernels.runtime.torch_compat import tree_leaves
from tests.kernels.runtime.calls import CALLS, CALLS_WITH_OPTIONS, Draw

LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 255, 600]  # Around the edges of tiles.


def results(call, inputs, training):
    """The outputs and gradients, and the next random number."""
    torch.manual_seed(1)
    leaves = {id(x): x.detach().requires_grad_(training) for x in inputs}
    outputs = list(tree_leaves(call(*(leaves[id(x)] for x in inputs))))
    if outputs[0].requires_grad:
        gradients = [y.detach() for y in outputs]
        outputs += torch.autograd.grad(outputs, list(leaves.values()), gradients)
    return [*outputs, torch.rand(1, device=inputs[0].device)]


@pytest.fixture
def misses(monkeypatch):
    """Grows by the name of each planned function that finds no plan for a call."""
    names, miss = [], PlanCache.miss

    def counted(cache, args, kwargs):
        names.append(cache.function.__name__)
        return miss(cache, args, kwargs)

    monkeypatch.setattr(PlanCache, "miss", counted)
    return names


def assert_planned_alike(make_call, observe, misses, draws):
    """Repeat each drawn call until it is replayed whole. What is observed must never change."""
    for step, draw in enumerate(draws):
        call, *inputs = make_call(draw)
        training = step % 3 > 0
        with without_plans():
            expected = observe(call, inputs, training)
        for _ in range(6):
            misses.clear()
            assert observe(call, inputs, training) == expected
            if not misses:
                break
        assert not misses


def layout(leaf):
    """All that a kernel or a caller gets, but for addresses and values."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad, leaf.data_ptr() % 16
    return type(leaf), getattr(leaf, "value", leaf)


class LaunchLog(list):
    """Stands in for Triton's JIT, and runs nothing."""

    def __init__(self, monkeypatch):
        for module in ("launch", "plans.launches"):
            monkeypatch.setattr(f"fusedformer.kernels.runtime.{module}.run_launch", self.run)

    def run(self, launch, device):
        self.append((launch.name, launch.grid, map_leaves(layout, launch.args), launch.options))

    def observe(self, *call):
        self.clear()
        return map_leaves(layout, results(*call)), list(self)


class LauncherLog(LaunchLog):
    """Stands in for the C launcher too. Triton itself says which compiled kernel a launch needs."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        monkeypatch.setattr(triton_compat, "raw_launcher", self.launcher)

    def run(self, launch, device):
        binder = launch.kernel.device_caches[device.index][-1]
        arguments, *specialisation = binder(*launch.args, **launch.options)
        pairs = zip(launch.kernel.params, arguments.values(), strict=True)
        values = [None if parameter.is_constexpr else value for parameter, value in pairs]
        compiled = (launch.kernel, repr(specialisation))
        stream = torch.cuda.current_stream().cuda_stream
        self.start(compiled, *(*launch.grid, 1, 1)[:3], stream, *values)
        return compiled

    def launcher(self, compiled):
        return triton_compat.RawLauncher(compiled, partial(self.start, compiled), (), False)

    def start(self, compiled, x, y, z, stream, *arguments):
        pairs = zip(compiled[0].params, arguments, strict=True)
        read = [value for parameter, value in pairs if not parameter.is_constexpr]
        self.append((compiled, x, y, z, stream, map_leaves(self.as_read, read)))

    def as_read(self, leaf):
        if triton_compat.is_descriptor(leaf):
            return self.as_read(leaf.base), list(leaf.shape), list(leaf.strides)
        leaf = leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf
        if not isinstance(leaf, int | float):
            return None
        return leaf % 512 if leaf > 2**32 else leaf  # The allocator's blocks are aligned to 512.


@pytest.mark.parametrize("name", CALLS)
def test_the_same_launches_with_the_same_arguments(name, misses, monkeypatch):
    log = LaunchLog(monkeypatch)
    with ff.interpret():
        draws = (Draw(seed, "cpu", LENGTHS) for seed in range(18))
        assert_planned_alike(CALLS[name], log.observe, misses, draws)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_launcher_gets_what_the_jit_would_give_it(name, misses, monkeypatch):
    log = LauncherLog(monkeypatch)
    draws = (Draw(seed, "cuda", LENGTHS) for seed in range(18))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_planned_alike(CALLS[name], log.observe, misses, draws)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "mask", "dropout", "lse", "joined qkv"])
def test_the_hopper_kernels_too(name, misses, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    log, kernels = LauncherLog(monkeypatch), set()

    def observe(*call):
        seen = log.observe(*call)
        kernels.update(compiled[0].__name__ for compiled, *_ in log)
        return seen

    lengths = [128, 129, 192, 255, 256, 600]
    draws = (Draw(seed, "cuda", lengths, width=64, dtype=torch.bfloat16) for seed in range(18))
    with tiles.forced(family="hopper"):
        assert_planned_alike(CALLS[name], observe, misses, draws)
    assert {"attention_hopper_forward", "attention_hopper_backward"} <= kernels


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("style", range(12))
@pytest.mark.parametrize("name", CALLS_WITH_OPTIONS)
def test_options_together(name, style, misses, monkeypatch):
    log = LauncherLog(monkeypatch)
    dtype = (torch.float32, torch.bfloat16, torch.float16)[style % 3]
    draws = (Draw(seed, "cuda", [0, *LENGTHS], style, 64, dtype) for seed in range(12))
    with torch.autocast("cuda", torch.bfloat16, enabled=style % 4 == 3):
        assert_planned_alike(CALLS_WITH_OPTIONS[name], log.observe, misses, draws)


def bits(*call):
    return [x.detach().cpu().numpy().tobytes() for x in results(*call)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits(name, device, misses):
    draws = (Draw(seed, device, [1, 15, 16, 17, 33]) for seed in range(8))
    assert_planned_alike(CALLS[name], bits, misses, draws)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["add_norm", "normed rope", "swiglu", "GQA decode"])
def test_the_same_bits_from_triton_s_launcher(name, misses):
    draws = (Draw(seed, "cuda", [1, 16, 17]) for seed in range(6))
    assert_planned_alike(CALLS[name], bits, misses, draws)


def in_a_graph(call, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call(*inputs)
    torch.manual_seed(1)
    graph.replay()
    return outputs


def on_another_thread_and_stream(call, inputs):
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            return call(*inputs)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(work).result()
    torch.cuda.synchronize()
    return outputs


@pytest.mark.gpu
@pytest.mark.parametrize("run", [in_a_graph, on_another_thread_and_stream])
@pytest.mark.parametrize("name", ["add_norm", "swiglu"])
def test_a_plan_runs_where_it_was_not_recorded(name, run, misses):
    call, *inputs = CALLS[name](Draw(0, "cuda", [17]))
    for _ in range(3):
        torch.manual_seed(1)
        expected = call(*inputs)
    misses.clear()
    torch.manual_seed(1)
    torch.testing.assert_close(run(call, inputs), expected, rtol=0, atol=0)
    assert not misses


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_modes_take_turns(name, misses, monkeypatch):
    """Inference mode, autocast and checkpointing, each after the others have left their plans."""
    log = LaunchLog(monkeypatch)

    def observe(call, inputs, _):
        with torch.inference_mode():
            seen = [log.observe(call, inputs, False)]
        with torch.autocast("cpu", torch.bfloat16):
            seen.append(log.observe(call, inputs, True))
        return [*seen, log.observe(partial(checkpoint, call, use_reentrant=False), inputs, True)]

    with ff.interpret():
        draws = (Draw(seed, "cpu", [15, 16]) for seed in range(3))
        assert_planned_alike(CALLS[name], observe, misses, draws)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"paged"}))
def test_a_result_may_be_changed_in_place(name, monkeypatch):
    LaunchLog(monkeypatch)
    call, *inputs = CALLS[name](Draw(0, "cpu", [16]))
    with ff.interpret():
        for _ in range(3):
            out = tree_leaves(call(*(x.requires_grad_() for x in inputs)))[0]
            assert out.mul_(2).requires_grad
