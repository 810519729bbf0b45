"""What `swap` and `unswap` promise about any model."""

import copy
import functools
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.transformer.swap import api, formula
from tests.transformer.swap.helpers import (
    assert_same,
    assert_same_step,
    ran,
    randomise,
    snapshot,
    step,
    twins,
)
from tests.transformer.swap.user_models import Block, Mixed, OptionalBiasNorm

ALL = {"attention", "norm", "activation"}


@pytest.fixture
def model(device):
    return randomise(Mixed()).to(device)


@pytest.fixture
def x(device):
    return torch.randn(1, 5, 16, device=device)


def test_twice_is_once_and_unswap_restores_exactly():
    model = Mixed()
    before = snapshot(model)
    report = ff.swap(model)
    once = snapshot(model)
    assert once != before
    assert ff.swap(model) == report and snapshot(model) == once
    ff.unswap(model)
    assert snapshot(model) == before


def test_switches_limit_the_swap_and_add_up():
    model = Mixed()
    report = ff.swap(model, attention=False, blocks=False)
    assert set(report.swapped) == {"block.norm", "layer", "layer.norm1", "layer.norm2", "norm"}
    assert ff.swap(model).swapped.keys() == ff.swap(Mixed()).swapped.keys()
    report = ff.swap(Mixed(), norm=False, blocks=False)
    assert set(report.swapped) == {"block.attn", "layer", "layer.self_attn"}


def test_strict_raises_and_leaves_the_model_untouched():
    model = Mixed()
    model.block.attn.flash = False
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"block\.attn .* `flash` is False"):
        ff.swap(model, strict=True)
    assert snapshot(model) == before
    with pytest.raises(ValueError, match="no attention"):
        ff.swap(nn.LayerNorm(4), strict=True)
    with pytest.raises(ValueError, match="attention=False"):
        ff.swap(model, strict=True, attention=False)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got OrderedDict"):
        ff.swap(model.state_dict())


def test_report_prints_one_row_for_repeated_layers():
    model = nn.Sequential(Block(), Block(), Block())
    model[2].attn.flash = False
    header, norms, attention, left, note, summary = str(ff.swap(model, blocks=False)).splitlines()
    assert note.startswith("PyTorch's own norms keep inputs of under 2,000,000 elements")
    assert norms.split() == ["*.norm", "3", "swapped:", "LayerNorm"]
    assert attention.split()[:2] == ["*.attn", "2"] and left.split()[:3] == ["2.attn", "1", "left:"]
    assert header.startswith("module") and summary == "5 swapped, 1 left alone"


def test_random_state_is_left_alone():
    model = Mixed()
    before = torch.get_rng_state(), random.getstate()
    ff.swap(model)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, functools.partial(torch.autocast, "cpu")]
)
def test_the_callers_context_does_not_reach_the_reading(context):
    model = Mixed().bfloat16()
    with context():
        assert ff.swap(model) == ff.swap(Mixed())


def test_default_dtype_does_not_reach_the_reading(request):
    expected = ff.swap(Mixed())
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    assert ff.swap(Mixed()) == expected and torch.get_default_dtype() == torch.bfloat16


def test_module_that_cannot_be_examined_is_reported():
    norm = OptionalBiasNorm(8)
    norm.weight = nn.UninitializedParameter()
    assert "could not be examined" in ff.swap(norm).skipped[""]


def test_equal_modules_share_one_reading():
    model = nn.Sequential(*(OptionalBiasNorm(width) for width in (8, 8, 9, 8)))
    ff.swap(model)
    matches = {
        each for module in model for each in vars(module).values() if type(each) is formula.Match
    }
    assert len(matches) == 2


def test_snapshot_puts_back_exactly_what_was_swapped():
    model = Mixed()
    report = ff.swap(model.block, norm=False, backend="triton")
    before, put_back = snapshot(model), api.snapshot(model)
    for change in (ff.unswap, ff.swap):
        change(model)
        put_back()
        assert snapshot(model) == before
    assert api.report_of(model.block) == report and report.attention == {"attn"}


def test_optimiser_made_before_and_state_dicts(model, x, launches):
    original = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, original)]
    parameters = list(model.parameters())
    ff.swap(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    for each, optimiser in zip((model, original), optimisers, strict=True):
        for _ in range(2):
            step(each, lambda m: m(x))
            optimiser.step()
    assert ran(launches) == ALL
    assert list(model.state_dict()) == list(original.state_dict())
    assert_same(dict(model.state_dict()), dict(original.state_dict()))
    Mixed().load_state_dict(model.state_dict())
    model.load_state_dict(Mixed().state_dict())


@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_on_every_module_see_and_do_the_same(when, model, x):
    def run(model):
        seen = []

        def hook(name, module, args, out):
            seen.append(name)
            return out + 0.1 if isinstance(out, torch.Tensor) else None

        for name, module in model.named_modules():
            module.register_forward_hook(functools.partial(hook, name))
        return seen

    swapped = copy.deepcopy(model)
    if when == "after":
        ff.swap(swapped)
    seen, wanted = run(swapped), run(model)
    ff.swap(swapped)
    assert_same(swapped(x), model(x))
    assert seen == wanted


@pytest.mark.parametrize("name", ["norm1", "norm2", "linear1", "linear2", "dropout", "dropout2"])
def test_one_hook_inside_a_fused_block_still_acts(name, model, x):
    original, swapped, _ = twins(model.layer, attention=False)
    for layer in (original, swapped):
        getattr(layer, name).register_forward_hook(lambda module, args, out: out.sin())
    assert_same(swapped(x), original(x))


def test_forward_on_the_instance(model, x, launches):
    hooks = pytest.importorskip("accelerate.hooks")
    expected = model.block(x)
    hooks.add_hook_to_module(model.block.norm, hooks.ModelHook())
    model.block.attn.forward = functools.partial(type(model.block.attn).forward, model.block.attn)
    report = ff.swap(model.block)
    assert list(report.swapped) == ["norm"] and "on the instance" in report.skipped["attn"]
    assert_same(model.block(x), expected)
    assert len(launches) == 1
    ff.unswap(model)
    assert torch.equal(model.block(x), expected) and len(launches) == 1


def test_copies_stay_swapped_and_are_independent(model, x, launches):
    expected = model(x)
    ff.swap(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    ff.unswap(model)
    for each in copies:
        launches.clear()
        assert_same(each(x), expected)
        assert ran(launches) == ALL


LOADER = """
import sys, torch
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches
with ff.interpret(), record_launches() as launches:
    torch.testing.assert_close(model(inputs)[0], expected)
print(*{launch.name for launch in launches})
"""


def kernels_run_in_a_new_process(model, inputs, folder):
    """Pickle the swapped model, and compare it elsewhere with how it ran before the swap."""
    expected = model(inputs)[0]
    ff.swap(model)
    torch.save((model, inputs, expected), folder / "model.pt")
    command = [sys.executable, "-c", LOADER, folder / "model.pt"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_pickle_into_a_new_process(tmp_path):
    names = kernels_run_in_a_new_process(Mixed(), torch.randn(1, 5, 16), tmp_path)
    assert all(family in names for family in ALL)


def test_built_on_meta_then_loaded_and_cast(model, x, device, launches):
    with torch.device("meta"):
        empty = Mixed()
        assert not ff.swap(empty, strict=True).skipped
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    assert_same(empty(x), model(x))
    launches.clear()
    assert_same(empty.to(torch.bfloat16)(x.bfloat16()), model.bfloat16()(x.bfloat16()), 0.03)
    assert ran(launches) == ALL


def test_without_kernels_the_results_are_bitwise_the_same():
    original, swapped, _ = twins(Mixed())
    x = torch.randn(2, 5, 16)
    assert torch.equal(swapped(x), original(x))
    with torch.no_grad():
        assert torch.equal(swapped.eval()(x), original.eval()(x))


def test_autocast(model, x, device, launches):
    original, swapped, _ = twins(model)
    assert_same_step(
        swapped, original, torch.autocast(device.type, torch.bfloat16)(lambda m: m(x)), 0.03
    )
    assert ran(launches) == ALL


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, model, x, launches):
    original, swapped, _ = twins(model)
    x.requires_grad_()
    assert_same_step(swapped, original, lambda m: checkpoint(m, x, use_reentrant=reentrant))
    assert ran(launches) == ALL


def test_compile_fullgraph(model, x, launches):
    original, swapped, _ = twins(model, backend="triton")
    step(swapped, lambda m: m(x))
    eager = sorted(launch.name for launch in launches)
    launches.clear()
    swapped.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(swapped, original, lambda m: m(x))
    assert sorted(launch.name for launch in launches) == eager


def test_model_that_was_compiled_and_run_before_the_swap(device, launches):
    torch.compiler.reset()
    compiled = torch.compile(Block().to(device), backend="eager")
    x = torch.randn(1, 5, 16, device=device)
    expected = compiled(x)
    ff.swap(compiled, strict=True, backend="triton")
    assert_same(compiled(x), expected)
    assert ran(launches) == {"attention", "norm"}
    ff.unswap(compiled)
    launches.clear()
    assert torch.equal(compiled(x), expected) and not launches


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_reported():
    report = ff.swap(
        nn.Sequential(nn.LayerNorm(4), torch.jit.script(nn.Sequential(nn.LayerNorm(4))))
    )
    assert list(report.swapped) == ["0"] and list(report.skipped) == ["1"]


def test_lora_on_torch_nn_layers(model, x, launches):
    peft = pytest.importorskip("peft")
    targets = ["self_attn", "linear1", "linear2"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    original, swapped, _ = twins(peft.get_peft_model(model, config), strict=True)
    assert_same_step(swapped, original, lambda m: m(x))
    assert ran(launches) >= {"attention", "norm"}


def test_parametrisation_added_after_the_swap(device, launches):
    module = nn.MultiheadAttention(16, 2, device=device)
    ff.swap(module)
    parametrizations.weight_norm(module, "in_proj_weight")
    x = torch.randn(5, 16, device=device)
    out = module(x, x, x, need_weights=False)[0]
    count = len(launches)
    ff.unswap(module)
    assert_same(out, module(x, x, x, need_weights=False)[0])
    assert len(launches) == count > 0 and not isinstance(module, ff.MultiheadAttention)


def test_only_repr_shows_the_swap():
    """`Trainer` decides by `_get_name` whether to shift the labels."""
    ff.swap(norm := nn.LayerNorm(8))
    assert norm._get_name() == "LayerNorm" and repr(norm) == f"Fused{nn.LayerNorm(8)!r}"
