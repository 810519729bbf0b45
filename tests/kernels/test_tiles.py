"""Tuned tables: precedence, round trips and damage."""

import json
import re
import shutil
from pathlib import Path

import pytest

from fusedformer.kernels import tiles
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.runtime.launch import observe_launches
from fusedformer.kernels.tiles import Tiles, Tunable
from tests.stored import tile_table_calls

DEFAULT, OTHER, SPECIAL = Tiles(16, 16, 4, 1), Tiles(32, 16, 4, 2), Tiles(64, 64, 4, 2, "hopper")
KERNEL = Tunable("kernel", lambda *_: DEFAULT, lambda *_: [DEFAULT, OTHER, SPECIAL])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFORMER_CACHE", str(tmp_path))
    tiles.reload_tables()
    yield tiles.user_table(90)
    tiles.reload_tables()


def test_tuned_entries_add_up_and_beat_the_default(path):
    tiles.update_table(path, {"kernel": {"a": OTHER}}, {"gpu": "test"})
    tiles.update_table(path, {"kernel": {"b": SPECIAL}}, {"gpu": "test"})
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


def test_every_entry_of_a_released_table_is_found_and_used(path):
    shutil.copy(Path(tile_table_calls.__file__).with_name("tiles-format-1.json"), path)
    unused = {
        (kernel, variant, entry.warps)
        for kernel, entries in tiles.read_table(path).items()
        for variant, entry in entries.items()
    }
    assert len(unused) == 28

    def strike(launch):
        tunable, _, variant = lookups[-1]
        unused.discard((tunable.kernel, str(variant), launch.options["num_warps"]))

    with dry_run(90), tiles.watch_lookups() as lookups, observe_launches(strike):
        tile_table_calls.run_all()
        with tiles.forced(family="portable"):
            tile_table_calls.run_all()
    assert not unused
