"""The sizes and times of the files that an item or a result names. They are taken as a job ends, and at a resume."""

from __future__ import annotations

import contextlib
import marshal
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import PosixPath

from .._codec.paths import text_of_path

Stamp = tuple[str, int, int]
"""A path as it was named, the file's size, and when it was last modified, in nanoseconds."""

_LONGEST_PATH = 4096
_MARSHAL_VERSION = 2  # In later ones, equal values may give different bytes.
_NUMBERS = frozenset({int, float, bool, type(None)})


def possible_paths(texts: Sequence[str]) -> tuple[str, ...]:
    """Those of the texts that could name a file, each once, in an order that is the same in every run."""
    if len(texts) == 1 and 0 < len(texts[0]) < _LONGEST_PATH:
        return (texts[0],)
    return tuple(sorted({text for text in texts if 0 < len(text) < _LONGEST_PATH}))


def texts_in(result: object) -> list[str]:
    """The paths and strings of a result that is one, or is a flat tuple, list or dict."""
    if type(result) is str:
        return [result]
    if type(result) is PosixPath:
        return [text_of_path(result)]
    if type(result) in _NUMBERS:
        return []
    if isinstance(result, dict):
        parts: Iterable[object] = [*result, *result.values()]
    else:
        parts = result if isinstance(result, (tuple, list)) else (result,)
    texts = []
    for part in parts:
        if type(part) is str:
            texts.append(part)
        elif type(part) not in _NUMBERS and isinstance(part, (str, os.PathLike)):
            with contextlib.suppress(Exception):  # Some stand for a path only at times.
                texts.append(str(os.fsdecode(part)))
    return texts


def stamp_of(path: str, folder: str = "") -> Stamp | None:
    """`None` unless the path names a regular file. A relative one starts at `folder`, which ends with a slash."""
    try:
        status = os.stat(path if path[0] == "/" else folder + path)
    except (OSError, ValueError):  # There is no such file, or no file can have that name.
        return None
    return (path, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def stamps_of(paths: Iterable[str], folder: str = "") -> bytes:
    """They are packed, since they are mostly sent, stored and compared as they are."""
    stamps = []
    for path in paths:
        if stamp := stamp_of(path, folder):
            stamps.append(stamp)
    return pack_stamps(stamps)


def pack_stamps(stamps: list[Stamp]) -> bytes:
    return marshal.dumps(stamps, _MARSHAL_VERSION) if stamps else b""


def unpack_stamps(stamps: bytes) -> list[Stamp]:
    return marshal.loads(stamps) if stamps else []


def paths_of(stamps: bytes) -> tuple[str, ...]:
    return tuple([path for path, _, _ in unpack_stamps(stamps)])


def count_stamps(stamps: bytes) -> int:
    """A marshalled list starts with a byte for its type, and four for its length."""
    return int.from_bytes(stamps[1:5], "little")


def stamps_of_job(paths: Sequence[str], texts: Sequence[str], folder: str) -> tuple[bytes, bytes]:
    """Those of a job's inputs, which its item's `paths` name, and of its outputs, which the other `texts` name."""
    others = [*{*texts}.difference(paths)] if paths and texts else texts
    outputs = possible_paths(others) if others else ()
    return stamps_of(paths, folder) if paths else b"", stamps_of(outputs, folder) if outputs else b""


def working_folder() -> str:
    """For `stamps_of`, since a job or the caller may move to another folder before the stamps are taken."""
    try:
        return os.path.join(os.getcwd(), "")
    except FileNotFoundError:
        return ""
