"""Attention inside PyTorch's machinery: autocast, compile, checkpoints, second derivatives."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels.attention.launch_block_mask import pack_mask
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.common.dropout import draw_keys
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.reference import attention as reference
from tests.kernels.attention.harness import (
    boundaries,
    next_dropout_factors,
    packed_qkv,
    qkv,
    tables,
    visible_keys,
)

pytestmark = pytest.mark.usefixtures("triton_ran")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_autocast_lowers_mixed_inputs(device):
    q, k, v = qkv(device, (1, 2, 9, 16))
    with torch.autocast(device.type, torch.bfloat16):
        out = ff.attention(q, k, v.bfloat16(), causal=True)
    assert torch.equal(out, ff.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_dropout_draws_afresh_and_follows_the_seed(device):
    def mask():
        return visible_keys(device, 40, 40, dropout_p=0.5)

    first, second = mask(), mask()
    torch.manual_seed(0)
    assert torch.equal(mask(), first) and not torch.equal(first, second)
    assert 0.45 < first.float().mean() < 0.55


def test_dropout_differs_by_head_and_sample(device):
    x = torch.randn(1, 1, 20, 16, device=device).expand(2, 2, -1, -1)
    assert len(ff.attention(x, x, x, dropout_p=0.5).flatten(0, 1).unique(dim=0)) == 4


def test_dropout_of_one_gives_zeros(device):
    inputs = qkv(device, (1, 2, 20, 16))
    out = ff.attention(*inputs, dropout_p=1.0)
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("mode", ["reentrant", "plain", "compiled"])
def test_checkpointing_keeps_the_dropout_mask(device, mode):
    def attend(x):
        return ff.attention(x, x, x, dropout_p=0.4)

    def checkpointed(x):
        return checkpoint(attend, x, use_reentrant=mode == "reentrant")

    def gradient(function):
        torch.manual_seed(1)
        x = torch.randn(1, 2, 12, 16, device=device, requires_grad=True)
        function(x).square().sum().backward()
        return x.grad

    if mode == "compiled":
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradient(checkpointed), gradient(attend))


def _everything(q, k, v, bias, mask, rope):
    out, lse = ff.attention_with_lse(q, k, v, bias=bias, mask=mask, rope=rope, window=(5, 0))
    return out * lse[..., None] + ff.scaled_dot_product_attention(q, q, q, is_causal=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_all_lengths(device, backend):
    from torch._dynamo.utils import counters

    counters.clear()
    compiled = torch.compile(_everything, fullgraph=True, dynamic=True, backend=backend)
    for length in (9, 17, 140):
        inputs = [x.transpose(1, 2) for x in qkv(device, (1, length, 2, 16), 2, dtype=torch.half)]
        inputs.append(torch.randn(length, length, device=device, requires_grad=True))
        fixed = (torch.rand(length, device=device) > -1, tables(device, 150, 16))
        outs = [function(*inputs, *fixed) for function in (compiled, _everything)]
        assert outs[0].stride() == outs[1].stride()
        torch.testing.assert_close(*outs, rtol=2e-3, atol=2e-3)
        gradients = [torch.autograd.grad(out.sum(), inputs[1:]) for out in outs]
        torch.testing.assert_close(*gradients, rtol=2e-3, atol=2e-3)
    assert counters["stats"]["unique_graphs"] == 1


def test_packed_attention_compiles_with_fresh_dropout_per_call(device):
    def twice(q, k, v, ends):
        return [
            ff.varlen_attention(q, k, v, ends, ends, 6, 6, causal=True, dropout_p=0.5) for _ in "ab"
        ]

    inputs = (*packed_qkv(device, 9, 9), boundaries(device, [3, 6]))
    outs = torch.compile(twice, fullgraph=True, backend="aot_eager")(*inputs)
    torch.manual_seed(0)
    packed_qkv(device, 9, 9)
    torch.testing.assert_close(outs, twice(*inputs))
    assert not torch.equal(*outs)


def test_opcheck(device):
    q, k, v = qkv(device, (1, 2, 5, 16))
    mask = torch.rand(1, 1, 5, 5, device=device) > 0.2
    block_mask, bits = pack_mask(mask)
    problem = Problem(
        q,
        k,
        v,
        bias=torch.randn(1, 2, 1, 5, device=device, requires_grad=True),
        sinks=torch.randn(2, device=device, requires_grad=True),
        mask_bits=bits,
        block_mask=block_mask,
        dropout_keys=draw_keys(10, 5, device),
        dropout_p=0.2,
        window_right=0,
    )
    torch.library.opcheck(torch.ops.fusedformer.attention, tuple(problem))
    torch.library.opcheck(torch.ops.fusedformer.attention_block_mask, (mask, False))


def _second_derivatives(function, inputs):
    loss = (function(*inputs).square() + inputs[0] ** 3).sum()
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


@pytest.mark.parametrize("kind", ["options", "shared input", "packed"])
def test_second_derivatives(device, kind):
    options = {"causal": True, "rope": tables(device, 7, 16)}
    ends = boundaries(device, [3, 4])

    def attend(source, *inputs, **more):
        if kind == "packed":
            return source.varlen_attention(*inputs, ends, ends, 4, 4, **options)
        if kind == "shared input":
            return source.attention(*inputs * 3, **options)
        return source.attention(*inputs[:3], bias=inputs[3], dropout_p=0.3, **options, **more)

    inputs = {
        "packed": packed_qkv(device, 7, 7),
        "shared input": qkv(device, (1, 2, 7, 16))[:1],
        "options": [*qkv(device, (1, 2, 7, 16)), torch.randn(7, 7, device=device).requires_grad_()],
    }[kind]
    factors = next_dropout_factors(device, torch.Size((1, 2, 7)), 7, 0.3)
    found = _second_derivatives(lambda *x: attend(ff, *x), inputs)
    doubles = [x.double() for x in inputs]
    exact = _second_derivatives(lambda *x: attend(reference, *x, dropout_factors=factors), doubles)
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.bytes = max([self.bytes, *sizes])
        return result


def test_memory_is_linear_and_the_host_never_waits():
    """Meta tensors have no values, so reading one raises."""
    length = 65536
    inputs = [torch.empty(2, 8, length, 64, device="meta", requires_grad=True) for _ in range(3)]
    per_sample = torch.empty(2, dtype=torch.long, device="meta")
    options = {
        "mask": torch.empty(2, 1, 1, length, dtype=torch.bool, device="meta").expand(
            -1, 8, length, -1
        ),
        "bias": torch.empty(8, 1, length, device="meta", requires_grad=True),
        "sinks": torch.empty(8, device="meta", requires_grad=True),
        "alibi_slopes": torch.empty(8, device="meta"),
        "rope": tables("meta", length, 64),
        "kv_lengths": per_sample,
        "q_offset": per_sample,
    }
    with dry_run(), LargestTensor() as largest:
        ff.attention(*inputs, causal=True, dropout_p=0.1, softcap=30.0, **options).sum().backward()
        ff.attention(inputs[0][:, :, :1], *inputs[1:], kv_lengths=per_sample)
        packed = [x[0].transpose(0, 1) for x in inputs]
        ff.varlen_attention(*packed, per_sample, per_sample, length, length).sum().backward()
    assert largest.bytes == 1.5 * inputs[0].nbytes  # An fp32 operand as three of bfloat16.


@pytest.mark.gpu
def test_one_cuda_graph_serves_every_decoding_step(device):
    q, k, v = (x.detach() for x in qkv(device, (2, 8, 1, 64), 4096, kv_heads=2))
    lengths = torch.tensor([1, 1], device=device)

    def step(dropout_p=0.0):
        options = {"kv_lengths": lengths, "q_offset": lengths - 1, "dropout_p": dropout_p}
        return ff.attention(q, k, v, causal=True, **options)

    step(), step(0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, dropped = step(), step(0.5)
    for length in (5, 1000, 4096):
        lengths.fill_(length), q.normal_()
        graph.replay()
        assert torch.equal(out, step())
    before = dropped.clone()
    graph.replay()
    assert not torch.equal(dropped, before)


@pytest.mark.gpu
def test_side_streams_and_other_gpus(device):
    inputs = [x.detach() for x in qkv(device, (2, 4, 700, 64))]
    expected = ff.attention(*inputs, causal=True)
    for index in range(min(torch.cuda.device_count(), 2)):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream(index)), torch.cuda.device(0):
            out = ff.attention(*(x.to(index) * 1 for x in inputs), causal=True)
        stream.synchronize()
        torch.testing.assert_close(out.to(device), expected)


@pytest.mark.gpu
@pytest.mark.hardware
def test_gradients_repeat_bit_for_bit(device):
    inputs = qkv(device, (4, 8, 1000, 64), dtype=torch.bfloat16, kv_heads=2)
    inputs.append(torch.randn(8, 1000, 1000, device=device, requires_grad=True))
    torch.use_deterministic_algorithms(True)
    try:
        out = ff.attention(*inputs[:3], bias=inputs[3], causal=True)
        first = torch.autograd.grad(out, inputs, out, retain_graph=True)
        for _ in range(100):
            again = torch.autograd.grad(out, inputs, out, retain_graph=True)
            assert all(map(torch.equal, first, again))
    finally:
        torch.use_deterministic_algorithms(False)
