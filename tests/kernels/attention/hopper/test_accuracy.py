"""The Hopper kernels against float64, on a real or the simulated sm_90."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.hopper import selection
from fusedformer.kernels.attention.masks import prepare_mask
from tests.kernels.attention.harness import qkv
from tests.kernels.attention.hopper import cases
from tests.kernels.attention.hopper.cases import BF16, FP16, check, documents, programs

pytestmark = [*cases.ON_HOPPER, pytest.mark.usefixtures("poison")]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("case", cases.CASES)
def test_accuracy(case, dim):
    with programs(3):
        case("cuda", dim)


@pytest.mark.parametrize("keys", [256, 200])
def test_a_mask_of_rows_and_columns(keys):
    """Triton 3.6 once summed the wrong lanes when it packed such a mask into bits."""
    mask = torch.rand(256, keys, device="cuda") > 0.4
    check(*qkv("cuda", (1, 1, 256, 64), keys, dtype=BF16), mask=mask)


@pytest.mark.parametrize(("dim", "extras"), [(64, False), (64, True), (128, False), (128, True)])
def test_the_other_forward_tiles(dim, extras):
    options = {"mask": documents("cuda", 70, 330), "dropout_p": 0.2} if extras else {"causal": True}
    for chosen in cases.forward_candidates(dim, extras)[1:]:
        with programs(3), cases.with_forward_tiles(chosen), torch.no_grad():
            inputs = [x.detach() for x in qkv("cuda", (1, 2, 400, dim), dtype=BF16)]
            check(*inputs, ran={"attention_hopper_forward"}, **options)


@pytest.mark.parametrize("dim", [64, 128])
def test_one_program_takes_many_work_tiles_of_one_tile_or_none(dim):
    mask = documents("cuda", 128, 128, 128, 100)
    mask[128:256] = False
    with programs(1):
        check(*qkv("cuda", (1, 2, 484, dim), dtype=BF16, kv_heads=1), mask=mask, dropout_p=0.1)


@pytest.mark.parametrize("long_axis", ["queries", "keys"])
def test_the_search_for_tiles_passes_more_than_a_warp_of_empty_ones(long_axis):
    mask = torch.zeros(129, 34 * 128, dtype=torch.bool, device="cuda")
    mask[:, 5] = mask[:, -3:] = True
    mask = mask if long_axis == "keys" else mask.T[-34 * 64 :].clone()
    check(*qkv("cuda", (1, 1, mask.shape[0], 128), mask.shape[1], dtype=FP16), mask=mask)


def test_a_sparse_mask(launches):
    def mask_mod(batch, head, query, key):
        return (key <= query) & (key // 256 == query // 256)

    prepared = prepare_mask(create_block_mask(mask_mod, None, None, 400, 400, "cuda"))
    inputs = qkv("cuda", (1, 1, 400, 64), dtype=BF16)
    with tiles.forced(family="hopper"):
        sparse, dense = (ff.attention(*inputs, mask=mask) for mask in (prepared, prepared.dense()))
        dv = [torch.autograd.grad(out, inputs[2], out)[0] for out in (sparse, dense)]
    assert torch.equal(sparse, dense) and torch.equal(*dv)
    assert [launch.name for launch in launches].count("attention_hopper_backward") == 2


def test_gqa_is_split_over_a_small_grid(launches):
    check(*qkv("cuda", (1, 4, 260, 64), dtype=BF16, kv_heads=1), causal=True)
    assert "attention_sum_splits" in {launch.name for launch in launches}


def test_nan_stays_in_its_head_when_a_program_moves_on():
    q, k, v = qkv("cuda", (1, 2, 130, 64), dtype=BF16)
    with torch.no_grad():
        q[0, 0] = v[0, 0] = torch.nan
    with programs(1), tiles.forced(family="hopper"):
        out = ff.attention(q, k, v)
        gradients = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert all(x[0, 0].isnan().all() and x[0, 1].isfinite().all() for x in (out, *gradients))


def test_an_incoming_gradient_that_tma_refuses(launches):
    q, k, v = qkv("cuda", (1, 2, 130, 64), dtype=BF16)
    misaligned = torch.randn(1, 2, 130, 65).to("cuda", BF16)[..., 1:]
    expanded = torch.randn(64).to("cuda", BF16).expand(q.shape)
    with tiles.forced(family="hopper"):
        out = ff.attention(q, k, v)
        for d_out in (misaligned, expanded):
            found = torch.autograd.grad(out, (k, v), d_out, retain_graph=True)
            expected = torch.autograd.grad(out, (k, v), d_out.contiguous(), retain_graph=True)
            assert all(map(torch.equal, found, expected))
    assert [launch.name for launch in launches].count("attention_hopper_backward") == 4


@pytest.mark.parametrize("portable", [selection.FORWARD, selection.BACKWARD])
def test_each_pass_works_with_the_other_familys(portable):
    with tiles.forced({portable.kernel: selection.PORTABLE}):
        inputs = qkv("cuda", (1, 1, 200, 64), dtype=BF16)
        check(*inputs, causal=True, dropout_p=0.2, ran=cases.HOPPER - {portable.kernel})


@pytest.mark.hardware
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["full", "causal", "masked"])
def test_many_work_tiles_for_each_program_of_a_whole_gpu(kind, dim):
    options = {"causal": kind == "causal"}
    if kind == "masked":
        options |= {"mask": documents("cuda", 700, 90, 1, 1310), "dropout_p": 0.1}
    for chosen in cases.forward_candidates(dim, kind == "masked"):
        with cases.with_forward_tiles(chosen):
            check(*qkv("cuda", (4, 16, 2101, dim), dtype=BF16, kv_heads=8), **options)


@pytest.mark.slow
@settings(max_examples=70)
@given(st.data())
def test_random_inputs(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 10**6)))
    dim, group = pick(64, 128), pick(1, 2)
    q_len, k_len = (data.draw(st.integers(129, 420)) for _ in range(2))
    options = {"q_offset": pick(0, k_len - q_len, -140), "dropout_p": pick(0.0, 0.25)}
    options |= pick({}, {"causal": True}, {"window": (70, 5)}, {"window": (200, None)})
    if mask_rows := pick(0, 1, q_len):
        cells = torch.rand(-(-mask_rows // 100), -(-k_len // 150)).mul(2).sub(0.5)
        chance = cells.repeat_interleave(100, 0).repeat_interleave(150, 1)[:mask_rows, :k_len]
        options["mask"] = (torch.rand(chance.shape) < chance).cuda()
    chosen = pick(*cases.forward_candidates(dim, bool(mask_rows or options["dropout_p"])))
    inputs = qkv("cuda", (1, 2, q_len, dim), k_len, dtype=pick(BF16, FP16), kv_heads=2 // group)
    with programs(pick(1, 2, 3)), cases.with_forward_tiles(chosen):
        check(*inputs, **options)
