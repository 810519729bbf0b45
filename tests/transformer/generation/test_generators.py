"""Cached generation against the naive models, by teacher-forced logits."""

import copy

import pytest
import torch

from fusedformer.kernels.accuracy import judge, require
from fusedformer.transformer import Sampling, TextGenerator, Translator, subsequent_mask
from fusedformer.transformer.generation.loop import extend
from fusedformer.transformer.swap.api import swap
from tests.transformer.reference import tiny


class Teacher:
    """Keeps each step's logits, and answers with random tokens."""

    def __init__(self):
        self.logits = []

    def __call__(self, logits):
        self.logits.append(logits.clone())
        return torch.randint(tiny.VOCAB, (len(logits), 1), device=logits.device)


def require_logits(teacher, model, logits_of, autocast):
    exact = logits_of(copy.deepcopy(model).double())
    with torch.autocast(exact.device.type, autocast, enabled=bool(autocast)):
        naive = logits_of(model)
    require([judge("logits", torch.stack(teacher.logits, dim=1), naive, exact)])


@pytest.mark.parametrize(
    ("options", "given", "autocast"),
    [
        ({}, 1, None),
        ({"positions": "rope", "scale_by": "head_size"}, 3, None),
        ({"n_layer": 1}, 7, None),
        ({"n_layer": 1}, 2, torch.bfloat16),
    ],
)
def test_text_logits_also_past_the_block_size(options, given, autocast, device, launches):
    model, teacher = tiny.gpt(block_size=5, **options).to(device), Teacher()
    prompt = tiny.text(device, given)[0]
    tokens = TextGenerator(model, teacher, graphed=False, autocast=autocast)(prompt, 9 - given)
    assert torch.equal(tokens[:, :given], prompt)

    def logits_of(naive):
        contexts = [tokens[:, :end][:, -5:] for end in range(given, 9)]
        return torch.stack([naive(context)[0][:, -1] for context in contexts], dim=1)

    require_logits(teacher, model, logits_of, autocast)
    assert tiny.ran(launches, "attention", "norm")


@pytest.mark.parametrize(
    ("options", "autocast"),
    [({"layers": 2}, None), ({"positions": "rope"}, None), ({}, torch.bfloat16)],
)
def test_translation_logits(options, autocast, device, launches):
    model, teacher = tiny.encoder_decoder(**options).to(device), Teacher()
    source = tiny.sentences([7, 3], device)
    source[0, 2] = 0
    tokens = Translator(model, teacher, graphed=False, autocast=autocast)(source, 4, bos=1)
    assert tokens[:, 0].tolist() == [1, 1]

    def logits_of(naive):
        masks = (source != 0)[:, None], subsequent_mask(4, device)
        return naive.generator.proj(naive(source, tokens[:, :-1], *masks))

    require_logits(teacher, model, logits_of, autocast)
    assert tiny.ran(launches, "attention", "norm")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_seed_samples_the_same_text_as_the_naive_model(where):
    model, prompt = tiny.gpt(dropout=0.0).to(where), tiny.text(where, 3)[0]
    generate = TextGenerator(model)
    for seed in range(3):
        torch.manual_seed(seed)
        expected = model.generate(prompt[: 2 - seed // 2], 20)
        torch.manual_seed(seed)
        assert torch.equal(generate(prompt[: 2 - seed // 2], 20), expected)
        tiny.shaken(model)  # The next call must read these weights.


@pytest.mark.gpu
@pytest.mark.parametrize("positions", ["sinusoidal", "rope"])
def test_graphed_translation_follows_its_source_and_the_weights(positions):
    model = tiny.encoder_decoder(positions=positions).cuda()
    graphed = Translator(model, Sampling(0.7, top_k=5))
    for index, lengths in enumerate(([7, 3], [2, 9], [4, 4], [20, 1], [5, 6])):
        source, found = tiny.sentences(lengths), []
        for translate in (Translator(model, graphed.sampling, graphed=False), graphed):
            torch.manual_seed(index)
            found.append(translate(source, 6, bos=1))
        assert torch.equal(*found)
        tiny.shaken(model)


@pytest.mark.gpu
def test_graphs_follow_a_setting_that_changes():
    model, prompt = tiny.gpt(n_layer=1).cuda(), tiny.text("cuda", 1)[0]
    generate = TextGenerator(model, Sampling(0.0))
    before = generate(prompt, 5)
    model.ln_f.eps = 1e6
    after = generate(prompt, 5)
    assert torch.equal(after, TextGenerator(model, Sampling(0.0), graphed=False)(prompt, 5))
    assert not torch.equal(after, before)


def test_a_generator_survives_a_cast_a_swap_and_inference_mode():
    model, prompt = tiny.gpt(), tiny.text(length=2)[0]
    generate = TextGenerator(model, Sampling(0.0))
    with torch.inference_mode():
        expected = generate(prompt, 14)
    assert torch.equal(generate(prompt, 14), expected)
    swap(model.double())
    assert torch.equal(generate(prompt, 14), expected)


def test_generation_has_no_dropout_and_restores_the_mode():
    model = tiny.gpt()
    model.blocks[0].sa.dropout.p = 0.9
    model.blocks[1].eval()
    generate, prompt = TextGenerator(model, Sampling(0.0)), tiny.text(length=2)[0]
    assert torch.equal(generate(prompt, 20), generate(prompt, 20))
    assert model.blocks[0].sa.dropout.training
    assert not model.blocks[1].training


def test_rows_end_at_their_own_eos_and_the_loop_stops():
    script, steps = torch.tensor([[2, 5, 2, 6, 2, *[7] * 99], [2, 3, 4, 5, 2, *[8] * 99]]), []

    def following(tokens):
        steps.append(tokens.size(1))
        return script[:, tokens.size(1), None]

    assert extend(script[:, :1], 99, following, 2, 0).tolist() == [[2, 5, 2, 0, 0], [2, 3, 4, 5, 2]]
    assert len(steps) == 16
    assert extend(script[:, :1], 3, following, 2, None).tolist() == [[2, 5, 2, 2], [2, 3, 4, 5]]
    assert extend(script[:, :1], 0, following, 2, 0).tolist() == [[2], [2]]


def test_sampling_has_the_stated_distribution():
    logits = torch.tensor([1.0, 3.0, 2.0, 0.0]).expand(20_000, 4)
    shares = Sampling(2.0, top_k=3)(logits).flatten().bincount(minlength=4) / 20_000
    expected = torch.tensor([0.5, 1.5, 1.0, -torch.inf]).softmax(0)
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)
    assert shares[3] == 0
    for sampling in (Sampling(0.0), Sampling(1e-38), Sampling(1e-30), Sampling(5.0, top_k=1)):
        assert (sampling(100 * logits) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sampling(-1.0), "temperature"),
        (lambda: Sampling(top_k=0), "top_k"),
        (lambda: TextGenerator(tiny.gpt())(torch.tensor([1, 2]), 1), r"\[batch, length\]"),
        (lambda: TextGenerator(tiny.gpt())(torch.tensor([[11]]), 1), "from 0 to 10"),
        (lambda: TextGenerator(tiny.gpt())(torch.tensor([[1]]), -1), "max_new_tokens"),
        (lambda: Translator(tiny.encoder_decoder())(torch.tensor([[0]]), 1, bos=1), "only padding"),
        (lambda: Translator(tiny.encoder_decoder())(torch.tensor([[3]]), 5001, bos=1), "5000"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
