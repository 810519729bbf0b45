"""Where a run saves its checkpoints."""

import itertools
import tempfile
from pathlib import Path

from fusedformer.kernels.runtime.files import check_writable
from fusedformer.transformer.training.checkpoint import Checkpoint, save_checkpoint


class SaveError(OSError):
    """A checkpoint could not be written where it belongs."""


class Destination:
    """A path that was writable when training began, and is no other run's file."""

    def __init__(self, out: Path | None, resumed: Path | None, *, default: Path) -> None:
        self.path = out or resumed or _first_free(default)
        check_writable(self.path)
        self._is_ours = resumed is not None and self.path.exists() and self.path.samefile(resumed)
        if self.path.exists() and not self._is_ours:
            raise FileExistsError(
                f"{out} exists already. Choose another --out, or continue it with --resume."
            )

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `path`. If the first save finds it taken, as by a run in parallel, number it."""
        try:
            if not self._is_ours:
                self.path = _first_free(self.path)
            save_checkpoint(self.path, checkpoint)
        except OSError as error:
            raise SaveError(
                f"Cannot write {self.path}: {error.strerror}. {_rescue(checkpoint)}"
            ) from None
        self._is_ours = True


def _first_free(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def _rescue(checkpoint: Checkpoint) -> str:
    """Try the temporary folder, which may be on another disk, and say how that went."""
    try:
        path = Path(tempfile.mkdtemp(prefix="fusedformer-"), "checkpoint.safetensors")
        save_checkpoint(path, checkpoint)
    except OSError as error:
        return f"Nor the temporary folder: {error.strerror}."
    return f"The run was saved to {path} instead. Move it, and go on with --resume."
