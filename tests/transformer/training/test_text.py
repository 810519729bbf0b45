"""From files to tokens."""

import pytest

from fusedformer.transformer.training import text
from fusedformer.transformer.training.text import Words, read_pairs, read_text, words_of


def test_words_keep_their_spacing_and_rare_ones_become_unknown():
    sentence = "Don't (re)do <s> 3.5% 世界!"
    words = Words.of([words_of(sentence)])
    assert words.decode(words.encode(words_of(f"  {sentence}\t"))) == sentence
    common = Words.of([words_of("a a b b c")], most=2)
    assert common.decode(common.encode(words_of("b c a"))) == "b <unk> a"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("stray", ["\r", "\x0b", "\x0c", "\x1e", "\x85", "\u2028"])
def test_only_line_ends_separate_pairs(line_end, stray, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(f"a{stray}b{line_end}c".encode())
    target.write_bytes(f"d{line_end}e{stray}f{line_end * 3}".encode())
    assert read_pairs(source, target) == [([" a", " b"], [" d"]), ([" c"], [" e", " f"])]


@pytest.mark.parametrize("last", ["", "\r", "\n"])
def test_lines_may_all_end_in_carriage_returns(last, tmp_path):
    path = tmp_path / "both"
    path.write_bytes(f"a\rb{last}".encode())
    assert read_pairs(path, path) == [([" a"], [" a"]), ([" b"], [" b"])]


@pytest.mark.parametrize("content", ["plain text", "Grüße 世界"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_encodings_are_refused_by_name(encoding, content, tmp_path):
    path = tmp_path / "wide"
    path.write_bytes(content.encode(encoding))
    with pytest.raises(ValueError, match="wide seems to be UTF-16, UTF-32"):
        read_text(path)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LARGEST_FILE", 4)
    path = tmp_path / "text"
    path.write_text("four")
    assert read_text(path) == "four"
    path.write_text("seven")
    with pytest.raises(ValueError, match="at most 4 bytes"):
        read_text(path)
