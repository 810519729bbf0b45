"""Which calls a drop-in hands to PyTorch, and that the result is the same either way."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.masks import prepare_mask
from fusedformer.kernels.attention.routing import ROUTE, TRITON, routed_attention
from fusedformer.kernels.attention.sdpa import routed_sdpa
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.runtime.backend import offline
from fusedformer.kernels.runtime.fallback import observe_routes
from fusedformer.kernels.runtime.launch import record_launches

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")


def qkv(q_len=2048, k_len=2048, dtype=torch.bfloat16, dim=64, device="meta"):
    return [torch.randn(1, 2, n, dim, dtype=dtype, device=device) for n in (q_len, k_len, k_len)]


def who_runs(call, *args, architecture=90, **options):
    routes = []
    with dry_run(architecture) as launches, observe_routes(routes.append):
        call(*args, **options)
    assert bool(routes) != bool(launches)
    return routes[0].kind if routes else "triton"


def pairs(dtype):
    return torch.ones(2048, 2048, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        ({}, {}, "pytorch"),
        ({"dtype": torch.half}, {"causal": True, "scale": 0.2, "dropout_p": 0.1}, "pytorch"),
        ({"q_len": 512}, {}, "pytorch"),
        ({"q_len": 128, "k_len": 128}, {}, "triton"),
        ({"q_len": 1}, {}, "triton"),
        ({"dtype": torch.float32}, {}, "triton"),
        ({"q_len": 512}, {"causal": True, "q_offset": 1536}, "triton"),
        ({}, {"mask": pairs(torch.bool)}, "triton"),
        ({}, {"bias": pairs(torch.bfloat16)}, "triton"),
        ({}, {"window": (128, 0)}, "triton"),
        ({}, {"softcap": 30.0}, "triton"),
        ({}, {"deterministic": True}, "triton"),
        ({}, {"backend": "triton"}, "triton"),
    ],
)
def test_long_unmasked_16_bit_attention_goes_to_pytorch(inputs, options, expected):
    assert who_runs(routed_attention, *qkv(**inputs), **options) == expected


def test_wide_heads_stay_where_pytorch_has_no_kernel_for_them():
    found = [who_runs(routed_attention, *qkv(dim=256), architecture=each) for each in (80, 86)]
    assert found == ["pytorch", "triton"]


def test_every_drop_in_is_routed_and_attention_is_not():
    module = ff.MultiheadAttention(128, 2, device="meta", dtype=torch.bfloat16)
    x = torch.empty(2048, 1, 128, device="meta", dtype=torch.bfloat16)
    assert who_runs(module, x, x, x, need_weights=False) == "pytorch"
    assert who_runs(ff.scaled_dot_product_attention, *qkv()) == "pytorch"
    assert who_runs(routed_sdpa, "triton", *qkv()) == "triton"
    with tiles.forced({ROUTE.kernel: tiles.PYTORCH}):
        assert who_runs(ff.attention, *qkv()) == "triton"


def test_the_interpreter_and_a_forced_family_keep_our_kernels(monkeypatch):
    for family in ("portable", "hopper"):
        with tiles.forced(family=family):
            assert who_runs(routed_attention, *qkv()) == "triton"
    with ff.interpret(), record_launches() as launches:
        monkeypatch.setattr(offline, "run_interpreted", lambda launch: None)
        ff.scaled_dot_product_attention(*qkv(device="cpu"))
    assert launches


@pytest.mark.parametrize(
    ("options", "winner", "expected"),
    [({}, TRITON, "triton"), ({"mask": pairs(torch.bool)}, tiles.PYTORCH, "pytorch")],
)
def test_the_table_has_the_last_word(options, winner, expected, tmp_path, monkeypatch):
    with tiles.watch_lookups() as lookups:
        assert who_runs(routed_attention, *qkv(), **options) != expected
    (variant,) = (lookup.variant for lookup in lookups if lookup.tunable is ROUTE)
    with monkeypatch.context() as patch:
        patch.setenv("FUSEDFORMER_CACHE", str(tmp_path))
        tiles.update_table(tiles.user_table(90), {ROUTE.kernel: {str(variant): winner}}, {})
        found = who_runs(routed_attention, *qkv(), **options)
    tiles.reload_tables()
    assert found == expected


def test_an_sdpa_kernel_block_is_respected_unless_triton_is_forced():
    short = qkv(16, 16, torch.float32)
    with dry_run():
        prepared = prepare_mask(pairs(torch.bool))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert who_runs(ff.scaled_dot_product_attention, *short) == "pytorch"
        assert who_runs(routed_attention, *qkv(), mask=prepared) == "pytorch"
        assert who_runs(routed_sdpa, "triton", *short) == "triton"
        assert who_runs(routed_attention, *short, softcap=1.0) == "triton"


def test_an_unknown_backend_is_an_error():
    with pytest.raises(ValueError, match="'auto' or 'triton', got 'cudnn'"):
        routed_attention(*qkv(), backend="cudnn")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_routed_call_is_pytorch_s_own_and_follows_a_change_of_route(compiled):
    attend = ff.scaled_dot_product_attention
    if compiled:
        attend = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)
    for length in (130, 131, 132, 133):
        inputs = qkv(length, length, dim=16, device="cuda")
        expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
        assert torch.equal(attend(*inputs, is_causal=True), expected)
    if not compiled:
        with tiles.forced({ROUTE.kernel: TRITON}):
            assert torch.equal(attend(*inputs, is_causal=True), ff.attention(*inputs, causal=True))
