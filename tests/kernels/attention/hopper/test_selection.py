"""Who gets the Hopper kernels: nobody by default, and never an input that they cannot take."""

import subprocess
import sys

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.hopper import selection
from fusedformer.kernels.offline.compiler import dry_run
from tests.kernels.attention.harness import qkv, tables
from tests.kernels.attention.hopper.cases import BF16, HOPPER, check

SHAPE = (2, 4, 512, 128)


def _meta(*shape, dtype=BF16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


def hopper_kernels(architecture=90, **arguments):
    arguments = {name: _meta(*SHAPE) for name in "qkv"} | arguments
    with dry_run(architecture) as launches:
        out = ff.attention(**arguments)
        out.backward(torch.empty_like(out))
    names = {launch.name for launch in launches}
    assert ("attention_forward" in names) != ("attention_hopper_forward" in names)
    assert ("attention_backward_keys" in names) != ("attention_hopper_backward" in names)
    return names & HOPPER


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Store the first Hopper candidate, or given tiles, for the variant of `SHAPE`."""
    monkeypatch.setenv("FUSEDFORMER_CACHE", str(tmp_path))

    def tune(chosen=None):
        with tiles.watch_lookups() as lookups:
            hopper_kernels()
        entries = {
            tunable.kernel: {str(variant): chosen or tunable.candidates(90, variant)[1]}
            for tunable, _, variant in lookups
            if tunable.kernel in HOPPER
        }
        tiles.update_table(tiles.user_table(90), entries, {})

    yield tune
    tiles.reload_tables()


def test_never_the_default():
    assert not hopper_kernels()


def test_a_table_chooses_them_for_what_was_tuned_and_no_more(tune):
    tune()
    assert hopper_kernels() == HOPPER
    assert not hopper_kernels(causal=True)
    assert not hopper_kernels(dropout_p=0.1)
    assert not hopper_kernels(mask=_meta(2, 1, 1, 512, dtype=torch.bool))
    with tiles.forced(family="portable"):
        assert not hopper_kernels()


def test_tiles_that_the_kernels_do_not_have_are_refused(tune):
    tune(tiles.Tiles(128, 96, 4, 3, "hopper"))
    with pytest.raises(ValueError, match=r"no configuration .*96.* run `fusedformer tune` again"):
        hopper_kernels()


INELIGIBLE = {
    "fp32": lambda: {name: _meta(*SHAPE, dtype=torch.float32) for name in "qkv"},
    "head dim 96": lambda: {name: _meta(2, 4, 512, 96) for name in "qkv"},
    "other value dim": lambda: {"v": _meta(2, 4, 512, 64)},
    "few queries": lambda: {"q": _meta(2, 4, 128, 128)},
    "few keys": lambda: {name: _meta(2, 4, 128, 128) for name in "kv"},
    "strided features": lambda: {"k": _meta(2, 4, 512, 256)[..., ::2]},
    "rows off 16 bytes": lambda: {"v": _meta(2, 4, 512, 132)[..., :128]},
    "start off 16 bytes": lambda: {"q": _meta(2, 4, 512, 136)[..., 4:132]},
    "expanded heads": lambda: {"k": _meta(2, 1, 512, 128).expand(SHAPE)},
    "bias": lambda: {"bias": _meta(1, 4, 512, 512)},
    "softcap": lambda: {"softcap": 30.0},
    "slopes": lambda: {"alibi_slopes": _meta(4).detach()},
    "negative scale": lambda: {"scale": -1.0},
    "rope": lambda: {"rope": tables("meta", 512, 128)},
    "kv_lengths": lambda: {"kv_lengths": _meta(2, dtype=torch.int32)},
    "offset per sample": lambda: {"q_offset": _meta(2, dtype=torch.int32)},
    "mask of one column": lambda: {"mask": _meta(512, 1, dtype=torch.bool)},
    "mean of fully masked rows": lambda: {
        "mask": _meta(512, 512, dtype=torch.bool),
        "blind_rows": "mean",
    },
    "sm_80": lambda: {"architecture": 80},
    "sm_100": lambda: {"architecture": 100},
}


@pytest.mark.parametrize("reason", INELIGIBLE)
def test_other_inputs_take_the_portable_kernels_whatever_is_asked(reason, tune):
    tune()
    assert not hopper_kernels(**INELIGIBLE[reason]())
    with tiles.forced(family="hopper"):
        assert not hopper_kernels(**INELIGIBLE[reason]())


def test_packed_sequences_take_the_portable_kernels():
    q, ends = _meta(1024, 4, 128), _meta(3, dtype=torch.int32)
    with tiles.forced(family="hopper"), dry_run(90) as launches:
        ff.varlen_attention(q, q, q, ends, ends, 512, 512).sum().backward()
    assert launches
    assert not {launch.name for launch in launches} & HOPPER


def test_deterministic_mode_keeps_the_two_pass_backward():
    torch.use_deterministic_algorithms(True)
    try:
        with tiles.forced(family="hopper"):
            assert hopper_kernels() == {selection.FORWARD.kernel}
    finally:
        torch.use_deterministic_algorithms(False)


def test_so_does_a_deterministic_call():
    with tiles.forced(family="hopper"):
        assert hopper_kernels(deterministic=True) == {selection.FORWARD.kernel}


def test_the_interpreter_runs_the_portable_kernels(launches):
    with ff.interpret():
        check(*qkv("cpu", (1, 1, 130, 64), dtype=BF16), ran=set())
    assert launches


@pytest.mark.slow
def test_the_portable_path_does_not_need_our_gluon_modules(pytestconfig):
    script = (
        "import sys; from tests.kernels.attention.hopper.test_selection import hopper_kernels;"
        "hopper_kernels(); assert not any('hopper.language' in name for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
