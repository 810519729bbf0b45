"""Writing files atomically."""

import os
import stat

import pytest

from fusedformer.kernels.runtime.files import check_writable, write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions(mode, tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    write_atomically(path, "Grüße")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == ("Grüße".encode(), mode)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file to someone else")
def test_a_file_keeps_its_owner(tmp_path):
    path = tmp_path / "file"
    path.touch()
    os.chown(path, 1234, 5678)
    write_atomically(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_link_is_followed_also_to_a_file_that_is_yet_to_be(tmp_path):
    link, target = tmp_path / "link", tmp_path / "folder" / "target"
    link.symlink_to("folder/target")
    for content in ("first", "second"):
        write_atomically(link, content)
        assert link.is_symlink()
        assert target.read_text() == content


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_writable(path)
        write_atomically(path, b"through")
        assert reader.read() == b"through"
    assert path.is_fifo()


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / "new" / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    check_writable(path)
    assert not list(tmp_path.iterdir())
    write_atomically(path, b"x")
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Bad file descriptor"):
        write_atomically(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("n" * 300, "too long"),
        ("new/" + "é" * 150, "too long"),
        ("new/" + "n" * 300 + "/file", "too long"),
        ("file/below", "Not a directory"),
        ("loop", "symbolic links"),
        (".", "Is a directory"),
    ],
    ids=range(6),
)
def test_what_cannot_be_written_is_found_out_beforehand(name, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=f"Cannot write .*{message}"):
        check_writable(tmp_path / name)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "loop"]
