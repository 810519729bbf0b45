"""Tile sizes: a rule for each kernel, overridden by tables that were tuned on a real GPU."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from fusedformer.kernels.runtime.context import process, without_plans
from fusedformer.kernels.runtime.files import write_atomically

FORMAT = 1
FAMILIES = ("portable", "hopper", "pytorch")


class Tiles(NamedTuple):
    """One configuration of a kernel. In attention, rows are queries and columns are keys."""

    rows: int
    columns: int
    warps: int
    stages: int
    family: str = "portable"


# The entry of `routing.ROUTE` for a variant on which PyTorch's kernel is faster than ours.
PYTORCH = Tiles(1, 1, 1, 1, "pytorch")

# Kernel name, then `str(variant)`.
Table = dict[str, dict[str, Tiles]]
V = TypeVar("V", bound=Hashable)


class Tunable(Generic[V]):
    """A kernel whose tiles can be tuned.

    A variant is a hashable summary of what the best tiles depend on. Its `str` is a key of stored
    tables, so it must stay as it is. `default` and `candidates` take an architecture and a variant.
    """

    def __init__(
        self,
        kernel: str,
        default: Callable[[int, V], Tiles],
        candidates: Callable[[int, V], Sequence[Tiles]],
    ) -> None:
        self.kernel, self.default, self.candidates = kernel, default, candidates

    def tiles(self, architecture: int, variant: V) -> Tiles:
        """Forced tiles, else the user's table, else the shipped one, else the default."""
        for seen in _watchers:
            seen.append(Lookup(self, architecture, variant))
        return _forced.tiles.get(self.kernel) or _choose(
            self, architecture, variant, _forced.family
        )


class Lookup(NamedTuple):
    """One request for tiles."""

    tunable: Tunable[Any]
    architecture: int
    variant: Any


@functools.cache
def _choose(tunable: Tunable[Any], architecture: int, variant: Any, family: str | None) -> Tiles:
    default = tunable.default(architecture, variant)
    tuned = _tuned(architecture).get(tunable.kernel, {}).get(str(variant))
    if family is None:
        return tuned or default
    choices = (tuned, default, *tunable.candidates(architecture, variant))
    ours = next(tiles for tiles in choices[1:] if tiles and tiles.family != "pytorch")
    return next((tiles for tiles in choices if tiles and tiles.family == family), ours)


class _Forced:
    def __init__(self) -> None:
        self.tiles: dict[str, Tiles] = {}
        self.family: str | None = None
        self.reloads = 0

    def set(self, tiles: dict[str, Tiles], family: str | None) -> None:
        """Change what is forced, and so which launch plans hold."""
        self.tiles, self.family = tiles, family
        process.tile_choices = (tuple(tiles.items()), family, self.reloads)


_forced = _Forced()
_forced.set({}, None)
_watchers: list[list[Lookup]] = []


@contextlib.contextmanager
def forced(
    tiles: Mapping[str, Tiles] | None = None, *, family: str | None = None
) -> Iterator[None]:
    """Use `tiles`, by kernel name, or kernels of `family` wherever it has one for the input."""
    if family not in (None, *FAMILIES):
        raise ValueError(f"the kernel family must be one of {', '.join(FAMILIES)}, got {family!r}")
    before = _forced.tiles, _forced.family
    _forced.set({**_forced.tiles, **(tiles or {})}, family or _forced.family)
    try:
        yield
    finally:
        _forced.set(*before)


@contextlib.contextmanager
def watch_lookups() -> Iterator[list[Lookup]]:
    """Collect the requests for tiles that are made inside the block."""
    _watchers.append([])
    try:
        with without_plans():
            yield _watchers[-1]
    finally:
        _watchers.pop()


def shipped_table(architecture: int) -> Path:
    return Path(__file__).with_name("tables") / f"sm{architecture}.json"


def user_table(architecture: int) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedformer"
    return Path(os.environ.get("FUSEDFORMER_CACHE") or cache) / f"sm{architecture}.json"


@functools.cache
def _tuned(architecture: int) -> Table:
    return _merge(read_table(shipped_table(architecture)), read_table(user_table(architecture)))


def _merge(old: Table, new: Table) -> Table:
    return {kernel: old.get(kernel, {}) | new.get(kernel, {}) for kernel in old | new}


def _parse_tiles(entry: dict[str, Any]) -> Tiles:
    tiles = Tiles(**entry)
    positive = all(type(size) is int and size > 0 for size in tiles[:4])
    powers = tiles[:3] if tiles.family == "portable" else tiles[2:3]
    if not positive or any(n.bit_count() > 1 for n in powers) or tiles.family not in FAMILIES:
        raise ValueError(f"{entry} is not a tile configuration")
    return tiles


def read_table(path: Path) -> Table:
    """The entries of a table file; none if it does not exist."""
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}; this release reads {FORMAT}")
        return {
            kernel: {variant: _parse_tiles(entry) for variant, entry in entries.items()}
            for kernel, entries in stored["kernels"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot read the tile table {path} ({type(error).__name__}: {error}). "
            "Delete it, or move it away and run `fusedformer tune` again"
        ) from error


def update_table(path: Path, entries: Table, tuned_on: Mapping[str, str]) -> None:
    """Add `entries` to the table at `path`. `tuned_on` describes the GPU and the libraries."""
    kernels = {
        kernel: {variant: tiles._asdict() for variant, tiles in sorted(variants.items())}
        for kernel, variants in sorted(_merge(read_table(path), entries).items())
    }
    stored = {"format": FORMAT, "tuned_on": dict(tuned_on), "kernels": kernels}
    write_atomically(path, json.dumps(stored, indent=1) + "\n")
    reload_tables()


def reload_tables() -> None:
    """Read the table files again at the next launch."""
    _tuned.cache_clear()
    _choose.cache_clear()
    _forced.reloads += 1
    _forced.set(_forced.tiles, _forced.family)
