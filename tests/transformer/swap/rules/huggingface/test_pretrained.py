"""Real weights, from the Hugging Face Hub."""

import pytest
import torch

from tests.transformer.swap.families import transformers
from tests.transformer.swap.helpers import assert_same, ran, twins

TOLERANCE = 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "prompt"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "The capital of France is"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: Good day."),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "Water boils at"),
    ],
)
def test_same_logits_and_greedy_tokens(name, kind, prompt, device, launches):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, kind).from_pretrained(
            name, attn_implementation="eager", dtype=torch.float32, use_kernels=False
        )
    except OSError as error:
        pytest.skip(f"could not download {name}: {str(error).splitlines()[0]}")
    original, swapped, report = twins(model.to(device), strict=True)
    assert not report.skipped
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    options = {"max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    out, expected = (each.generate(**inputs, **options) for each in (swapped, original))
    assert ran(launches) >= {"attention", "norm"}

    for logits, wanted in zip(out.logits, expected.logits, strict=True):
        assert_same(logits, wanted, TOLERANCE)
        best, second = wanted[0].topk(2).values
        if best - second <= 2 * TOLERANCE * wanted.abs().max():
            return  # A near-tie: the continuations may part here.
    assert torch.equal(out.sequences, expected.sequences)
