"""Tuned tables: precedence, round trips and damage."""

import json
import re

import pytest

from fusedformer.kernels import tiles
from fusedformer.kernels.tiles import Tiles, Tunable

DEFAULT, OTHER, SPECIAL = Tiles(16, 16, 4, 1), Tiles(32, 16, 4, 2), Tiles(64, 64, 4, 2, "hopper")
KERNEL = Tunable("kernel", lambda *_: DEFAULT, lambda *_: [DEFAULT, OTHER, SPECIAL])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFORMER_CACHE", str(tmp_path))
    tiles.reload_tables()
    yield tiles.user_table(90)
    tiles.reload_tables()


def test_tuned_entries_add_up_and_beat_the_default(path):
    tiles.update_table(path, {"kernel": {"a": OTHER}}, {"card": "test"})
    tiles.update_table(path, {"kernel": {"b": SPECIAL}}, {"card": "test"})
    assert [KERNEL.tiles(90, variant) for variant in "abc"] == [OTHER, SPECIAL, DEFAULT]
    assert KERNEL.tiles(80, "a") == DEFAULT
    assert list(path.parent.iterdir()) == [path]
    with tiles.forced(family="portable"):
        assert [KERNEL.tiles(90, variant) for variant in "ab"] == [OTHER, DEFAULT]
    with tiles.forced(family="hopper"):
        assert KERNEL.tiles(90, "a") == SPECIAL
    with tiles.forced({"kernel": DEFAULT}):
        assert KERNEL.tiles(90, "a") == DEFAULT


def table(**changes):
    return json.dumps({"format": 1, "kernels": {"kernel": {"a": OTHER._asdict() | changes}}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_an_editor_saved_it(path, encoding):
    path.write_text(table(), encoding=encoding)
    assert KERNEL.tiles(90, "a") == OTHER


@pytest.mark.parametrize(
    "text",
    ["", table()[:30], "[]", '{"format": 99}', table(rows="32"), table(rows=48), table(colour=1)],
)
def test_a_damaged_table_is_named_and_kept(path, text):
    path.write_text(text)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        KERNEL.tiles(90, "a")
    with pytest.raises(ValueError, match=re.escape(str(path))):
        tiles.update_table(path, {}, {})
    assert path.read_text() == text
