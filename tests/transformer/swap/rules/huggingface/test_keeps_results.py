"""Libraries and users reach into a Transformers model. The untouched twin has the right value."""

import pytest
import torch

import fusedformer as ff
from tests.transformer.swap.families import batch, build, transformers
from tests.transformer.swap.helpers import pair_of, ran, same

modeling_llama = pytest.importorskip("transformers.models.llama.modeling_llama")
pytestmark = pytest.mark.filterwarnings("ignore::fusedformer.FallbackWarning")
TOKENS = torch.arange(3, 9)[None]


def llama(implementation="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=41,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        attn_implementation=implementation,
    )
    return transformers.LlamaForCausalLM(config)


def logits(model):
    return model(TOKENS).logits


def test_library_wraps_the_sdpa_entry(monkeypatch):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = registry["sdpa"]
    monkeypatch.setitem(
        registry._local_mapping,
        "sdpa",
        lambda m, q, k, v, *a, **kw: stock(m, q, k, v.flip(2), *a, **kw),
    )
    same(pair_of(llama()), logits)


def test_attention_class_is_patched(monkeypatch):
    earlier, stock = pair_of(llama()), modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *a, **k: (stock(*a, **k)[0] / 2, None)
    )
    same(earlier, logits)
    same(pair_of(llama()), logits)


def test_rope_function_is_patched(monkeypatch):
    pair = pair_of(llama())
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *a, **kw: (q, k))
    same(pair, logits)


def test_hook_reads_eager_weights():
    def weights(model):
        seen = []
        model.model.layers[0].self_attn.register_forward_hook(
            lambda module, args, out: seen.append(out[1])
        )
        logits(model)
        return seen[0]

    same(pair_of(llama("eager")), weights)


def test_output_attentions_set_on_the_config():
    def weights(model):
        model.config.output_attentions = True
        return model(TOKENS).attentions[0]

    same(pair_of(llama("eager")), weights)


def test_backbone_alone_shares_the_config():
    model = llama()
    ff.swap(model.model)
    model.config.use_cache = (
        False  # As Trainer does; with a cache, packed documents see each other.
    )
    assert model.model.config.use_cache is False


def test_hook_above_the_attention_reads_eager_weights_and_their_gradient(launches):
    inputs = batch("bert", "cpu")

    def gradient(model):
        seen, attention = [], model.bert.encoder.layer[0].attention
        attention.register_forward_hook(lambda module, args, out: seen.append(out[1]))
        model(**inputs)
        return torch.autograd.grad(seen[0].square().sum(), attention.self.query.weight)[0]

    same(pair_of(build("bert")), gradient)
    assert "attention" in ran(launches)


def test_hidden_states_do_not_cost_the_kernel(launches):
    same(pair_of(llama("eager")), lambda m: m(TOKENS, output_hidden_states=True).hidden_states[1])
    assert "attention" in ran(launches)


@pytest.mark.parametrize(("first", "second"), [("sdpa", "eager"), ("eager", "sdpa")])
def test_implementation_set_after_the_swap(first, second, launches):
    pair, inputs = pair_of(build("llama", first)), batch("llama", "cpu")
    for model in pair:
        model.set_attn_implementation(second)
    same(pair, lambda m: m(**inputs).logits)
    assert "attention" in ran(launches)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("helper", ["repeat_kv", "rotate_half"])
def test_helper_is_patched_after_the_swap(helper, implementation, monkeypatch):
    pair, inputs = pair_of(build("llama", implementation)), batch("llama", "cpu")
    for home in (modeling_llama, transformers.integrations.sdpa_attention):
        if stock := getattr(home, helper, None):
            monkeypatch.setattr(home, helper, lambda *a, stock=stock: stock(*a).flip(-1))
    same(pair, lambda m: m(**inputs).logits)


def test_library_wraps_the_sdpa_entry_after_the_swap(monkeypatch):
    pair, registry = pair_of(llama()), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = registry["sdpa"]
    monkeypatch.setitem(registry._local_mapping, "sdpa", lambda *a, **k: (-stock(*a, **k)[0], None))
    with pytest.warns(ff.FallbackWarning, match="Transformers' own"):
        same(pair, logits)
