"""Lists a folder. obstore fails a whole listing at one odd name, and hides unfinished files."""

import os
from collections.abc import Iterator
from pathlib import Path


def files(root: Path, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields all under `prefix`, by its path from `root`. Others may be deleting meanwhile."""
    for entry in _entries(root / prefix):
        path = f"{prefix}/{entry.name}".lstrip("/")
        if entry.is_dir(follow_symlinks=False):
            yield from files(root, path)
            continue
        try:
            yield path, entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue


def folders(root: Path, prefix: str) -> list[str]:
    return [each.name for each in _entries(root / prefix) if each.is_dir(follow_symlinks=False)]


def names(root: Path, prefix: str) -> list[str]:
    """The paths, from `root`, of what lies directly in `prefix`."""
    return [f"{prefix}/{each.name}" for each in _entries(root / prefix)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []
