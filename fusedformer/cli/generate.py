"""`fusedformer generate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fusedformer.transformer.generation.text import TextGenerator
    from fusedformer.transformer.generation.translation import Translator

_CHARACTERS = 500
_SENTENCES_AT_ONCE = 64


def generate(
    checkpoint: Annotated[Path, typer.Argument(help="A file that `fusedformer train` saved.")],
    prompt: Annotated[
        str | None,
        typer.Option(help="The text to continue, or sentences to translate, one a line."),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=0, help="The most to add. Default: 500 characters, or a whole sentence."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: 1 for text, 0 for translation.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32 - 1, help="Repeat a sample. Default: random.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if any.")
    ] = None,
) -> None:
    """Continue text with a trained GPT, or translate it with a trained encoder-decoder."""
    import torch

    from fusedformer.transformer.generation.sampling import Sampling
    from fusedformer.transformer.generation.text import TextGenerator
    from fusedformer.transformer.generation.translation import Translator
    from fusedformer.transformer.models.gpt import GPT
    from fusedformer.transformer.training.checkpoint import load_checkpoint
    from fusedformer.transformer.training.processes import choose_device

    saved = load_checkpoint(checkpoint)
    model = saved.model().to(choose_device(device))
    if temperature is None:
        temperature = 1.0 if isinstance(model, GPT) or top_k else 0.0
    sampling = Sampling(temperature, top_k)
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    text = prompt or ""
    if isinstance(model, GPT):
        print(_continue(TextGenerator(model, sampling), saved.vocabularies[0], text, tokens))
    else:
        _translate(Translator(model, sampling), saved.vocabularies, text, tokens)


def _continue(generator: "TextGenerator", symbols: list[str], text: str, tokens: int | None) -> str:
    from fusedformer.transformer.training.text import Characters, cleaned

    characters, text = Characters(symbols), cleaned(text)
    context = characters.encode(text or ("\n" if "\n" in symbols else symbols[0]))
    result = generator(context[None], _CHARACTERS if tokens is None else tokens)
    return text + characters.decode(result[0, len(context) :].tolist())


def _translate(
    translator: "Translator", vocabularies: list[list[str]], text: str, tokens: int | None
) -> None:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from fusedformer.transformer.training import text as words

    sources, targets = (words.Words(symbols) for symbols in vocabularies)
    lines = [words.words_of(line) for line in words.lines_of(text)]
    if not any(lines):
        raise ValueError("An encoder-decoder needs something to translate. Pass --prompt TEXT.")
    if (longest := max(map(len, lines))) > words.LONGEST_SENTENCE:
        raise ValueError(
            f"Expected sentences of at most {words.LONGEST_SENTENCE} words, got one of {longest}. "
            "Put one sentence on each line."
        )
    encoded = [torch.tensor(sources.encode(line)) for line in lines]
    if unknown := [word for line in lines for word in sources.unknown(line)]:
        print(f"Read as {words.UNKNOWN}: {', '.join(map(repr, unknown))}", file=sys.stderr)
    limit = 2 * longest + 50 if tokens is None else tokens
    for start in range(0, len(lines), _SENTENCES_AT_ONCE):
        batch = pad_sequence(encoded[start : start + _SENTENCES_AT_ONCE], True, words.PAD)
        rows = translator(batch, limit, bos=words.BOS, eos=words.EOS, pad=words.PAD).tolist()
        for number, row in enumerate(rows, start):
            print(targets.decode(row) if lines[number] else "")
            if lines[number] and words.EOS not in row:
                print(f"Line {number + 1} had not ended after {limit} tokens.", file=sys.stderr)
