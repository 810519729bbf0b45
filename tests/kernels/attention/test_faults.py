"""Inputs that broke other attention libraries."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.reference import attention as reference
from tests.kernels.attention.harness import check, qkv, tables, visible_keys
from tests.support.checked_interpreter import count_multiplies

pytestmark = pytest.mark.usefixtures("poison", "triton_ran")


def results(function, *inputs, **options):
    """The output, and the gradients of a fixed random loss."""
    out = function(*inputs, **options)
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad(out, inputs, incoming)]


def test_rows_that_see_no_key(device):
    inputs = qkv(device, (2, 2, 6, 16))
    real = torch.arange(6, device=device) >= 3
    out, lse = ff.attention_with_lse(*inputs, mask=real, causal=True)
    (dq,) = torch.autograd.grad(out.sum(), inputs[0])
    assert not out[:, :, :3].any() and not dq[:, :, :3].any()
    assert lse[:, :, :3].isneginf().all()
    unpadded = ff.attention(*(x[:, :, 3:] for x in inputs), causal=True)
    torch.testing.assert_close(out[:, :, 3:], unpadded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_blind_rows_average_keys_in_tiles_that_others_skip(device, dtype):
    mask = torch.zeros(140, 200, dtype=torch.bool, device=device)
    mask[:, :50] = True
    mask[70] = False
    q, k, v = qkv(device, (1, 1, 140, 16), 200, dtype=dtype)
    out = ff.attention(q, k, v, mask=mask, blind_rows="mean")
    torch.testing.assert_close(out[0, 0, 70], v[0, 0].float().mean(0).to(dtype))
    assert not any(g.any() for g in torch.autograd.grad(out[0, 0, 70].sum(), (q, k)))
    check(q, k, v, mask=mask, blind_rows="mean", dropout_p=0.2)


def test_first_tiles_hidden_by_a_float_mask(device):
    distance = torch.arange(300)[:, None] - torch.arange(300)
    band = torch.where((distance >= 0) & (distance < 10), 0.0, -torch.inf).to(device)
    check(*qkv(device, (1, 1, 300, 16)), bias=band)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sentinel", ["min", -1e9])
@pytest.mark.parametrize("k_len", [8, 200])
def test_finite_sentinels(device, dtype, sentinel, k_len):
    q, k, v = qkv(device, (1, 1, 4, 16), k_len, dtype=dtype)
    bias = torch.zeros(4, k_len, dtype=dtype, device=device)
    bias[1] = torch.finfo(dtype).min if sentinel == "min" else sentinel
    out = ff.attention(q, k, v, bias=bias)
    out.sum().backward()
    slack = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(out[0, 0, 1].float(), v[0, 0].float().mean(0), rtol=0, atol=slack)
    assert (v.grad.double().sum(2) - 4).abs().max() <= 4 * slack
    assert q.grad.isfinite().all() and k.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("k_len", [1, 65, 192])
def test_very_negative_scores_in_a_tile_tail(device, k_len, dtype):
    q, k, v = qkv(device, (1, 1, 20, 16), k_len, dtype=dtype)
    q.data.fill_(6), k.data.fill_(-6)
    assert all(x.isfinite().all() for x in results(ff.attention, q, k, v))


@pytest.mark.parametrize(("q_len", "cache"), [(3, 32), (20, 32), (20, 150)])
def test_garbage_past_the_lengths(device, q_len, cache):
    q, k, v = qkv(device, (2, 2, q_len, 16), cache)
    k.data[0, :, 5:] = v.data[0, :, 5:] = torch.nan
    lengths = torch.tensor([5, cache], device=device)
    out, _, dk, dv = results(ff.attention, q, k, v, kv_lengths=lengths)
    torch.testing.assert_close(out[:1], ff.attention(q[:1], k[:1, :, :5], v[:1, :, :5]))
    assert not dk[0, :, 5:].any() and not dv[0, :, 5:].any()
    check(q, k, v, kv_lengths=lengths)


@pytest.mark.parametrize(
    ("q_len", "k_len", "offset", "seen"),
    [
        (2, 5, 0, [1, 2]),
        (2, 5, 3, [4, 5]),
        (5, 2, 0, [1, 2, 2, 2, 2]),
        (5, 2, -3, [0, 0, 0, 1, 2]),
        (1, 5, 0, [1]),
        (1, 5, 4, [5]),
    ],
)
def test_causal_alignment(device, q_len, k_len, offset, seen):
    visible = visible_keys(device, q_len, k_len, causal=True, q_offset=offset)
    assert visible.tolist() == [[key < count for key in range(k_len)] for count in seen]


def test_window_counts_keys_beside_the_own(device):
    visible = visible_keys(device, 10, 10, window=(3, 0))
    assert visible[7].nonzero().flatten().tolist() == [4, 5, 6, 7]
    assert visible.sum(1).tolist() == [1, 2, 3, 4, 4, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(
    "shape",
    [(4, 4), (4, 4, 4), (4, 1, 1, 4), (4, 1, 4, 1), (4,), "expanded", "transposed"],
    ids=str,
)
def test_masks_broadcast_as_in_pytorch(device, shape):
    mask = torch.rand((4, 1, 4, 4) if isinstance(shape, str) else shape, device=device) > 0.4
    mask = {"expanded": lambda: mask.expand(4, 4, 4, 4), "transposed": lambda: mask.mT}.get(
        shape, lambda: mask
    )()
    check(*qkv(device, (4, 4, 4, 16), dtype=torch.float16), mask=mask)


@pytest.mark.parametrize("shape", [(2, 1, 1, 200), (1, 2, 140, 1), (2, 2, 140, 200)], ids=str)
def test_summarised_masks_broadcast_too(device, shape):
    blocks = torch.rand([-(-size // 64) for size in shape[2:]] + list(shape[:2])) > 0.4
    mask = blocks.repeat_interleave(64, 0).repeat_interleave(64, 1).permute(2, 3, 0, 1)
    mask = mask[:, :, : shape[2], : shape[3]].to(device)
    check(*qkv(device, (2, 2, 140, 16), 200, dtype=torch.float16), mask=mask.expand(2, 2, -1, -1))


def test_runs_longer_than_one_search(device):
    mask = torch.ones(2400, dtype=torch.bool, device=device)
    mask[70:2200] = False
    for visible in (mask, ~mask):
        q, k, v = (x.detach() for x in qkv(device, (1, 1, 17, 16), 2400, dtype=torch.float16))
        check(q, k, v, mask=visible)


def test_unused_keys_get_exact_zeros(device):
    _, _, dk, dv = results(ff.attention, *qkv(device, (1, 2, 2, 16), 200), causal=True, q_offset=0)
    assert (dk[:, :, 2:] == 0).all() and (dv[:, :, 2:] == 0).all()


def test_decode_reads_the_right_key_head(device):
    bias = torch.randn(1, 9, 1, 70, device=device, requires_grad=True)
    check(*qkv(device, (2, 9, 1, 16), 70, kv_heads=3, dtype=torch.bfloat16), bias=bias)


def test_decode_under_a_mask_that_differs_by_head(device):
    mask = torch.arange(200, device=device) // 64 == torch.arange(4, device=device)[:, None, None]
    q, k, v = (x.detach() for x in qkv(device, (1, 4, 2, 16), 200, kv_heads=1))
    check(q, k, v, mask=mask)


def test_output_follows_a_transposed_query(device):
    q = torch.randn(2, 9, 4, 16, device=device).transpose(1, 2)
    assert ff.attention(q, q, q).transpose(1, 2).view(2, 9, 64).is_contiguous()
    assert ff.attention(q.contiguous(), q, q).is_contiguous()
    with ff.interpret(False):
        assert ff.attention(*[q.cpu()] * 3).transpose(1, 2).is_contiguous()


LAYOUTS = {
    "packed": lambda x: x[..., :48].unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4),
    "exactly packed": lambda x: (x[..., :48] * 1).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4),
    "every other": lambda x: x[..., :96:2].unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4),
    "expanded": lambda x: (
        x[..., :24].unflatten(-1, (3, 1, 8)).permute(2, 0, 3, 1, 4).expand(-1, -1, 2, -1, -1)
    ),
    "offset": lambda x: x[..., 1:49].unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_its_contiguous_copy(device, layout):
    base = torch.randn(2, 19, 100, device=device, requires_grad=True)

    def run(copy):
        def attend(x):
            inputs = [t.contiguous() if copy else t for t in LAYOUTS[layout](x)]
            return ff.attention(*inputs, causal=True)

        return results(attend, base)

    torch.testing.assert_close(run(False), run(True))


def test_gradients_of_a_joined_projection_share_a_buffer(device):
    q, k, v = torch.randn(2, 5, 3, 2, 16, device=device, requires_grad=True).permute(2, 0, 3, 1, 4)
    _, dq, dk, dv = results(ff.attention, q, k, v)
    assert dk.data_ptr() - dq.data_ptr() == dv.data_ptr() - dk.data_ptr() == 2 * 16 * 4


def test_incoming_gradients_are_read_as_they_lie_and_left_alone(device):
    inputs = qkv(device, (1, 2, 16, 16))
    before = [x.detach().clone() for x in inputs]
    for incoming in (torch.ones(1).expand(1, 2, 16, 16), torch.randn(16, 2, 1, 16).transpose(0, 2)):
        incoming = incoming.to(device)
        copy = incoming.clone(memory_format=torch.contiguous_format)
        found = torch.autograd.grad(inputs[0] + ff.attention(*inputs), inputs, incoming)
        assert torch.equal(incoming, copy) and all(map(torch.equal, inputs, before))
        exact = torch.autograd.grad(inputs[0] + reference.attention(*inputs), inputs, copy)
        torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("name", ["q", "k", "mask"])
def test_offsets_beyond_32_bits(device, name, axis):
    inputs = dict(zip("qkv", qkv(device, (3, 3, 3, 3), dtype=torch.float16), strict=True))
    inputs["mask"] = torch.rand(3, 3, 3, 3, device=device) > 0.3

    def run(tensors):
        *leaves, mask = tensors.values()
        return results(ff.attention, *leaves, mask=mask)

    compact = inputs[name].detach()
    strides = [2**30 if index == axis else step for index, step in enumerate(compact.stride())]
    # Only the pages that are touched take memory.
    storage = torch.UntypedStorage((2**31 + 100) * compact.element_size(), device=device)
    spread = compact.new_zeros(0).set_(storage, 0, compact.shape, strides).copy_(compact)
    spread.requires_grad_(name != "mask")
    torch.testing.assert_close(run(inputs | {name: spread}), run(inputs))


@pytest.mark.parametrize(
    "shape",
    [(0, 2, 4, 4), (2, 0, 4, 4), (2, 2, 0, 4), (2, 2, 4, 0), (1, 1, 0, 140), (1, 1, 140, 0)],
    ids=str,
)
def test_empty_inputs(device, shape):
    batch, heads, q_len, k_len = shape
    inputs = qkv(device, (batch, heads, q_len, 8), k_len)
    bias = torch.zeros(q_len, k_len, device=device, requires_grad=True)
    mask = torch.ones(q_len, k_len, dtype=torch.bool, device=device)

    def attend(q, k, v, bias):
        return ff.attention(q, k, v, bias=bias, mask=mask, dropout_p=0.1)

    out, *gradients = results(attend, *inputs, bias)
    assert out.shape == inputs[0].shape
    assert all((x == 0).all() for x in (out, *gradients))
    ff.attention(*qkv(device, (1, 1, 1, 8)))  # Nothing is left broken.


@pytest.mark.parametrize("q_len", [2, 20])
def test_impossible_device_values_give_nan_for_their_sample(device, q_len):
    inputs = qkv(device, (2, 1, q_len, 16), 30)
    for options in (
        {"kv_lengths": torch.tensor([31, 30], device=device)},
        {"kv_lengths": torch.tensor([-1, 30], device=device)},
        {"q_offset": torch.tensor([2**32, 0], device=device), "causal": True},
        {"q_offset": torch.tensor([30, 0], device=device), "rope": tables(device, 30, 16)},
    ):
        out, dq, *_ = results(ff.attention, *inputs, **options)
        assert out[0].isnan().all() and dq[0].isnan().all()
        assert out[1].isfinite().all() and dq[1].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "share"),
    [("mask", 0.55), pytest.param("bias", 0.55, marks=pytest.mark.slow), ("window", 0.2)],
)
def test_hidden_tiles_cost_nothing(kind, share):
    visible = torch.ones(1024, 1024, dtype=torch.bool).tril() & (torch.arange(1024) < 640)
    options = {kind: {"mask": visible, "bias": visible.half().log(), "window": (63, 0)}[kind]}
    with ff.interpret(), count_multiplies() as count:
        results(ff.attention, *qkv("cpu", (1, 1, 1024, 16), dtype=torch.float16), **options)
        assert 0 < count() <= share * 9 * 1024 * 1024 * 16  # Nine products in all.
