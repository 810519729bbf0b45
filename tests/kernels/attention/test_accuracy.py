"""Outputs and gradients against float64, for each shape and option."""

import itertools

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.runtime.backend import architecture
from tests.kernels.attention.harness import DTYPES, check, qkv, small_tiles, tables, verdicts

pytestmark = pytest.mark.usefixtures("poison")


def options_for(device, heads, length, dim):
    """Each option, at ordinary and extreme values."""

    def trained(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    return {
        "causal": {"causal": True},
        "scale": {"scale": 0.7},
        "negative scale": {"scale": -0.4, "causal": True},
        "zero scale": {"scale": 0.0, "causal": True},
        "mask": {"mask": torch.rand(length, length, device=device) > 0.4},
        "mask with means": {
            "mask": torch.ones(length, length, dtype=torch.bool, device=device).tril(-3),
            "blind_rows": "mean",
        },
        "dropout": {"dropout_p": 0.3, "causal": True},
        "offset": {"causal": True, "q_offset": -5},
        "device offset": {"causal": True, "q_offset": torch.tensor([7], device=device)},
        "kv lengths": {"kv_lengths": torch.tensor([length - 9], device=device)},
        "window": {"window": (20, 3)},
        "own key only": {"window": (0, 0)},
        "huge window": {"window": (2**40, None)},
        "softcap": {"softcap": 0.8},
        "huge softcap": {"softcap": 1e6},
        "bias": {"bias": trained(1, heads, length, length), "causal": True},
        "slopes": {"alibi_slopes": torch.tensor([[0.5, 0.01]], device=device)},
        "sinks": {"sinks": trained(heads), "causal": True, "q_offset": -2},
        "extreme sinks": {"sinks": torch.tensor([-torch.inf, 80.0], device=device)},
        "rope": {"rope": tables(device, length, dim), "causal": True},
        "interleaved rope": {"rope": tables(device, length + 4, dim - 4, True), "q_offset": 4},
        "partial rope": {"rope": tables(device, length, dim // 2)},
        "lse": {"lse": True, "causal": True, "q_offset": -1, "dropout_p": 0.2},
    }


FP32_FIRST = [DTYPES[0], *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in DTYPES[1:])]
OPTIONS = list(options_for("cpu", 2, 16, 16))


@pytest.mark.parametrize("dtype", FP32_FIRST)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_on_a_short_sequence(device, launches, name, dtype):
    check(*qkv(device, (1, 2, 21, 16), dtype=dtype), **options_for(device, 2, 21, 16)[name])
    assert "attention_backward_queries" not in {launch.name for launch in launches}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    "dtype", [torch.float16, *(pytest.param(d, marks=pytest.mark.slow) for d in DTYPES[::2])]
)
def test_each_option_on_a_long_sequence(device, launches, name, dtype):
    inputs = qkv(device, (1, 2, 150, 16), dtype=dtype, kv_heads=1)
    check(*inputs, **options_for(device, 2, 150, 16)[name])
    assert "attention_backward_queries" in {launch.name for launch in launches}


@pytest.mark.parametrize("dtype", FP32_FIRST)
@pytest.mark.parametrize("length", [1, 7, 17, 63, 65, 129])
def test_lengths_off_the_tile(device, length, dtype):
    check(*qkv(device, (1, 3, length, 16), dtype=dtype), causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 1), (6, 6), (24, 24), (59, 59), (80, 80), (256, 256), (24, 40)]
)
def test_head_dims(device, dim, value_dim, dtype):
    check(*qkv(device, (1, 2, 19, dim), 37, dtype=dtype, value_dim=value_dim))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "q_offset": 70},
        {"window": (70, 40), "q_offset": 33},
        {"window": (90, None), "q_offset": 120},
        {"window": (None, 5), "q_offset": -40},
    ],
    ids=str,
)
def test_bands_cross_many_tile_edges(device, options):
    with small_tiles():
        check(*qkv(device, (1, 1, 131, 16), 170, dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("kept", list(itertools.product([False, True], repeat=4)), ids=str)
def test_bias_gradient_of_every_broadcast_shape(device, kept):
    shape = [size if keep else 1 for size, keep in zip((2, 2, 18, 35), kept, strict=True)]
    bias = torch.randn(shape[::-1], device=device).permute(3, 2, 1, 0).requires_grad_()
    with small_tiles():
        check(*qkv(device, (2, 2, 18, 16), 35, dtype=torch.float16), bias=bias, softcap=2.0)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=5))[1:], ids=str)
def test_every_subset_of_gradients(device, needs):
    extras = [torch.randn(1, 2, 5, 5, device=device), torch.randn(2, device=device)]
    tensors = [*qkv(device, (1, 2, 5, 8), dtype=torch.float16), *extras]
    q, k, v, bias, sinks = (x.requires_grad_(n) for x, n in zip(tensors, needs, strict=True))
    check(q, k, v, bias=bias, sinks=sinks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [40, 140])
def test_large_scores(device, length, dtype):
    q, k, v = qkv(device, (1, 1, length, 32), dtype=dtype)
    check(*((x * 6).detach().requires_grad_() for x in (q, k)), v, causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_splits_a_long_cache(device, launches, dtype):
    q, k, v = (x.detach() for x in qkv(device, (2, 6, 2, 32), 600, dtype=dtype, kv_heads=2))
    lengths = torch.tensor([590, 41], device=device)
    sinks = torch.randn(6, device=device)
    check(q, k, v, kv_lengths=lengths, q_offset=lengths - 2, causal=True, sinks=sinks, lse=True)
    assert [launch.name for launch in launches] == ["attention_forward", "attention_merge_splits"]


@pytest.mark.parametrize("masked", [False, True])
def test_the_softmax_under_the_previous_product(device, launches, masked):
    """Runs of several tiles and of one, with masked tiles between them."""
    mask = torch.arange(330, device=device) != 200 if masked else None
    q, k, v = (x.detach() for x in qkv(device, (1, 1, 70, 128), 330, dtype=torch.bfloat16))
    with tiles.forced({"attention_forward": tiles.Tiles(128, 64, 8, 3)}):
        check(q, k, v, mask=mask)
    assert launches[-1].options["OVERLAP"] == (architecture(device) == 90)


@pytest.mark.parametrize(
    "name", ["kv lengths", pytest.param("interleaved rope", marks=pytest.mark.slow)]
)
def test_fp32_operands_that_are_split_beforehand(device, launches, name):
    inputs = qkv(device, (1, 2, 130, 24), kv_heads=1, value_dim=40)
    check(*inputs, **options_for(device, 2, 130, 24)[name])
    assert [launch.name for launch in launches].count("attention_presplit") == 2


def test_partial_results_merge_by_their_lse(device):
    def in_two_halves(q, k, v):
        parts = [ff.attention_with_lse(q, k[:, :, s], v[:, :, s]) for s in (slice(9), slice(9, 30))]
        weights = torch.stack([lse for _, lse in parts]).softmax(0)[..., None]
        return (torch.stack([out for out, _ in parts]) * weights).sum(0)

    check(*qkv(device, (1, 2, 20, 16), 30), fused=in_two_halves)


@pytest.mark.parametrize("q_len", [3, 20, 130])
def test_rope_tables_for_each_sample(device, q_len):
    angles = 6 * torch.rand(2, 140, 8, device=device)
    rope, offsets = ff.RopeTables(angles.cos(), angles.sin()), torch.tensor([0, 9], device=device)
    check(*qkv(device, (2, 1, q_len, 16), 40, dtype=torch.half), rope=rope, q_offset=offsets)


def test_learned_rope_tables_get_gradients(device, launches):
    q, k, v = qkv(device, (1, 2, 9, 16))
    cos, sin = (x.requires_grad_() for x in tables(device, 9, 16)[:2])
    fused = torch.autograd.grad(ff.attention(q, k, v, rope=ff.RopeTables(cos, sin)).sum(), cos)
    assert launches
    q, k, v, cos, sin = (x.detach().cpu().double().requires_grad_() for x in (q, k, v, cos, sin))
    with ff.interpret(False):
        exact = torch.autograd.grad(ff.attention(q, k, v, rope=ff.RopeTables(cos, sin)).sum(), cos)
    torch.testing.assert_close(fused[0].cpu(), exact[0].float())


@pytest.mark.parametrize(
    ("dtype", "wrong"),
    [
        (torch.bfloat16, lambda q, k, v: ff.attention(q, k, v, causal=True, scale=0.3)),
        (torch.bfloat16, lambda q, k, v: ff.attention(q, k, v, causal=True, q_offset=1)),
        (torch.float32, lambda q, k, v: ff.attention(q, k, v, causal=True) * 1.01),
        (torch.float32, lambda q, k, v: ff.attention(q, k, v, causal=True) * 1.00001),
    ],
    ids=["scale", "mask off by one", "one percent", "ten parts per million"],
)
def test_the_rule_rejects_wrong_results(device, dtype, wrong):
    results = verdicts(*qkv(device, (1, 2, 40, 16), dtype=dtype), fused=wrong, causal=True)
    assert not results[0].passed
    assert not all(verdict.passed for verdict in results[1:])


def test_tf32_only_when_allowed(device):
    inputs = qkv(device, (1, 2, 40, 64))
    strict = verdicts(*inputs)[0]
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        loose = verdicts(*inputs)[0]
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert strict.passed
    assert 30 * strict.error < loose.error < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dim", "dtype"),
    [("causal", 128, DTYPES[2]), ("causal", 128, DTYPES[0]), ("mask", 64, DTYPES[1])],
    ids=str,
)
def test_the_tiles_of_long_sequences(device, name, dim, dtype):
    check(*qkv(device, (1, 1, 300, dim), dtype=dtype), **options_for(device, 1, 300, dim)[name])


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["causal", "mask", "dropout", "window", "bias", "rope"])
def test_real_sizes(device, name, dim, dtype):
    check(*qkv(device, (1, 2, 2048, dim), dtype=dtype), **options_for(device, 2, 2048, dim)[name])


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("shape", [(65536, 1, 20, 16), (1, 65536, 20, 16)], ids=str)
def test_more_programs_than_one_grid_axis_takes(device, shape):
    check(*qkv(device, shape, dtype=torch.float16), causal=True)
