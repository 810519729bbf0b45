"""What every row op must do: layouts, autograd's corners, tracing, dropout and the GPU's rules."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch._functorch import config as aot_config
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer import interpret
from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.activation.gated import gated
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from tests.kernels.rows.support import LAYOUTS, lay_out, leaf

WIDTH = 8


class Op(NamedTuple):
    """`call(x, *parameters)` for `x` of `[batch, heads, length, WIDTH]` returns one tensor."""

    call: Callable
    parameters: list[tuple[int, ...]]
    kernel: str

    def operands(self, device, shape=(2, 2, 3)):
        return [leaf(device, *size) for size in ((*shape, WIDTH), *self.parameters)]


def labels(x):
    return torch.arange(x.shape[2], device=x.device).expand(x.shape[:3]) % 5


def angles(x, pairs=3):
    positions = torch.arange(x.shape[2], device=x.device)
    turns = positions[:, None] * torch.arange(1, pairs + 1, device=x.device)
    return turns.cos(), turns.sin()


def add_norm(x, weight, bias, x_bias, dropout_p=0.0):
    out, h = ff.add_norm(x, x.flip(2), weight, bias, x_bias=x_bias, dropout_p=dropout_p)
    return out * h


def rope_qk(x):
    q, k = ff.rope_qk(x, x[:, :1], *angles(x), interleaved=True, positions=labels(x)[:, 0] // 2)
    return q * k


def normed_rope(x, q_weight, k_weight):
    q, k = rms_norm_rope_qk(x, x[:, :1], q_weight, k_weight, *angles(x, 4), weight_offset=1.0)
    return q * k


VECTOR, PROJECTION = (WIDTH,), [(5, WIDTH), (5,)]
OPS = {
    "layer_norm": Op(lambda x, *p: ff.layer_norm(x, WIDTH, *p), [VECTOR] * 2, "norm_forward"),
    "unbiased_std": Op(lambda x: ff.layer_norm(x, WIDTH, unbiased_std=True), [], "norm_forward"),
    "rms_norm": Op(
        lambda x, w: ff.rms_norm(x, WIDTH, w, weight_offset=1), [VECTOR], "norm_forward"
    ),
    "add_norm": Op(add_norm, [VECTOR] * 3, "norm_forward"),
    "rope": Op(lambda x: ff.rope(x, *angles(x)), [], "rope"),
    "rope_qk": Op(rope_qk, [], "rope"),
    "normed_rope": Op(normed_rope, [VECTOR] * 2, "norm_rope_forward"),
    "learned_rope": Op(lambda x, cos, sin: ff.rope(x, cos, sin), [(40, 4)] * 2, "rope"),
    "activation": Op(bias_relu_dropout, [VECTOR], "activation_forward"),
    "swiglu": Op(lambda x, up: ff.swiglu(x, up.expand(x.shape)), [VECTOR], "gated_activation"),
    "gated": Op(lambda x: gated(x, None, "gelu"), [], "gated_activation"),
    "cross_entropy": Op(
        lambda x, w, b: ff.linear_cross_entropy(x, w, labels(x), b, reduction="sum"),
        PROJECTION,
        "softmax_loss",
    ),
    "kl_per_token": Op(
        lambda x, w, b: ff.linear_smoothed_kl(
            x, w, labels(x), b, padding_idx=0, smoothing=0.1, reduction="none"
        ),
        PROJECTION,
        "softmax_loss",
    ),
}
DROPPING = {
    "add_norm": OPS["add_norm"]._replace(call=partial(add_norm, dropout_p=0.4)),
    "activation": OPS["activation"]._replace(call=partial(bias_relu_dropout, dropout_p=0.4)),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
with_dropout = pytest.mark.parametrize("op", DROPPING.values(), ids=DROPPING)
close = partial(assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _kernel_ran(request, launches):
    yield
    op = getattr(request.node, "callspec", None) and request.node.callspec.params.get("op")
    if op and request.node.originalname != "test_empty":
        assert op.kernel in {launch.name for launch in launches}


def results(call, operands, incoming=None):
    """The output and every gradient."""
    out = call(*operands)
    if incoming is None:
        incoming = torch.arange(out.numel(), device=out.device).cos().view(out.shape)
    return out, *torch.autograd.grad(out, operands, incoming.to(out.dtype))


def close_for_their_size(found, expected, share=1e-4):
    """Long sums cancel, so each tensor's error is measured against its largest element."""
    for actual, exact in zip(found, expected, strict=True):
        assert_close(actual, exact, rtol=0, atol=share * exact.abs().max().item())


def exactly(run, operands):
    """`run` on the PyTorch path in float64, rounded back."""
    with interpret(False):
        found = run([x.detach().cpu().double().requires_grad_() for x in operands])
    return [x.to(operands[0]) for x in found]


@pytest.mark.parametrize("name", OPS)
def test_forward_mode_tangents_come_from_the_formula(device, name):
    call, operands = OPS[name].call, tuple(OPS[name].operands(device))
    directions = [torch.randn_like(x) for x in operands]
    with pytest.warns(ff.FallbackWarning, match="forward-mode"), forward_ad.dual_level():
        out = call(*map(forward_ad.make_dual, operands, directions))
        tangent = forward_ad.unpack_dual(out).tangent
    incoming = torch.randn_like(tangent)
    _, *gradients = results(call, operands, incoming)
    along = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    close((tangent * incoming).sum(), along)


@every_op
def test_any_layout(device, poison, op):
    operands = op.operands(device)
    for layout in LAYOUTS:
        moved = [lay_out(x.detach(), layout).requires_grad_() for x in operands]
        close(list(results(op.call, moved)), exactly(partial(results, op.call), moved))


@every_op
def test_strided_incoming_gradients_and_nothing_is_overwritten(device, op):
    operands = op.operands(device)
    shape = op.call(*operands).shape
    transposed = torch.randn(shape[::-1], device=device).permute([*range(len(shape))][::-1])
    for incoming in (torch.ones((), device=device).expand(shape), transposed):
        given = [*operands, incoming.contiguous()]
        before = [x.detach().clone() for x in given]
        close(results(op.call, operands, incoming), results(op.call, operands, given[-1]))
        assert all(map(torch.equal, given, before))


@every_op
@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_int32(device, op, axis):
    shape = [1, 1, 3, WIDTH] if axis > 1 else [3 - 2 * axis, 1 + 2 * axis, 1, WIDTH]
    compact = [x.detach().half().requires_grad_() for x in op.operands(device, shape[:3])]
    strides = [WIDTH, WIDTH, WIDTH, 1] if axis < 3 else [1, 1, 1, 0]
    strides[axis] = 2**30 if axis < 3 else 2**31 // (WIDTH - 1) + 1
    if axis == 3 and op.kernel == "softmax_loss":
        strides[2] = 2  # BLAS has 32-bit strides; this makes PyTorch copy instead.
    # Untouched pages cost no memory.
    room = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    far = room.as_strided(shape, strides).copy_(compact[0].detach()).requires_grad_()
    found, expected = results(op.call, [far, *compact[1:]]), results(op.call, compact)
    assert_close(found, expected, rtol=2e-3, atol=2e-3)


@every_op
def test_grids_stay_on_the_long_axis_and_nothing_syncs(op):
    for shape in ((65536, 2, 3), (2, 65537, 3)):
        with dry_run() as launches:
            results(op.call, op.operands("meta", shape))
        assert all(size <= 65535 for launch in launches for size in launch.grid[1:])


@every_op
@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 2, 0)])
def test_empty(device, poison, op, shape):
    operands = op.operands(device, shape)
    found = results(op.call, operands)
    close(list(found), exactly(partial(results, op.call), operands))
    assert not any(x.any() for x in found)


def second_derivatives(call, operands):
    total = call(*operands).sin().sum() + sum((x**3).sum() for x in operands)
    first = torch.autograd.grad(total, operands, create_graph=True)
    return *first, *torch.autograd.grad(sum(g.square().sum() for g in first), operands)


@every_op
def test_second_derivatives(device, op):
    operands = op.operands(device)
    expected = exactly(partial(second_derivatives, op.call), operands)
    close_for_their_size(second_derivatives(op.call, operands), expected)


@with_dropout
def test_second_derivatives_use_the_forward_mask(device, op, monkeypatch):
    operands = op.operands(device)
    torch.manual_seed(3)
    factors = bias_relu_dropout(torch.ones_like(operands[0]), None, 0.4).cpu()
    torch.manual_seed(3)
    found = second_derivatives(op.call, operands)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p: x * factors)
    expected = exactly(partial(second_derivatives, op.call), operands)
    close_for_their_size(found, expected)


@every_op
def test_inference_mode(device, op):
    operands = op.operands(device)
    with torch.inference_mode():
        out = op.call(*operands)
    assert torch.equal(out, op.call(*operands))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "add_norm" else pytest.mark.slow) for n in OPS]
)
def test_one_graph_serves_every_length(device, fresh_compiler, name):
    op = OPS[name]
    compiled = torch.compile(op.call, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((9, "default"), (17, "fail_on_recompile")):
        x, *parameters = op.operands(device, (2, length, 3))
        operands = [x.detach().transpose(1, 2).requires_grad_(), *parameters]
        with torch.compiler.set_stance(stance):
            found, expected = results(compiled, operands), results(op.call, operands)
        close(found, expected)
        assert found[0].stride() == expected[0].stride()


def test_compiled_under_autocast(device, fresh_compiler, launches):
    def block(x, weight, bias):
        with torch.autocast(device.type, torch.bfloat16):
            branch = bias_relu_dropout(x.bfloat16(), weight[0])
            out, _ = ff.add_norm(branch, x, weight[1], out_dtype=torch.bfloat16)
            return OPS["cross_entropy"].call(out, weight, bias)

    operands = OPS["cross_entropy"].operands(device)
    found = results(torch.compile(block, backend="aot_eager", fullgraph=True), operands)
    assert {"norm_backward", "softmax_loss"} <= {launch.name for launch in launches}
    close(found, results(block, operands))


@pytest.mark.slow
def test_the_pytorch_path_compiles_too(fresh_compiler):
    def chain(x, weight, bias):
        x = rope_qk(add_norm(x, weight[0], weight[1], weight[2]))
        return OPS["kl_per_token"].call(bias_relu_dropout(x, None), weight, bias)

    operands = OPS["kl_per_token"].operands("cpu")
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
    close(results(compiled, operands), results(chain, operands))


@pytest.mark.slow
def test_inductor(device, fresh_compiler, launches):
    def chain(x, weight, bias):
        x = rope_qk(add_norm(x, weight[0], weight[1], weight[2]).transpose(1, 2))
        x = ff.rms_norm(bias_relu_dropout(x, weight[3]), WIDTH)
        return OPS["cross_entropy"].call(x, weight, bias)

    operands = OPS["cross_entropy"].operands(device)
    found = results(torch.compile(chain, fullgraph=True), operands)
    assert {"norm_backward", "rope", "softmax_loss"} <= {launch.name for launch in launches}
    close(found, results(chain, operands))


class Calls(TorchDispatchMode):
    """Collects the calls of our registered ops."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusedformer":
            self.seen[function] = args
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "op", [*OPS.values(), *DROPPING.values()], ids=[*OPS, "dropping_norm", "dropping_activation"]
)
def test_opcheck(device, monkeypatch, op):
    x, *parameters = op.operands(device)
    with monkeypatch.context() as patch, Calls() as calls:
        for module in ("runtime.op", "loss.autograd"):
            patch.setattr(f"fusedformer.kernels.{module}.is_traced", lambda *_: True)
        results(op.call, [lay_out(x.detach(), "packed").requires_grad_(), *parameters])
    assert calls.seen
    for function, args in calls.seen.items():
        args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        torch.library.opcheck(function, args, test_utils=("test_schema", "test_faketensor"))


@with_dropout
def test_dropout_is_fresh_and_follows_the_seed(device, op):
    operands = op.operands(device)
    torch.manual_seed(1)
    first, second = op.call(*operands), op.call(*operands)
    torch.manual_seed(1)
    assert torch.equal(op.call(*operands), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
@pytest.mark.usefixtures("triton_ran")
def test_dropout_has_the_right_rate_and_no_pattern(device, p):
    ones = torch.ones(2, 128, 256, device=device)
    for out in (ff.add_norm(ones, 0 * ones, dropout_p=p)[1], bias_relu_dropout(ones, None, p)):
        keep = (out != 0).flatten(0, 1).double()
        spread = math.sqrt(p * (1 - p))
        assert abs(keep.mean() - (1 - p)) <= 4 * spread / 256
        assert_close(out.max().item(), 1 / (1 - p) if p < 1 else 0.0, rtol=1e-6, atol=0)
        # Independent draws give a top singular value of 2 * sqrt(256) standard deviations.
        assert torch.linalg.matrix_norm(keep - (1 - p), 2) <= 1.15 * 32 * spread


@with_dropout
@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "compiled"])
def test_checkpointing_replays_the_mask(device, fresh_compiler, op, mode):
    def twice(x, *parameters):
        return op.call(op.call(x, *parameters), *parameters)

    def run(call):
        torch.manual_seed(1)
        operands = op.operands(device)
        out = call(*operands)
        out.sin().sum().backward()
        return out, *(x.grad for x in operands)

    saving = partial(checkpoint, twice, use_reentrant=mode == "reentrant")
    if mode == "compiled":
        saving = torch.compile(saving, backend="aot_eager", fullgraph=True)
    # On CUDA this would give each compiled draw a generator of its own, and so other masks.
    with aot_config.patch(graphsafe_rng_functionalization=False):
        close(run(saving), run(twice))


@every_op
def test_checkpointing(device, op):
    operands = op.operands(device)
    saving = partial(checkpoint, op.call, use_reentrant=False)
    close(results(saving, operands), results(op.call, operands))


def large_operands(op, device):
    return op.operands(device, (64, 32, 33))


@pytest.mark.gpu
@every_op
@pytest.mark.hardware
def test_a_batch_above_65535(device, op):
    operands = op.operands(device, (65537, 1, 2))
    expected = exactly(partial(results, op.call), operands)
    close_for_their_size(results(op.call, operands), expected, 1e-3)


@pytest.mark.gpu
@every_op
@pytest.mark.hardware
def test_runs_repeat_bit_for_bit(device, op):
    operands = large_operands(op, device)
    first = results(op.call, operands)
    for _ in range(100):
        assert all(map(torch.equal, results(op.call, operands), first))


def capture(op, operands):
    """A CUDA graph of forward and backward, warmed up on a side stream, and its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(op.call, operands)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = [x.detach() for x in results(op.call, operands)]
    return graph, captured


@pytest.mark.gpu
@every_op
def test_graph_replay_with_new_inputs(device, op):
    operands = large_operands(op, device)
    graph, captured = capture(op, operands)
    for x in operands:
        x.detach().normal_()
    graph.replay()
    close(captured, list(results(op.call, operands)))


@pytest.mark.gpu
@with_dropout
def test_each_replay_draws_a_new_mask(device, op):
    operands = op.operands(device)
    graph, (out, *_) = capture(op, operands)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@every_op
def test_a_device_that_is_not_the_current_one(op):
    operands = op.operands("cuda:1")
    close(list(results(op.call, operands)), exactly(partial(results, op.call), operands))
