"""Swapped reference models, ours and pasted ones, against their naive selves."""

import copy
import functools
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedformer import FallbackWarning
from fusedformer.transformer import FusedMultiHeadedAttention, MultiHeadedAttention
from fusedformer.transformer.swap.api import swap, unswap
from tests.transformer.reference import pasted, tiny

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

MODELS = {
    "encoder-decoder": (lambda: tiny.encoder_decoder(2), tiny.masked_pairs),
    "encoder-decoder, rope, tied": (
        lambda: tiny.encoder_decoder(positions="rope", tie_embeddings=True),
        tiny.masked_pairs,
    ),
    "pasted encoder-decoder": (lambda: tiny.shaken(pasted.Seq2Seq()), tiny.masked_pairs),
    "gpt": (tiny.gpt, tiny.text),
    "gpt, rope": (lambda: tiny.gpt(positions="rope", scale_by="head_size", n_layer=1), tiny.text),
    "pasted notebook gpt": (lambda: tiny.shaken(pasted.LanguageModel()), tiny.text),
    "pasted script gpt": (lambda: tiny.shaken(pasted.LanguageModel(pasted.ScriptHead)), tiny.text),
}
PASTED = ["pasted encoder-decoder", "pasted notebook gpt"]


def prepare(name, device="cpu", **options):
    build, batch = MODELS[name]
    naive, arguments = build().to(device), batch(device)
    fused = copy.deepcopy(naive)
    report = swap(fused, **options)
    assert not report.skipped or options
    return naive, fused, lambda model: tiny.first(model(*arguments))


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_all_gradients(name, device, launches):
    naive, fused, run = prepare(name, device)
    tiny.require_same(tiny.results(fused, run), naive, run)
    assert tiny.ran(launches, "attention", "norm", "activation")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["encoder-decoder", "gpt"])
def test_half_precision(name, dtype, device, launches):
    naive, fused, run = prepare(name, device)
    naive, fused = (tiny.decided(model).to(dtype) for model in (naive, fused))
    tiny.require_same(tiny.results(fused, run), naive, run)
    assert tiny.ran(launches, "attention", "norm", "activation")


@pytest.mark.parametrize("name", PASTED)
def test_autocast(name, device, launches):
    naive, fused, run = prepare(name, device)
    naive, fused = tiny.decided(naive), tiny.decided(fused)
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16)
    with autocast():
        actual = tiny.results(fused, run)
        assert actual["out"].dtype == run(copy.deepcopy(naive)).dtype
    tiny.require_same(actual, naive, run, dtype=torch.bfloat16, around=autocast)
    assert tiny.ran(launches, "attention", "norm", "activation")


@pytest.mark.parametrize("name", ["pasted encoder-decoder", slow("encoder-decoder"), "gpt"])
def test_sgd_steps_with_an_optimiser_made_before_the_swap(name, device, launches):
    build, batch = MODELS[name]
    naive, arguments = build().to(device), batch(device)
    fused = copy.deepcopy(naive)
    parameters, keys = list(fused.parameters()), list(fused.state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (naive, fused)]
    swap(fused, strict=True)
    assert all(a is b for a, b in zip(parameters, fused.parameters(), strict=True))
    assert keys == list(fused.state_dict())
    for _ in range(3):
        for model, optimizer in zip((naive, fused), optimizers, strict=True):
            optimizer.zero_grad()
            tiny.first(model(*arguments)).sin().mean().backward()
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), naive.state_dict())
    assert tiny.ran(launches, "attention", "norm")


def test_one_attention_and_two_norm_launches_a_block(device, launches):
    _, fused, run = prepare("pasted notebook gpt", device)
    with torch.no_grad():
        run(fused)
    count = lambda kind: sum(kind in launch.name for launch in launches)  # noqa: E731
    assert (count("attention"), count("norm")) == (2, 5)
    assert count("activation") == (0 if device.type == "cuda" else 2)  # cuBLAS does the ReLU.


@pytest.mark.parametrize("name", PASTED)
@pytest.mark.parametrize("off", ["attention", "norm", "blocks"])
def test_each_part_can_be_left_out(name, off):
    naive, fused, run = prepare(name, **{off: False})
    torch.testing.assert_close(run(fused), run(naive))
    assert not swap(fused).skipped
    torch.testing.assert_close(run(fused), run(naive))


@pytest.mark.parametrize("name", PASTED)
def test_a_hook_on_any_module_still_takes_effect(name):
    naive, fused, run = prepare(name)
    for path, _ in naive.named_modules():
        handles = [
            model.get_submodule(path).register_forward_hook(lambda _, __, y: tiny.first(y) * 0.5)
            for model in (naive, fused)
        ]
        torch.testing.assert_close(run(fused), run(naive), msg=path)
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize("name", PASTED)
def test_each_dropout_is_read_at_call_time(name):
    naive, fused, run = prepare(name)
    for path, module in naive.named_modules():
        if isinstance(module, nn.Dropout):
            both = [model.get_submodule(path) for model in (naive, fused)]
            for training in (True, False):
                for dropout in both:
                    dropout.train(training).p = 1.0
                torch.testing.assert_close(run(fused), run(naive), msg=path)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("name", PASTED)
def test_lora_adapters_take_effect(name, before):
    peft = pytest.importorskip("peft")
    naive, fused, run = prepare(name)
    if before:
        unswap(fused)
    targets = [path for path, module in naive.named_modules() if type(module) is nn.Linear]
    for model in (naive, fused):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    assert not swap(fused).skipped
    torch.testing.assert_close(run(fused), run(naive))


@pytest.mark.parametrize("name", PASTED)
def test_copies_and_unswap(name):
    naive, fused, run = prepare(name)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert [type(m) for m in twin.modules()] == [type(m) for m in fused.modules()]
        assert torch.equal(run(twin), run(fused))
    unswap(fused)
    assert [type(m) for m in fused.modules()] == [type(m) for m in naive.modules()]
    assert torch.equal(run(fused), run(naive))


@pytest.mark.parametrize("name", PASTED)
def test_swapped_on_meta_then_loaded(name):
    naive, _, run = prepare(name)
    with torch.device("meta"):
        fused = MODELS[name][0]()
    assert not swap(fused, strict=True).skipped
    fused.to_empty(device="cpu").load_state_dict(naive.state_dict())
    torch.testing.assert_close(run(fused), run(naive))


def test_loading_a_tril_that_is_not_causal_takes_effect(device, launches):
    naive, fused, run = prepare("pasted notebook gpt", device)
    run(fused)
    naive.blocks[1].sa.heads[0].tril[5, 0] = 0
    fused.load_state_dict(naive.state_dict())
    torch.testing.assert_close(run(fused), run(naive))
    assert tiny.ran(launches, "attention")


def test_a_setting_changed_after_the_swap_takes_effect():
    naive, fused, run = prepare("gpt")
    for model in (naive, fused):
        model.blocks[0].sa.heads[1].scale = 3.0
    torch.testing.assert_close(run(fused), run(naive))


def test_a_share_of_the_heads_still_runs_the_kernel(device, launches):
    modules = [pasted.Attention(4, 16).eval().to(device) for _ in range(2)]
    swap(modules[1])
    halves = [nn.Linear(16, 8), nn.Linear(16, 8), nn.Linear(16, 8), nn.Linear(8, 16)]
    for module in modules:
        module.h, module.linears = 2, nn.ModuleList(halves).to(device)
    x = torch.randn(2, 5, 16, device=device)
    torch.testing.assert_close(*(module(x, x, x) for module in modules))
    assert tiny.ran(launches, "attention")


def test_swap_leaves_every_random_state_alone():
    models = [MODELS[name][0]() for name in PASTED]
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    swap(nn.ModuleList(models))
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


@pytest.mark.parametrize("name", [slow("encoder-decoder, rope, tied"), *PASTED])
@pytest.mark.slow
def test_compile(name, device, launches):
    naive, fused, run = prepare(name, device)
    torch._dynamo.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    tiny.require_same(tiny.results(fused, run), naive, run)
    assert tiny.ran(launches, "attention", "norm", "activation")


@pytest.mark.slow
@pytest.mark.parametrize("name", PASTED)
def test_one_compiled_graph_serves_all_lengths(name, device, launches):
    naive, fused, _ = prepare(name, device)
    torch._dynamo.reset()
    fused.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 9):
        source, target = (
            tiny.sentences([length, 3], device),
            tiny.sentences([length + 2, 4], device),
        )
        masks = (source != 0)[:, None], (target != 0)[:, None]
        batch = (source,) if "gpt" in name else (source, target, *masks)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            torch.testing.assert_close(fused(*batch), naive(*batch))
    assert tiny.ran(launches, "attention", "norm", "activation")


@pytest.mark.slow
def test_checkpointing_repeats_the_dropout(device, launches):
    model = pasted.LanguageModel().to(device)
    swap(model)
    tokens, _ = tiny.text(device)
    found = []
    for run in (lambda m: m(tokens), lambda m: checkpoint(m, tokens, use_reentrant=False)):
        torch.manual_seed(3)
        found.append(tiny.results(model, run))
    torch.testing.assert_close(*found)
    assert not torch.equal(found[0]["out"], model(tokens)[0])
    assert tiny.ran(launches, "attention", "norm")


@pytest.mark.parametrize("cls", [MultiHeadedAttention, pasted.Attention])
def test_attn_is_never_stale(cls):
    module, x, y = cls(2, 8).eval(), torch.randn(1, 3, 8), torch.randn(1, 4, 8)
    module(y, y, y)
    expected = module.attn
    module(x, x, x)
    swap(module)
    module(y, y, y)
    with pytest.raises(AttributeError, match="keep_attn = True"):
        _ = module.attn
    module.keep_attn = True
    module(y, y, y)
    assert torch.equal(module.attn, expected)
    module.keep_attn = False
    handle = module.dropout.register_forward_hook(lambda *_: None)
    module(x, x, x)
    handle.remove()
    module(y, y, y)
    assert not hasattr(module, "attn")
    unswap(module)
    assert module.attn is None


@pytest.mark.parametrize("mask_shape", [None, (2, 1, 7), (2, 5, 7), (1, 5, 7), (1, 7)])
def test_the_fused_module_by_itself(mask_shape, device, launches):
    naive = tiny.shaken(MultiHeadedAttention(2, 16)).to(device)
    fused = FusedMultiHeadedAttention(2, 16, 0.0).to(device)
    fused.load_state_dict(naive.state_dict())
    inputs = [torch.randn(2, length, 16, device=device) for length in (5, 7, 7)]
    mask = mask_shape and torch.randint(3, mask_shape, device=device) * 0.5

    def run(module):
        return module(*(x.to(module.linears[0].weight.dtype) for x in inputs), mask=mask)

    tiny.require_same(tiny.results(fused, run), naive, run)
    assert tiny.ran(launches, "attention")
    assert swap(fused, strict=True).swapped


def test_a_two_dimensional_mask_means_what_it_meant(device):
    ours, module = MultiHeadedAttention(2, 8), pasted.Attention(2, 8).eval().to(device)
    x, mask = torch.randn(2, 3, 8, device=device), torch.eye(2, 3, device=device)
    expected = module(x, x, x, mask)
    swap(nn.ModuleList([ours.to(device), module]))
    with pytest.warns(FallbackWarning):
        assert torch.equal(module(x, x, x, mask), expected)
    with pytest.raises(ValueError, match=r"\[B, 1, S\]"):
        ours(x, x, x, mask)


def test_float64_runs_the_original_with_a_warning(device):
    naive, fused, run = prepare("gpt", device)
    with pytest.warns(FallbackWarning, match="float64"):
        torch.testing.assert_close(run(fused.double()), run(naive.double()))


def test_a_context_past_the_block_size_is_refused():
    _, fused, _ = prepare("gpt")
    with pytest.raises(ValueError, match="block_size=12"):
        fused(torch.zeros(1, 13, dtype=torch.long))
