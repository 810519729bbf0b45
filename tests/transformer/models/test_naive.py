import math

import pytest
import torch

from fusedformer.transformer import (
    GPT,
    GPTConfig,
    MultiHeadedAttention,
    make_model,
    subsequent_mask,
)
from fusedformer.transformer.models.encoder_decoder import LayerNorm
from fusedformer.transformer.models.positions import PositionalEncoding, rotate
from tests.transformer.reference import pasted, tiny


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: make_model(11, 11, N=2), 14_731_787),
        (lambda: make_model(37_000, 37_000), 101_009_544),
        (lambda: GPT(GPTConfig(65)), 209_729),
        (lambda: GPT(GPTConfig(65, 256, 384, 6, 6, 0.2)), 10_788_929),
    ],
)
def test_parameter_counts(build, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == count


def test_a_checkpoint_with_the_other_names_loads_and_gives_the_same_states():
    theirs, ours = tiny.shaken(pasted.Seq2Seq()), tiny.encoder_decoder()
    state = theirs.state_dict()
    ours.load_state_dict(state)
    batch = tiny.masked_pairs()
    torch.testing.assert_close(ours(*batch), theirs(*batch))
    assert "src_embed.0.lut.weight" in state
    assert {"source_embed.1.pe", "encoder.norm.a", "decoder.norm.b"} <= ours.state_dict().keys()


@pytest.mark.parametrize(
    ("head", "scale_by"), [(pasted.NotebookHead, "n_embd"), (pasted.ScriptHead, "head_size")]
)
def test_the_gpt_has_the_lectures_keys_and_either_scale(head, scale_by):
    theirs, ours = tiny.shaken(pasted.LanguageModel(head)), tiny.gpt(scale_by=scale_by)
    ours.load_state_dict(theirs.state_dict())
    tokens, targets = tiny.text()
    torch.testing.assert_close(ours(tokens, targets), theirs(tokens, targets))
    assert ours(tokens)[0].shape == (2, 9, tiny.VOCAB)


def test_the_norm_divides_by_the_unbiased_std():
    out = LayerNorm(4)(torch.tensor([1.0, 0, 0, 0]))
    torch.testing.assert_close(out, torch.tensor([1.5, -0.5, -0.5, -0.5]))


def test_sinusoids_at_an_odd_width():
    expected = [math.sin(3), math.cos(3), math.sin(3 * 1e4 ** (-2 / 3))]
    assert PositionalEncoding(3, 0.0).pe[0, 3].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_that_sees_nothing_is_the_mean_of_v(dtype):
    module, x = MultiHeadedAttention(2, 8, 0.0).to(dtype), torch.randn(1, 4, 8, dtype=dtype)
    out = module(x, x, x, torch.zeros(1, 1, 4))
    mean = module.linears[3](module.linears[2](x).mean(1, keepdim=True))
    torch.testing.assert_close(out, mean.expand_as(out), atol=2e-3, rtol=0)


def test_rope_pairs_adjacent_features_and_replaces_the_other_positions():
    model = tiny.encoder_decoder(positions="rope")
    layer = model.decoder.layers[0]
    rotated = rotate(torch.eye(8)[2].expand(1, 1, 2, 8), layer.self_attn.rotary)[0, 0, 1]
    assert rotated[2:4].tolist() == pytest.approx([math.cos(0.1), math.sin(0.1)])
    assert layer.src_attn.rotary is None
    keys = [*model.state_dict(), *tiny.gpt(positions="rope").state_dict()]
    assert not [key for key in keys if key.endswith(".pe") or "position" in key or "rotary" in key]


def test_tied_embeddings_are_one_parameter():
    model = tiny.encoder_decoder(tie_embeddings=True)
    weights = model.source_embed[0].lut.weight, model.target_embed[0].lut.weight
    assert all(weight is model.generator.proj.weight for weight in weights)


def test_the_naive_models_launch_no_kernel(device, launches):
    tiny.encoder_decoder(positions="rope").to(device)(*tiny.masked_pairs(device))
    tiny.gpt(positions="rope").to(device)(*tiny.text(device))
    assert not launches


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_model(5, 6, 1, 8, 8, 2, tie_embeddings=True), "equal vocabularies"),
        (lambda: make_model(5, 5, 1, 8, 8, 2, positions="alibi"), "'sinusoidal' or 'rope'"),
        (lambda: MultiHeadedAttention(3, 8), "divide d_model"),
        (lambda: GPTConfig(5, n_head=5), "divide n_embd"),
        (lambda: GPTConfig(5, scale_by="width"), "'n_embd' or 'head_size'"),
        (lambda: tiny.gpt()(torch.zeros(1, 13, dtype=torch.long)), "block_size=12"),
        (lambda: PositionalEncoding(2, 0.0, 4)(torch.zeros(1, 5, 2)), "at most 4 positions"),
        (
            lambda: MultiHeadedAttention(2, 8)(*[torch.zeros(2, 2, 8)] * 3, subsequent_mask(2)[0]),
            r"\[B, 1, S\]",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
