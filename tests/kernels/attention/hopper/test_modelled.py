"""The Hopper kernels' own code against float64, on the model of a card."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.hopper import launch as passes
from fusedformer.kernels.attention.hopper import selection
from fusedformer.kernels.offline.interpreter import count_multiplies
from tests.kernels.attention.harness import qkv
from tests.kernels.attention.hopper import cases
from tests.kernels.attention.hopper.cases import BF16, FP16, check, documents
from tests.kernels.attention.hopper.stand_in import modelled_card

pytestmark = pytest.mark.usefixtures("poison")


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("case", cases.CASES)
def test_accuracy(case, dim):
    with modelled_card(cases.CASES.index(case) + dim):
        case("cpu", dim)


@pytest.mark.parametrize(("dim", "extras"), [(64, False), (64, True), (128, False), (128, True)])
def test_the_other_forward_tiles(dim, extras):
    options = {"mask": documents("cpu", 70, 330), "dropout_p": 0.2} if extras else {"causal": True}
    for chosen in cases.forward_candidates(dim, extras)[1:]:
        with modelled_card(), cases.with_forward_tiles(chosen), torch.no_grad():
            inputs = [x.detach() for x in qkv("cpu", (1, 2, 400, dim), dtype=BF16)]
            check(*inputs, ran={"attention_hopper_forward"}, **options)


@pytest.mark.parametrize("dim", [64, 128])
def test_one_program_takes_many_jobs_of_one_tile_or_none(dim, monkeypatch):
    monkeypatch.setattr(passes, "multiprocessors", lambda device: 1)
    mask = documents("cpu", 128, 128, 128, 100)
    mask[128:256] = False
    with modelled_card():
        check(*qkv("cpu", (1, 2, 484, dim), dtype=BF16), mask=mask, dropout_p=0.1)


@pytest.mark.parametrize("long_axis", ["queries", "keys"])
def test_the_search_for_tiles_passes_more_than_a_warp_of_empty_ones(long_axis):
    mask = torch.zeros(129, 34 * 128, dtype=torch.bool)
    mask[:, 5] = mask[:, -3:] = True
    mask = mask if long_axis == "keys" else mask.T[-34 * 64 :].clone()
    with modelled_card():
        check(*qkv("cpu", (1, 1, mask.shape[0], 128), mask.shape[1], dtype=FP16), mask=mask)


def _train(q, k, v, **options):
    with tiles.forced(family="hopper"), count_multiplies() as multiplies:
        ff.attention(q, k, v, **options).sum().backward()
        return multiplies()


def test_seven_products_for_each_tile_that_is_not_empty():
    inputs, per_tile = qkv("cpu", (1, 1, 384, 64), dtype=BF16), 7 * 128 * 128 * 64
    with modelled_card():
        assert _train(*inputs) == 9 * per_tile
        assert _train(*inputs, causal=True) == 6 * per_tile
        assert _train(*inputs, mask=documents("cpu", 128, 256)) == 4 * per_tile


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_stays_in_its_head_when_a_program_moves_on(monkeypatch):
    monkeypatch.setattr(passes, "multiprocessors", lambda device: 1)
    q, k, v = qkv("cpu", (1, 2, 130, 64), dtype=BF16)
    with torch.no_grad():
        q[0, 0] = v[0, 0] = torch.nan
    with modelled_card(), tiles.forced(family="hopper"):
        out = ff.attention(q, k, v)
        gradients = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert all(x[0, 0].isnan().all() and x[0, 1].isfinite().all() for x in (out, *gradients))


def test_an_incoming_gradient_that_tma_refuses(launches):
    q, k, v = qkv("cpu", (1, 2, 130, 64), dtype=BF16)
    misaligned = torch.randn(1, 2, 130, 65).to(BF16)[..., 1:]
    expanded = torch.randn(64).to(BF16).expand(q.shape)
    with modelled_card(), tiles.forced(family="hopper"):
        out = ff.attention(q, k, v)
        for d_out in (misaligned, expanded):
            found = torch.autograd.grad(out, (k, v), d_out, retain_graph=True)
            expected = torch.autograd.grad(out, (k, v), d_out.contiguous(), retain_graph=True)
            assert all(map(torch.equal, found, expected))
    assert [launch.name for launch in launches].count("attention_hopper_backward") == 4


@pytest.mark.parametrize("portable", [selection.FORWARD, selection.BACKWARD])
def test_each_pass_works_with_the_other_familys(portable):
    with modelled_card(), tiles.forced({portable.kernel: selection.PORTABLE}):
        inputs = qkv("cpu", (1, 1, 200, 64), dtype=BF16)
        check(*inputs, causal=True, dropout_p=0.2, ran=cases.HOPPER - {portable.kernel})


@pytest.mark.slow
@settings(max_examples=70)
@given(st.data())
def test_random_inputs_under_random_schedules(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    seed = data.draw(st.integers(0, 10**6))
    torch.manual_seed(seed)
    dim, group, programs = pick(64, 128), pick(1, 2), pick(1, 2, 3)
    q_len, k_len = (data.draw(st.integers(129, 420)) for _ in range(2))
    options = {"q_offset": pick(0, k_len - q_len, -140), "dropout_p": pick(0.0, 0.25)}
    options |= pick({}, {"causal": True}, {"window": (70, 5)}, {"window": (200, None)})
    if mask_rows := pick(0, 1, q_len):
        cells = torch.rand(-(-mask_rows // 100), -(-k_len // 150)).mul(2).sub(0.5)
        chance = cells.repeat_interleave(100, 0).repeat_interleave(150, 1)[:mask_rows, :k_len]
        options["mask"] = torch.rand(chance.shape) < chance
    chosen = pick(*cases.forward_candidates(dim, bool(mask_rows or options["dropout_p"])))
    inputs = qkv("cpu", (1, 2, q_len, dim), k_len, dtype=pick(BF16, FP16), kv_heads=2 // group)
    with modelled_card(seed), cases.with_forward_tiles(chosen), pytest.MonkeyPatch.context() as m:
        m.setattr(passes, "multiprocessors", lambda device: programs)
        check(*inputs, **options)
