"""Flash attention, flex attention, `generate_batch` and the registered name."""

import copy
import functools

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from fusedformer.kernels.runtime.plans.cache import observe_calls
from tests.support import naive_flash_attn
from tests.transformer.swap.families import COMMON, GROUPED, batch, build, transformers
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, randomise, twins
from tests.transformer.swap.rules.huggingface.test_attention import slow_unless
from tests.transformer.swap.rules.huggingface.test_masks import ONLY_ATTENTION, Squares, inputs_of

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def flash_attn(monkeypatch):
    """Make Transformers load the stand-in."""
    library, home = (
        naive_flash_attn.install(monkeypatch),
        transformers.modeling_flash_attention_utils,
    )

    def load(*args, **kwargs):
        functions = library.flash_attn_func, library.flash_attn_varlen_func
        return *functions, library.flash_attn_with_kvcache, home._pad_input, home._unpad_input

    monkeypatch.setattr(home, "_lazy_imports", load)
    monkeypatch.setattr(home, "_loaded_implementation", None)
    monkeypatch.setattr(transformers.PreTrainedModel, "_flash_attn_can_dispatch", lambda *a, **k: 1)
    monkeypatch.setattr(transformers.modeling_utils, "is_kernels_available", lambda: False)
    return library


def only_ours(library, launches, run):
    """`run`, which for a swapped model has to launch our kernels and not to call the library."""

    def checked(model):
        before = len(library.calls), len(launches)
        out = run(model)
        is_swapped = hasattr(type(model.base_model), "_swap")
        assert (len(library.calls) == before[0]) == (len(launches) > before[1]) == is_swapped
        return out

    return checked


@pytest.mark.parametrize(
    ("family", "kind"),
    [("mistral", kind) for kind in ("plain", "left", "packed", "flattened")]
    + [slow("gemma2", "right"), slow("bert", "right")],
)
def test_flash_training(family, kind, flash_attn, device, launches):
    model = build(family, "flash_attention_2").to(device)
    original, swapped, _ = twins(model, strict=True, **ONLY_ATTENTION)
    inputs = inputs_of(kind, device)
    if kind == "packed":  # Flash attention finds documents in a single row, even with a cache.
        inputs = {name: x.view(1, -1) for name, x in inputs.items()}
    if kind == "flattened":
        inputs |= {"max_length_q": 9, "max_length_k": 9}
    run = only_ours(flash_attn, launches, lambda model: model(**inputs).logits)
    assert_same_step(swapped, original, run)


def test_flash_generation(flash_attn, device, launches):
    original, swapped, _ = twins(build("mistral", "flash_attention_2").to(device), **ONLY_ATTENTION)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    inputs = batch("mistral", device)
    run = only_ours(flash_attn, launches, lambda model: model.generate(**inputs, **options).logits)
    assert_same(run(swapped), run(original))


def test_flash_applies_sinks_only_if_the_library_does(flash_attn, device, launches, monkeypatch):
    eager = build("gpt_oss").to(device)
    inputs = batch("gpt_oss", device, padded=False)

    def with_flash():
        monkeypatch.setattr(
            transformers.modeling_flash_attention_utils, "_loaded_implementation", 0
        )
        model = copy.deepcopy(eager)
        model.config._attn_implementation = "flash_attention_3"
        return twins(model, **ONLY_ATTENTION)[:2]

    original, swapped = with_flash()
    assert_same(swapped(**inputs).logits, original(**inputs).logits)
    # Transformers tells by the signature of this function.
    flash_attn.flash_attn_varlen_func = lambda window_size, s_aux: None
    assert_same_step(with_flash()[1], eager, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention"}


def test_patched_flash_function_is_called(flash_attn, device, launches):
    stock = flash_attn.flash_attn_func
    flash_attn.flash_attn_func = functools.wraps(stock)(lambda *a, **k: -stock(*a, **k))
    original, swapped, _ = twins(build("llama", "flash_attention_2").to(device), **ONLY_ATTENTION)
    inputs = inputs_of("plain", device)
    with pytest.warns(ff.FallbackWarning, match="library's own"):
        assert_same(swapped(**inputs).logits, original(**inputs).logits)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("family", "kind"), [("mistral", "packed"), slow("gemma2", "left"), slow("bert", "right")]
)
def test_flex(family, kind, device, launches, monkeypatch):
    # Flex's own uncompiled path is the reference. On a CPU it has no backward pass, so the
    # gradients are those of `eager` at the real tokens.
    monkeypatch.setattr(
        transformers.masking_utils, "create_block_mask",
        lambda _compile, **given: create_block_mask(**given),
    )  # fmt: skip
    monkeypatch.setattr(
        transformers.integrations.flex_attention, "compile_friendly_flex_attention",
        lambda *args, training, **kwargs: flex_attention(*args, **kwargs),
    )  # fmt: skip
    eager = build(family, use_cache=False).to(device)
    model = copy.deepcopy(eager)
    model.config._attn_implementation = "flex_attention"
    original, swapped, _ = twins(model, strict=True, **ONLY_ATTENTION)
    inputs = inputs_of(kind, device)
    with torch.no_grad():
        assert_same(swapped(**inputs).logits, original(**inputs).logits)
    assert ran(launches) == {"attention"}
    real = inputs.get("attention_mask", slice(None))
    assert_same_step(swapped, eager, lambda model: model(**inputs).logits[real])


def generate_batch(model, **limits):
    """Prompts that take several steps and pages, with the log-probabilities of what follows."""
    settings = transformers.GenerationConfig(
        max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    page = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    config = transformers.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=16, use_cuda_graph=False, return_logprobs=True,
        **{page: 16} | limits,
    )  # fmt: skip
    prompts = [list(range(3, 22)), [8, 9, 10], list(range(39, 24, -1))]
    out = model.generate_batch(prompts, settings, config, progress_bar=False)
    results = sorted(out.values(), key=lambda result: result.prompt_ids)
    assert [len(result.generated_tokens) for result in results] == [3] * 3
    return [
        torch.tensor([getattr(r, name) for r in results])
        for name in ("generated_tokens", "logprobs")
    ]


@pytest.mark.parametrize(
    ("family", "implementation"), [("llama", "sdpa"), ("mistral", "sdpa"), slow("gpt_oss", "eager")]
)
@pytest.mark.slow
def test_generate_batch(family, implementation, device, launches):
    model = build(family, implementation).to(device).eval()
    original, swapped, _ = twins(model, **ONLY_ATTENTION)
    calls = []
    with observe_calls(lambda name, arguments: calls.append((name, arguments))):
        out = generate_batch(swapped)
    assert_same(out, generate_batch(original))
    assert ran(launches) == {"attention"}
    tables = [given["block_table"] for name, given in calls if name == "varlen_attention"]
    # A sliding layer keeps its window in a ring, which Transformers puts in order for us.
    assert tables and any(table is not None for table in tables) == (family != "mistral")


@pytest.mark.slow
def test_generate_batch_with_flash(flash_attn, device, launches, monkeypatch):
    home = transformers.generation.continuous_batching.initialization
    monkeypatch.setattr(home, "is_torch_xpu_available", lambda: True)  # Tables need some GPU.
    model = build("llama", "flash_attention_2").to(device).eval()
    original, swapped, _ = twins(model, **ONLY_ATTENTION)
    run = only_ours(flash_attn, launches, lambda m: generate_batch(m, max_blocks_per_request=4))
    assert_same(run(swapped), run(original))
    assert "kv_cache_append" in {launch.name for launch in launches}


@pytest.fixture
def registered(monkeypatch):
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))
    ff.register()


@pytest.mark.parametrize(
    "family", slow_unless(["gemma2"], ["mistral", "gemma2", "gpt_oss", "t5", "vit"])
)
@pytest.mark.parametrize("kernels", [True, False])
def test_registered_name_matches_eager(family, kernels, registered, device, launches, tmp_path):
    device = device if kernels else "cpu"
    eager = build(family).to(device)
    eager.save_pretrained(tmp_path)
    options = {"experts_implementation": "eager"} if family == "gpt_oss" else {}
    options["use_kernels"] = False
    model = type(eager).from_pretrained(tmp_path, attn_implementation="fusedformer", **options)
    inputs = batch(family, device)
    real = inputs["attention_mask"].bool() if family not in ("t5", "vit") else slice(None)
    with ff.interpret(kernels):
        assert_same_step(model.to(device), eager, lambda model: model(**inputs).logits[real])
    assert ran(launches) == ({"attention"} if kernels else set())


def test_registered_name_builds_no_square_and_may_be_swapped(registered, device, launches):
    model, inputs = build("mistral", "fusedformer").to(device), inputs_of("right", device)
    with Squares() as squares:
        before = model(**inputs).logits
    assert not squares.found
    assert not ff.swap(model, strict=True).skipped
    assert_same(model(**inputs).logits, before)


def test_registered_name_returns_weights(registered, device):
    model, eager = build("llama", "fusedformer").to(device), build("llama").to(device)
    model.load_state_dict(eager.state_dict())
    inputs = {**inputs_of("plain", device), "output_attentions": True}
    with pytest.warns(ff.FallbackWarning, match="output_attentions"):
        assert_same(model(**inputs).attentions, eager(**inputs).attentions)


def test_registered_name_keeps_a_family_that_bypasses_the_interface_right(registered, device):
    eager, model = (
        transformers.BloomModel(transformers.BloomConfig(**COMMON, attn_implementation=name))
        for name in ("eager", "fusedformer")
    )
    model.load_state_dict(eager.state_dict())
    inputs = inputs_of("left", device)
    assert_same(*(m.to(device)(**inputs).last_hidden_state for m in (model, eager)))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_gemma_4_is_decided_layer_by_layer(implementation, device, launches):
    config = transformers.Gemma4TextConfig(
        **GROUPED | {"num_hidden_layers": 2}, sliding_window=3, global_head_dim=512,
        layer_types=["sliding_attention", "full_attention"], vocab_size_per_layer_input=40,
        hidden_size_per_layer_input=4, attn_implementation=implementation,
    )  # fmt: skip
    model = randomise(transformers.Gemma4ForCausalLM(config)).to(device)
    original, swapped, report = twins(model, **ONLY_ATTENTION)
    assert report.attention == {"model.layers.0.self_attn"}
    assert "512" in report.skipped["model.layers.1.self_attn"]
    inputs = inputs_of("left", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits, tolerance=2e-4)
    assert ran(launches) == {"attention"}


def test_sinks_that_are_spelled_as_a_factor(device, launches):
    config = transformers.GraniteSWAConfig(**GROUPED, attn_implementation="eager")
    model = randomise(transformers.GraniteSWAForCausalLM(config)).to(device)
    original, swapped, _ = twins(model, strict=True, **ONLY_ATTENTION)
    inputs = inputs_of("left", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention"}
