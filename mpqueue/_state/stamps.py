"""The sizes and times of the files that an item names. Workers take them as a job ends, and the caller at a resume."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

Stamp = tuple[str, int, int]
"""A path as the item has it, the file's size, and when it was last modified, in nanoseconds."""

_LONGEST_PATH = 4096


def possible_paths(texts: Iterable[str]) -> tuple[str, ...]:
    """Those of the texts that could name a file, each once, in an order that is the same in every run."""
    return tuple(sorted({text for text in texts if 0 < len(text) < _LONGEST_PATH}))


def stamps_of(paths: Iterable[str], folder: str = "") -> list[Stamp]:
    """Those of the paths that name regular files. Relative ones start at `folder`, which ends with a slash."""
    stamps = []
    for path in paths:
        try:
            status = os.stat(path if path[0] == "/" else folder + path)
        except (OSError, ValueError):  # There is no such file, or no file can have that name.
            continue
        if stat.S_ISREG(status.st_mode):
            stamps.append((path, status.st_size, status.st_mtime_ns))
    return stamps


def working_folder() -> str:
    """For `stamps_of`, since a job or the caller may move to another folder before the stamps are taken."""
    try:
        return os.path.join(os.getcwd(), "")
    except FileNotFoundError:
        return ""
