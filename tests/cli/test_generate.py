"""`fusedformer generate`, as a user runs it."""

from pathlib import Path

import pytest
import torch

from fusedformer.transformer.training.checkpoint import load_checkpoint
from tests.cli.support import (
    GPT,
    SOURCE,
    TARGET,
    TRANSLATE,
    invoke,
    refused,
    sample_files,
)

__all__ = ["sample_files"]
pytestmark = pytest.mark.usefixtures("sample_files")


def test_generate_prints_what_the_naive_model_samples():
    invoke(f"{GPT} --steps 1")
    saved = load_checkpoint(Path("gpt.safetensors"))
    prompt, symbols = "[bold]Grüße[/] :smile:\n", saved.vocabularies[0]
    model = saved.model()
    torch.manual_seed(5)
    expected = model.generate(torch.tensor([[symbols.index(each) for each in prompt]]), 30)
    command = "generate gpt.safetensors --seed 5 --tokens 30 --device cpu --prompt"
    output = invoke(command, prompt.replace("\n", "\r\n"))
    assert output == "".join(symbols[index] for index in expected[0]) + "\n"


def test_a_translator_learns_its_sentences():
    invoke(f"{TRANSLATE} --steps 60".replace("--eval-every 2", ""))
    command = "generate encoder-decoder.safetensors"
    assert invoke(command, "--prompt", SOURCE) == TARGET
    assert invoke(command, "--prompt", SOURCE.replace("red cat", "red\rcat")) == TARGET
    refused(command, "--prompt", "one green cat", match="'green' is not in")
    refused(command, match="--prompt")
