"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the content of `path`, as UTF-8 if it is text. Missing folders are created.

    As with a plain write, a link is followed, and the file keeps its permissions and owner.
    """
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(path):
        path.write_bytes(data)
        return
    target = _target(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not named after the target, whose name may be as long as a name can be.
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                _copy_permissions(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise now, and not after long work, if `write_atomically` could not write `path`."""
    try:
        if _is_stream(path):
            return
        target = _target(path)
        folder = next(parent for parent in target.parents if parent.exists())
        # Only the file system knows which names it takes.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_atomically(scratch / target.relative_to(folder), b"")
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which must not be replaced by a file."""
    return path.is_char_device() or path.is_fifo()


def _target(path: Path) -> Path:
    """The file that `path` leads to. A rename would succeed where a plain write is refused."""
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        problem = errno.ELOOP
    elif target.is_dir():
        problem = errno.EISDIR
    elif target.exists() and not os.access(target, os.W_OK):
        problem = errno.EACCES
    else:
        return target
    raise OSError(problem, os.strerror(problem), str(path))


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):  # Only root may give a file to someone else.
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    shutil.copystat(source, destination)
