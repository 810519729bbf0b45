"""Which searches are done, so that the same command goes on where it stopped."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from fusedformer.benchmarks.tune.search import Finding, Search
from fusedformer.kernels.runtime.files import write_atomically


class Journal:
    """A file in `folder` that lasts until the last of `searches` is done.

    It is named after the searches and their `circumstances`, so another command has its own.
    """

    def __init__(self, folder: Path, searches: Sequence[Search], circumstances: object) -> None:
        self._searches = searches
        work = [(search.key, search.case.key, len(search.candidates)) for search in searches]
        digest = hashlib.sha256(repr((work, circumstances)).encode()).hexdigest()
        self._path = folder / f"tuning-{digest[:16]}.json"
        self._solved = self._read()
        """By search: whether any tiles worked."""

    @property
    def pending(self) -> list[Search]:
        return [search for search in self._searches if search.key not in self._solved]

    @property
    def unsolved(self) -> list[str]:
        return [key for key, solved in self._solved.items() if not solved]

    def add(self, finding: Finding) -> None:
        self._solved[finding.search.key] = finding.best is not None
        if self.pending:
            write_atomically(self._path, json.dumps(self._solved, indent=1) + "\n")
        else:
            self._path.unlink(missing_ok=True)

    def _read(self) -> dict[str, bool]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}  # The winners are in the table, so starting again loses only time.
