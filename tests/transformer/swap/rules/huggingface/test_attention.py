"""Hugging Face Transformers: every family against `eager`, and the corners of the interface."""

import copy
import sys

import pytest
import torch

import fusedformer as ff
from fusedformer import FallbackWarning
from tests.transformer.swap.families import COMMON, FAMILIES, WITH_ROPE, batch, build, transformers
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, snapshot, twins

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
GENERATORS = [family for family in FAMILIES if family not in ("bert", "vit")]


def slow_unless(quick, families):
    return [
        name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in families
    ]


def check_training(family, padded, device, launches):
    original, swapped, report = twins(build(family).to(device).train(), strict=True)
    assert not report.skipped
    inputs = batch(family, device, padded)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) - {"activation"} == {
        "attention",
        "norm",
        *(["rope"] * (family in WITH_ROPE)),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_training_step_matches_eager(family, device, launches):
    check_training(family, True, device, launches)


@pytest.mark.parametrize("family", slow_unless(["llama"], [*WITH_ROPE, "gpt2", "bert", "t5"]))
def test_unpadded_training_step_matches_eager(family, device, launches):
    check_training(family, False, device, launches)


def check_generation(family, cache, padded, device, launches):
    original, swapped, _ = twins(build(family).to(device).eval())
    inputs = batch(family, device, padded)
    inputs.pop("decoder_input_ids", None)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    out, expected = (model.generate(**inputs, **options) for model in (swapped, original))
    assert torch.equal(out.sequences, expected.sequences)
    assert_same(out.logits, expected.logits)
    assert "attention" in ran(launches)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", slow_unless(["gpt2", "mistral"], GENERATORS))
def test_left_padded_generation_matches_eager(family, cache, device, launches):
    check_generation(family, cache, True, device, launches)


def test_unmasked_prefill_of_a_static_cache_is_top_left(device, launches):
    check_generation("llama", "static", False, device, launches)


def test_model_loaded_with_sdpa_matches_sdpa_on_padding_too(device, launches):
    original, swapped, _ = twins(
        build("llama", "sdpa").to(device), norm=False, rope=False, blocks=False
    )
    inputs = batch("llama", device)
    assert_same(swapped(**inputs).logits, original(**inputs).logits)
    assert ran(launches) == {"attention"}


@pytest.mark.parametrize("family", FAMILIES)
def test_without_kernels_the_original_code_runs(family):
    original, swapped, _ = twins(build(family).eval())
    for padded in (False, True):
        inputs = batch(family, "cpu", padded)
        assert torch.equal(swapped(**inputs).logits, original(**inputs).logits)


def test_users_float_mask_passes_through(device):
    original, swapped, _ = twins(build("t5").encoder.to(device), norm=False, blocks=False)
    inputs = {
        "input_ids": batch("t5", device)["input_ids"],
        "attention_mask": torch.randn(2, 1, 6, 6, device=device),
    }
    assert_same_step(swapped, original, lambda model: model(**inputs).last_hidden_state)


@pytest.mark.parametrize("family", ["llama", "mistral"])  # Without a dense mask, and with one.
@pytest.mark.parametrize("kernels", [True, False])
def test_packed_documents_do_not_leak(family, kernels, device, launches):
    device = device if kernels else "cpu"
    original, swapped, _ = twins(build(family).to(device), norm=False, rope=False)
    ids = torch.randint(3, 40, (1, 7), device=device)
    bounds = torch.tensor([0, 3, 7], dtype=torch.int32, device=device)
    packing = {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": 4,
        "max_length_k": 4,
    }
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=device)
    with ff.interpret(kernels):
        out = swapped(ids, position_ids=positions, **packing).logits
    assert_same(out, torch.cat([original(part).logits for part in ids.split([3, 4], 1)], 1))
    assert bool(launches) == kernels


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_output_attentions_returns_them_and_warns(family, device):
    original, swapped, _ = twins(build(family).to(device), norm=False, rope=False)
    inputs = {**batch(family, device, padded=False), "output_attentions": True}
    with pytest.warns(FallbackWarning, match="output_attentions"):
        weights = swapped(**inputs).attentions
    assert len(weights) == 1
    assert_same(weights, original(**inputs).attentions)


def test_unknown_tensor_goes_to_the_familys_own_function(device, launches):
    original, swapped, _ = twins(build("llama").to(device), norm=False, rope=False, blocks=False)
    inputs = {**batch("llama", device), "head_gates": torch.ones(2)}
    with pytest.warns(FallbackWarning, match="head_gates"):
        assert_same(swapped(**inputs).logits, original(**inputs).logits)
    assert {launch.name for launch in launches} == {"attention_block_mask"}


def test_attention_dropout_acts_in_training_only(device):
    model = build("llama", attention_dropout=0.5).to(device)
    original, swapped, _ = twins(model.eval(), norm=False, rope=False)
    inputs = batch("llama", device, padded=False)
    assert_same(swapped(**inputs).logits, original(**inputs).logits)
    assert not torch.allclose(swapped.train()(**inputs).logits, original(**inputs).logits)


def test_left_padded_decoder_with_a_position_bias(device):
    original, swapped, _ = twins(build("t5").to(device), norm=False, blocks=False)
    inputs = batch("t5", device)
    inputs["decoder_attention_mask"] = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]], device=device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    original, swapped, _ = twins(build("t5", "sdpa").to(device), norm=False, blocks=False)
    assert_same(swapped(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize("name", ["BloomModel", "MPNetModel"])
def test_family_that_bypasses_the_interface_is_reported(name, device):
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**COMMON, vocab_size=40)).to(device).eval()
    with pytest.raises(ValueError, match="its own code"):
        ff.swap(model, strict=True)
    original, swapped, report = twins(model)
    assert any("attention" in name for name in report.skipped)
    assert swapped.config._attn_implementation == "eager"
    inputs = batch("bert", device)
    assert_same(swapped(**inputs).last_hidden_state, original(**inputs).last_hidden_state)


LOOK_ALIKES = {
    "scaled": lambda eager, m, q, k, v, *rest, **kw: eager(m, 1.01 * q, k, v, *rest, **kw),
    "clamped": lambda eager, m, q, k, v, *rest, **kw: eager(m, q.clamp(-9, 9), k, v, *rest, **kw),
    "detached": lambda eager, m, q, k, v, *rest, **kw: eager(m, q, k.detach(), v, *rest, **kw),
    "unmasked": lambda eager, m, q, k, v, mask, **kw: eager(m, q, k, v, None, **kw),
    "own dropout": lambda eager, *args, **kw: eager(*args, **{**kw, "dropout": 0.1}),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_family_with_another_eager_function_is_left(name, monkeypatch):
    model = build("llama")
    home = sys.modules[type(model).__module__]
    eager = home.eager_attention_forward
    monkeypatch.setattr(
        home, "eager_attention_forward", lambda *a, **kw: LOOK_ALIKES[name](eager, *a, **kw)
    )
    report = ff.swap(model)
    assert "eager function" in report.skipped["model.layers.0.self_attn"]
    assert model.config._attn_implementation == "eager"


def test_other_implementations_are_left():
    model = build("llama")
    model.config._attn_implementation = "ring"
    assert "'ring'" in ff.swap(model).skipped["model.layers.0.self_attn"]
    assert model.config._attn_implementation == "ring"


@pytest.mark.parametrize("family", ["t5", "gpt_oss"])
def test_twice_is_once_and_unswap_restores_exactly(family):
    model = build(family)
    before, config = snapshot(model), copy.deepcopy(vars(model.config))
    report = ff.swap(model)
    once = snapshot(model)
    assert vars(model.config) == config
    assert ff.swap(model) == report and snapshot(model) == once
    ff.unswap(model)
    assert snapshot(model) == before and vars(model.config) == config


def test_model_that_shares_the_config_is_not_switched(device, launches):
    model = build("llama").to(device)
    sibling = type(model)(model.config).to(device)
    ff.swap(model)
    sibling(**batch("llama", device))
    assert not launches and sibling.config._attn_implementation == "eager"
    model.config.use_cache = False
    assert not model.model.config.use_cache
    ff.unswap(model)
    assert model.config is sibling.config and not model.config.use_cache


def test_sub_configs_stay_linked(device, launches):
    config = transformers.CLIPConfig(
        text_config={**COMMON, "vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**COMMON, "image_size": 8, "patch_size": 4},
    )
    original, swapped, _ = twins(transformers.CLIPModel(config).to(device), norm=False, strict=True)
    assert swapped.config.text_config is swapped.text_model.config
    inputs = {**batch("vit", device), **batch("bert", device)}
    assert_same_step(swapped, original, lambda model: model(**inputs).logits_per_image)
    assert ran(launches) == {"attention"}
    swapped = copy.deepcopy(swapped)
    ff.unswap(swapped)
    assert swapped.config.text_config is swapped.text_model.config
    assert swapped.config.text_config._attn_implementation == "sdpa"


def test_swapping_or_unswapping_a_part(device, launches):
    original = build("llama").to(device)
    inputs = batch("llama", device, padded=False)
    model = copy.deepcopy(original)
    ff.swap(model.model.layers[0], norm=False, rope=False, blocks=False, strict=True)
    assert_same(model(**inputs).logits, original(**inputs).logits)
    assert ran(launches) == {"attention"}
    model = twins(original, norm=False)[1]
    ff.unswap(model.model.layers[0])
    assert_same(model(**inputs).logits, original(**inputs).logits)


def test_small_blocks_are_fused_and_their_look_alikes_left(monkeypatch):
    assert "GELU" in ff.swap(build("gpt2")).swapped["transformer.h.0.mlp.act"]
    assert "ReLU" in ff.swap(build("t5")).swapped["encoder.block.0.layer.1.DenseReluDense"]
    assert "residual" in ff.swap(build("bert")).swapped["bert.encoder.layer.0.output"]

    def drops_the_sum(self, x, residual):
        return self.LayerNorm(self.dropout(self.dense(x) + residual))

    def clipped(self, x):
        return (0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))).clamp(max=10)

    bert, gpt2 = build("bert"), build("gpt2")
    monkeypatch.setattr(type(bert.bert.encoder.layer[0].output), "forward", drops_the_sum)
    monkeypatch.setattr(type(gpt2.transformer.h[0].mlp.act), "forward", clipped)
    assert list(ff.swap(bert).skipped) == ["bert.encoder.layer.0.output"]
    assert list(ff.swap(gpt2).skipped) == ["transformer.h.0.mlp.act"]


def test_a_swiglu_block_is_fused_and_a_clipped_one_left(device, launches, monkeypatch):
    original = build("llama").model.layers[0].mlp.to(device)
    mlp = twins(original)[1]
    x = torch.randn(2, 3, mlp.hidden_size, device=device)
    assert_same(mlp(x), original(x))
    assert [launch.name for launch in launches] == ["gated_activation"]
    mlp.act_fn.register_forward_hook(lambda module, inputs, out: out * 0)
    assert not mlp(x).any()

    def clipped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=70.0)) * self.up_proj(x))

    monkeypatch.setattr(type(original), "forward", clipped)
    assert "`clamp`" in ff.swap(original).skipped[""]
