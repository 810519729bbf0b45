"""The data of a run: windows of a text, sentence pairs, or copying.

Batches are on the CPU, whatever PyTorch's default device is.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedformer.transformer.models.gpt import GPTConfig
from fusedformer.transformer.training.recipe import Recipe
from fusedformer.transformer.training.text import (
    BOS,
    EOS,
    PAD,
    Characters,
    Words,
    cleaned,
    default_text,
    read_pairs,
    read_text,
)

_COPY_SYMBOLS = 10
_COPY_LENGTH = 10
_FEWEST_TO_HOLD_OUT = 100
_MOST_HELD_OUT = 1000


class Batch(NamedTuple):
    """Tokens and targets `[B, T]`, or sources `[B, S]` and targets `[B, L + 1]`."""

    inputs: Tensor
    targets: Tensor


class Task(Protocol):
    """A source of batches. All its randomness is the step's index and the generator it is given."""

    vocabularies: list[list[str]]
    digest: str
    summary: str

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        """What the step with this index trains on."""

    def evaluation(self, generator: torch.Generator) -> Iterable[tuple[str, Iterable[Batch]]]:
        """The batches of each split, by its name."""


def _digest(vocabularies: list[list[str]], *tokens: Tensor) -> str:
    digest = hashlib.sha256(ascii(vocabularies).encode())
    for each in tokens:
        digest.update(each.numpy().data)
    return digest.hexdigest()


def _draw(limit: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(limit, shape, generator=generator, device="cpu")


class TextTask:
    """Random windows of a text, whose first nine tenths train.

    An evaluation averages equally large batches, so with `evaluation_tokens` it joins them into
    fewer batches of up to that size: the same windows and the same mean, in fewer launches.
    """

    def __init__(self, text: str, recipe: Recipe, name: str, evaluation_tokens: int = 0) -> None:
        self._recipe, self._block = recipe, GPTConfig(1, **recipe.shape).block_size
        self._rows = max(evaluation_tokens // self._block, recipe.batch_size)
        boundary = int(0.9 * len(text))
        if len(text) - boundary <= self._block:
            raise ValueError(
                f"{name} is too short: it has {len(text)} characters, and a context of "
                f"{self._block} needs at least {10 * self._block + 1}, as a tenth is held out."
            )
        characters = Characters(text)
        tokens = characters.encode(text)
        self._splits = {"train": tokens[:boundary], "val": tokens[boundary:]}
        self.vocabularies = [characters.symbols]
        self.digest = _digest(self.vocabularies, tokens)
        self.summary = f"{name}: {len(text):,} characters, {len(characters.symbols)} distinct"

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        tokens = self._splits["train"]
        return self._windows(tokens, self._offsets(tokens, self._recipe.batch_size, generator))

    def evaluation(self, generator: torch.Generator) -> Iterable[tuple[str, Iterable[Batch]]]:
        count = self._recipe.evaluation_batches * self._recipe.batch_size
        for name, tokens in self._splits.items():
            parts = self._offsets(tokens, count, generator).chunk(-(-count // self._rows))
            yield name, map(functools.partial(self._windows, tokens), parts)

    def _offsets(self, tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
        return _draw(len(tokens) - self._block, (count,), generator)

    def _windows(self, tokens: Tensor, offsets: Tensor) -> Batch:
        windows = tokens.unfold(0, self._block + 1, 1)[offsets]
        return Batch(windows[:, :-1].long(), windows[:, 1:].long())


class _Sentences:
    """Sentences of any length, stored end to end."""

    def __init__(self, sentences: Sequence[list[int]]) -> None:
        self.tokens = torch.tensor(list(itertools.chain.from_iterable(sentences)), device="cpu")
        self._lengths = torch.tensor([len(sentence) for sentence in sentences], device="cpu")
        self._starts = self._lengths.cumsum(0) - self._lengths

    def padded(self, rows: Tensor) -> Tensor:
        lengths = self._lengths[rows, None]
        columns = torch.arange(int(lengths.max()), device="cpu")
        index = (self._starts[rows, None] + columns).clamp(max=len(self.tokens) - 1)
        return self.tokens[index].masked_fill(columns >= lengths, PAD)


class TranslationTask:
    """Sentence pairs, in a fresh order each epoch. Of 100 or more, a twentieth is held out."""

    def __init__(self, source: Path, target: Path, recipe: Recipe) -> None:
        pairs = read_pairs(source, target)
        sources, targets = (Words.of(side) for side in zip(*pairs, strict=True))
        self._sources = _Sentences([sources.encode(words) for words, _ in pairs])
        self._targets = _Sentences([[BOS, *targets.encode(words)] for _, words in pairs])
        self._recipe = recipe
        held_out = min(len(pairs) // 20, _MOST_HELD_OUT) if len(pairs) >= _FEWEST_TO_HOLD_OUT else 0
        rows = self._shuffled(len(pairs), 0)
        self._splits = {"train": rows[held_out:], "val": rows[:held_out]}
        self._orders: dict[int, Tensor] = {}
        self.vocabularies = [sources.symbols, targets.symbols]
        self.digest = _digest(self.vocabularies, self._sources.tokens, self._targets.tokens)
        self.summary = (
            f"{source} to {target}: {len(pairs):,} pairs, {held_out:,} held out, "
            f"vocabularies of {len(sources.symbols):,} and {len(targets.symbols):,}"
        )

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        train, size = self._splits["train"], self._recipe.batch_size
        first, start = divmod(step * size, len(train))
        epochs = range(first, first + (start + size - 1) // len(train) + 1)
        self._orders = {
            epoch: self._orders[epoch]
            if epoch in self._orders
            else train[self._shuffled(len(train), epoch + 1)]
            for epoch in epochs
        }
        orders = list(self._orders.values())
        order = orders[0] if len(orders) == 1 else torch.cat(orders)
        return self._pairs(order[start : start + size])

    def evaluation(self, generator: torch.Generator) -> Iterable[tuple[str, Iterable[Batch]]]:
        size = self._recipe.batch_size
        for name, rows in self._splits.items():
            if len(rows):
                yield (
                    name,
                    map(self._pairs, rows[: self._recipe.evaluation_batches * size].split(size)),
                )

    def _pairs(self, rows: Tensor) -> Batch:
        return Batch(self._sources.padded(rows), self._targets.padded(rows))

    def _shuffled(self, count: int, epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._recipe.seed + epoch)
        return torch.randperm(count, generator=generator, device="cpu")


class CopyTask:
    """Repeat a sequence of one to ten numbers from 1 to 10. Every batch is new."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        words = Words.of([[f" {number + 1}" for number in range(_COPY_SYMBOLS)]])
        self.vocabularies = [words.symbols, words.symbols]
        self.digest = _digest(self.vocabularies)
        self.summary = f"the copy task: up to {_COPY_LENGTH} numbers from 1 to {_COPY_SYMBOLS}"

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        size = self._recipe.batch_size
        numbers = EOS + 1 + _draw(_COPY_SYMBOLS, (size, _COPY_LENGTH + 1), generator)
        lengths = 1 + _draw(_COPY_LENGTH, (size, 1), generator)
        past_end = torch.arange(_COPY_LENGTH + 1, device="cpu") > lengths
        source = numbers.scatter(1, lengths, EOS).masked_fill(past_end, PAD)
        return Batch(source, F.pad(source, (1, 0), value=BOS))

    def evaluation(self, generator: torch.Generator) -> Iterable[tuple[str, Iterable[Batch]]]:
        yield "val", self.held_out()

    def held_out(self) -> list[Batch]:
        """The same batches every time, from a generator that training does not use."""
        generator = torch.Generator().manual_seed(self._recipe.seed + 1)
        return [self.batch(0, generator) for _ in range(self._recipe.evaluation_batches)]


def task_for(recipe: Recipe, evaluation_tokens: int = 0) -> Task:
    """Read the recipe's files, or make its built-in data."""
    paths = [Path(name) for name in recipe.files]
    if recipe.architecture == "encoder-decoder":
        return TranslationTask(paths[0], paths[1], recipe) if paths else CopyTask(recipe)
    if paths:
        return TextTask(cleaned(read_text(paths[0])), recipe, str(paths[0]), evaluation_tokens)
    return TextTask(default_text(), recipe, "Python's language reference", evaluation_tokens)
