"""Masks reach the kernel as what they mean, and are what they were for everybody else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedformer as ff
from tests.transformer.swap.families import batch, build, transformers
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, twins

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
ONLY_ATTENTION = {"norm": False, "rope": False, "blocks": False}
IMPLEMENTATIONS = ["sdpa", "eager"]
LENGTH = 11  # No other size of the models equals it.


class Squares(TorchDispatchMode):
    """Collects the ops that allocate a value for each query and key."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        for x in tree_leaves(out):
            is_matrix = isinstance(x, torch.Tensor) and x.ndim >= 2 and x.shape[-2] == LENGTH
            if is_matrix and x.shape[-1] in (LENGTH, LENGTH + 1) and all(x.stride()[-2:]):
                self.found.append(op)
        return out


def pair(family, implementation, device, **options):
    model = build(family, implementation, num_hidden_layers=2, use_cache=False, **options)
    return twins(model.to(device), **ONLY_ATTENTION)[:2]


def inputs_of(kind, device):
    ids = torch.randint(3, 40, (2, LENGTH), device=device)
    index = torch.arange(LENGTH, device=device)
    lengths = torch.tensor([[LENGTH], [4]], device=device)
    cuts = torch.tensor([0, 5, LENGTH, LENGTH + 2, 2 * LENGTH], dtype=torch.int32, device=device)
    positions = torch.cat([index[:n] for n in cuts.diff().tolist()]).view(2, -1)
    more = {
        "plain": {},
        "right": {"attention_mask": index < lengths},
        "left": {"attention_mask": (index < lengths).flip(1)},
        "packed": {"position_ids": positions},
        "flattened": {"position_ids": positions, "cu_seq_lens_q": cuts, "cu_seq_lens_k": cuts},
    }
    return {"input_ids": ids, **more[kind]}


def count_packs(launches):
    return sum(launch.name == "attention_block_mask" for launch in launches)


@pytest.mark.parametrize("kind", ["plain", "right", "left", "packed", "flattened"])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_window_padding_and_packing_build_no_square(implementation, kind, device, launches):
    original, swapped = pair("mistral", implementation, device)
    inputs = inputs_of(kind, device)
    with Squares() as squares:
        swapped(**inputs)
    assert not squares.found
    assert count_packs(launches) == (kind in ("left", "right"))
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention"}


def test_the_unswapped_model_does_build_squares():
    with Squares() as squares:
        build("mistral", "sdpa")(**inputs_of("plain", "cpu"))
    assert squares.found


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_bidirectional_window(implementation, device, launches):
    original, swapped = pair("mistral", implementation, device, is_causal=False)
    inputs = inputs_of("right", device)
    with Squares() as squares:
        swapped(**inputs)
    assert not squares.found and ran(launches) == {"attention"}
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_static_cache_builds_no_square(implementation, device, launches):
    original, swapped = pair("mistral", implementation, device, sliding_window=None)
    options = {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    options |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    inputs = inputs_of("left", device)
    with Squares() as squares:
        out = swapped.generate(**inputs, **options)
    assert not squares.found and ran(launches) == {"attention"}
    assert_same(out.logits, original.generate(**inputs, **options).logits)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_prefill_in_chunks(family, cache, device, launches):
    inputs = inputs_of("left", device)

    @torch.no_grad()
    def last_chunk(model):
        size = {"max_cache_len": 16} if cache == "StaticCache" else {}
        held = {"past_key_values": getattr(transformers, cache)(config=model.config, **size)}
        for start, stop in ((0, 2), (2, 8), (8, LENGTH)):
            ids, mask = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
            out = model(ids, attention_mask=mask, use_cache=True, **held)
        return out.logits

    original, swapped = pair(family, "sdpa", device)
    assert_same(last_chunk(swapped), last_chunk(original))
    assert ran(launches) == {"attention"}


def test_users_mask_is_prepared_once(device, launches):
    original, swapped = pair("llama", "sdpa", device)
    inputs = inputs_of("plain", device)
    inputs["attention_mask"] = torch.rand(2, 1, LENGTH, LENGTH, device=device) < 0.5
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert count_packs(launches) == 1


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_unknown_pattern_is_prepared_once(implementation, device, launches, monkeypatch):
    original, swapped = pair("mistral", implementation, device)
    strided = lambda width: lambda batch, head, query, key: (query - key) % width == 1  # noqa: E731
    monkeypatch.setattr(transformers.masking_utils, "sliding_window_overlay", strided)
    inputs = inputs_of("left", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert count_packs(launches) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_hooks_read_and_write_the_mask(implementation, mode, device):
    inputs = inputs_of("left", device)

    def run(model):
        seen = []

        def hide_a_key(layer, args, kwargs):
            mask = kwargs["attention_mask"]
            seen.append(mask.clone())
            mask[..., -2] = False if mask.dtype == torch.bool else -1e9

        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        with mode():
            return model(**inputs).logits, seen[0]

    (wanted, wanted_mask), (out, mask) = map(run, pair("mistral", implementation, device))
    assert torch.equal(mask, wanted_mask)
    assert_same(out, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_without_a_square(reentrant, device, launches):
    options = {"attn_pdrop": 0.3}
    _, swapped = pair("gpt2", "sdpa", device, **options)  # It passes the mask by position.
    plain = twins(swapped.train(), **ONLY_ATTENTION)[1]
    swapped.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = inputs_of("packed", device)

    def run(model):
        torch.manual_seed(3)
        return model(**inputs).logits

    with Squares() as squares:
        assert_same_step(swapped, plain, run)
    assert not squares.found and ran(launches) == {"attention"}


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_layers_compiled_one_by_one(implementation, device, launches):
    original, swapped = pair("mistral", implementation, device)
    ff.unswap(swapped.model.layers[1])  # So that compiled code also looks at the mask.
    for layer in swapped.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    inputs = inputs_of("left", device)
    for _ in range(2):  # The second call finds the graphs, and has another mask.
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
        assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention"}


def test_layer_that_is_not_swapped_gets_its_mask(device):
    original, swapped = pair("mistral", "sdpa", device)
    ff.unswap(swapped.model.layers[0])
    inputs = inputs_of("packed", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_position_bias_with_rows_that_see_nothing(implementation, device):
    original, swapped, _ = twins(build("t5", implementation).to(device), **ONLY_ATTENTION)
    inputs = batch("t5", device)
    inputs["decoder_attention_mask"] = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]], device=device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)


@pytest.mark.slow
def test_whole_model_compiled_with_checkpointing(device, launches):
    original, swapped = pair("mistral", "sdpa", device)
    swapped.train().gradient_checkpointing_enable()
    swapped.compile(backend="aot_eager")  # Hub kernels' decorators break the graph here.
    inputs = inputs_of("packed", device)
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert ran(launches) == {"attention"}


@pytest.mark.slow
def test_compiled_forward_takes_the_masks_that_generate_makes(device, launches):
    original, swapped = pair("mistral", "sdpa", device)
    swapped.forward = torch.compile(swapped.forward, fullgraph=True, backend="aot_eager")
    options = {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    options |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    inputs = inputs_of("left", device)
    assert_same(*(model.generate(**inputs, **options).logits for model in (swapped, original)))
    assert ran(launches) == {"attention"}


@pytest.mark.parametrize("kind", ["left", "packed"])
def test_repeated_calls_follow_their_masks(kind, device):
    """From the third call on, a launch plan runs."""
    original, swapped = pair("mistral", "sdpa", device)
    inputs = inputs_of(kind, device)
    for _ in range(3):
        inputs = {name: x.flip(0) for name, x in inputs.items()}
        assert_same(swapped(**inputs).logits, original(**inputs).logits)
