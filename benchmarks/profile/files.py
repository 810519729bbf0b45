"""Names for the files that a profile leaves."""

from pathlib import Path


def free_paths(folder: Path, name: str, endings: list[str]) -> list[Path]:
    """`name` with each ending, numbered if that is what it takes to overwrite nothing."""
    paths, number = [folder / f"{name}{ending}" for ending in endings], 1
    while any(path.exists() for path in paths):
        number += 1
        paths = [folder / f"{name}-{number}{ending}" for ending in endings]
    return paths
