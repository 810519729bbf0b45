"""From the user's files to token ids, and back."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

PAD, BOS, EOS = 0, 1, 2
UNKNOWN = "<unk>"
_SPECIAL = ("<pad>", "<s>", "</s>")
MOST_WORDS = 37_000
LONGEST_SENTENCE = 1024
LARGEST_FILE = 1 << 28

# A word or a mark, with the space before it, so that joining them restores the sentence. Chinese
# and Japanese have no spaces, and go by characters.
_WORD = re.compile(r" ?(?:[^\W\u3040-\u30ff\u3400-\u9fff]+|\S)")


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, with its line ends as they are."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {path}. Check the path.") from None
    if len(content) > LARGEST_FILE:
        raise ValueError(
            f"Expected at most {LARGEST_FILE:,} bytes, but {path} has more. Use a part."
        )
    # NUL is valid UTF-8, but in a text it is the other half of a wider character.
    if (offset := content.find(b"\0")) >= 0:
        raise _not_utf8(path, content, offset, "UTF-16, UTF-32 or binary")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise _not_utf8(path, content, error.start, "in another encoding") from None


def _not_utf8(path: Path, content: bytes, offset: int, guess: str) -> ValueError:
    line = content.count(b"\n", 0, offset) + 1
    return ValueError(
        f"Expected UTF-8 text, but {path} seems to be {guess}: line {line} has the byte "
        f"0x{content[offset]:02x}. Save the file as UTF-8."
    )


def cleaned(text: str) -> str:
    """The same text, wherever it was typed: no byte-order mark, `\\n` and composed accents."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def lines_of(text: str) -> list[str]:
    """The `cleaned` lines, less blank ones at the end.

    Where lines end in LF, a stray CR is white space, like a form feed: breaking there would shift
    the lines against their translations.
    """
    text = text.rstrip()
    if "\n" in text:
        text = text.replace("\r", " ")
    return cleaned(text).split("\n")


def default_text() -> str:
    """The parts of Python's language reference that ship with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def read_pairs(source: Path, target: Path) -> list[tuple[list[str], list[str]]]:
    """The words of two files whose lines correspond. Lines that are blank in both are skipped."""
    sides = [lines_of(read_text(path)) for path in (source, target)]
    for path, side in zip((source, target), sides, strict=True):
        if not any(line.strip() for line in side):
            raise ValueError(f"Expected one sentence a line, but {path} is empty.")
    if len(sides[0]) != len(sides[1]):
        raise ValueError(
            f"The files are misaligned: {source} has {len(sides[0])} lines and {target} has "
            f"{len(sides[1])}. Each line must be the translation of the same line in the other."
        )
    pairs = []
    for number, lines in enumerate(zip(*sides, strict=True), start=1):
        pair = (words_of(lines[0]), words_of(lines[1]))
        if not any(pair):
            continue
        for path, words in zip((source, target), pair, strict=True):
            if not words:
                raise ValueError(
                    f"The files are misaligned: line {number} is blank in {path} only. "
                    "Fill it in, or remove that line from both files."
                )
            if len(words) > LONGEST_SENTENCE:
                raise ValueError(
                    f"Expected sentences of at most {LONGEST_SENTENCE} words, but line {number} of "
                    f"{path} has {len(words)}. Put one sentence on each line."
                )
        pairs.append(pair)
    return pairs


def words_of(sentence: str) -> list[str]:
    """Words and punctuation marks. Runs of white space count as one space."""
    return _WORD.findall(" " + " ".join(sentence.split()))


class Characters:
    """The GPT's vocabulary: the sorted characters of its text."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = sorted(set(symbols))

    def encode(self, text: str) -> Tensor:
        """Int32 ids, which halve the memory that a long text takes."""
        if unknown := set(text).difference(self.symbols):
            first = min(unknown, key=text.index)
            raise ValueError(
                f"The character {first!r} (U+{ord(first):04X}) is not in the model's vocabulary, "
                "which holds only the characters of its training text. Leave it out."
            )
        ids = np.zeros(ord(self.symbols[-1]) + 1, dtype=np.int32)
        ids[[ord(symbol) for symbol in self.symbols]] = np.arange(len(self.symbols))
        return torch.from_numpy(ids[np.frombuffer(text.encode("utf-32-le"), dtype="<u4")])

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.symbols[index] for index in ids)


class Words:
    """One side's vocabulary: `PAD`, `BOS` and `EOS`, then words as `words_of` gives them."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = list(symbols)
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def of(cls, sentences: Iterable[Sequence[str]], most: int = MOST_WORDS) -> "Words":
        """The `most` frequent words. Only if that leaves some out is there an `UNKNOWN`."""
        counts = Counter(word for sentence in sentences for word in sentence)
        kept = sorted(counts, key=lambda word: (-counts[word], word))[:most]
        return cls([*_SPECIAL, *kept, *([UNKNOWN] if len(counts) > most else [])])

    def unknown(self, words: Sequence[str]) -> list[str]:
        """Those of `words` that the vocabulary lacks."""
        return [word.strip() for word in words if self._id(word) is None]

    def encode(self, words: Sequence[str]) -> list[int]:
        """The ids of `words`, then `EOS`."""
        ids = [self._id(word) or self._ids.get(UNKNOWN) for word in words]
        if None in ids:
            raise ValueError(
                f"The word {self.unknown(words)[0]!r} is not in the model's vocabulary, which "
                "holds only the words of its training text, in their case. Use another word."
            )
        return [*filter(None, ids), EOS]

    def decode(self, ids: Iterable[int]) -> str:
        words = (self.symbols[index] for index in ids if index > EOS)
        return "".join(f" {word}" if word == UNKNOWN else word for word in words).strip()

    def _id(self, word: str) -> int | None:
        """A word that was only ever seen with, or without, a space before it is the same word."""
        return self._ids.get(word) or self._ids.get(word[1:] if word[0] == " " else f" {word}")
