"""The sizes and times of the files that an item names. Workers take them as a job ends, and the caller at a resume."""

from __future__ import annotations

import marshal
import os
import stat
from collections.abc import Iterable, Sequence

Stamp = tuple[str, int, int]
"""A path as the item has it, the file's size, and when it was last modified, in nanoseconds."""

_LONGEST_PATH = 4096
_MARSHAL_VERSION = 2  # In later ones, equal values may give different bytes.


def possible_paths(texts: Sequence[str]) -> tuple[str, ...]:
    """Those of the texts that could name a file, each once, in an order that is the same in every run."""
    if len(texts) == 1 and 0 < len(texts[0]) < _LONGEST_PATH:
        return (texts[0],)
    return tuple(sorted({text for text in texts if 0 < len(text) < _LONGEST_PATH}))


def stamps_of(paths: Iterable[str], folder: str = "") -> bytes:
    """Those of the paths that name regular files. Relative ones start at `folder`, which ends with a slash.

    They are packed, since they are mostly sent, stored and compared as they are. With no file, there are no bytes.
    """
    stamps = []
    for path in paths:
        try:
            status = os.stat(path if path[0] == "/" else folder + path)
        except (OSError, ValueError):  # There is no such file, or no file can have that name.
            continue
        if stat.S_ISREG(status.st_mode):
            stamps.append((path, status.st_size, status.st_mtime_ns))
    return marshal.dumps(stamps, _MARSHAL_VERSION) if stamps else b""


def unpack_stamps(stamps: bytes) -> list[Stamp]:
    return marshal.loads(stamps) if stamps else []


def are_current(stamps: bytes, folder: str) -> bool:
    for path, size, modified in unpack_stamps(stamps):
        try:
            status = os.stat(path if path[0] == "/" else folder + path)
        except OSError:
            return False
        if status.st_size != size or status.st_mtime_ns != modified:
            return False
    return True


def working_folder() -> str:
    """For `stamps_of`, since a job or the caller may move to another folder before the stamps are taken."""
    try:
        return os.path.join(os.getcwd(), "")
    except FileNotFoundError:
        return ""
