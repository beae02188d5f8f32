"""Opens OpenCV's video readers again in a fork, where their decoders and scalers would wait for lost threads."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

from ..._codec.modules import own_files
from ..attributes import is_instance
from ..forking.files import read_positions
from ..holdings import globals_of, held_by
from .loading import Steps

_SUFFIXES = (
    *(".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
)
_TRAITS = ("FRAME_COUNT", "FPS", "FOURCC", "BITRATE")
_SETTINGS = ("FORMAT", "CONVERT_RGB", "ORIENTATION_AUTO", "POS_FRAMES")


def is_reader(obj: Any) -> bool:
    """Whether it is an open `VideoCapture` on FFmpeg, in an OpenCV that can do without threads (4.7 and later)."""
    if not is_instance(obj, "cv2", "VideoCapture") or not hasattr(sys.modules["cv2"], "CAP_PROP_N_THREADS"):
        return False
    return bool(obj.isOpened() and obj.getBackendName() == "FFMPEG")


def cannot_be_forked(reader: object) -> bool:
    return _get(reader, "N_THREADS") > 1 and _source_of(reader) is None


def reopen_readers(_: object) -> Steps:
    """Those that the user's code holds, each from a path that stays valid in a fork."""
    held = held_by(globals_of(["__main__", *own_files()])) if _open_videos() else ()
    readers = [(each.obj, path) for each in held if is_reader(each.obj) and (path := _source_of(each.obj))]
    if (yield):
        for reader, path in readers:
            _reopen(reader, path)


def _reopen(reader: Any, path: str) -> None:
    """Called in the fork. `open` would first wait for the old threads to end, whereas `__init__` abandons them."""
    cv2 = sys.modules["cv2"]
    settings = {name: _get(reader, name) for name in _SETTINGS}
    raises = reader.getExceptionMode()
    cv2.VideoCapture.__init__(reader, *_without_threads(path))
    for name, value in settings.items():
        if _get(reader, name) != value:
            reader.set(getattr(cv2, f"CAP_PROP_{name}"), value)
    reader.setExceptionMode(raises)


def _source_of(reader: object) -> str | None:
    """A reader does not tell its file, so this looks for the one open file that has its traits."""
    traits = _traits_of(reader)
    matches = [path for version, path in _open_videos().items() if _traits_of_file(path, version) == traits]
    return matches[0] if len(matches) == 1 else None


def _open_videos() -> dict[tuple[int, ...], str]:
    found: dict[tuple[int, ...], str] = {}
    for position in read_positions():
        with contextlib.suppress(OSError):  # another thread has closed it
            path = f"/proc/self/fd/{position.fd}"
            if os.readlink(path).removesuffix(" (deleted)").lower().endswith(_SUFFIXES):
                status = os.stat(path)
                found[status.st_dev, status.st_ino, status.st_mtime_ns] = path
    return found


@functools.lru_cache(maxsize=256)
def _traits_of_file(path: str, version: tuple[int, ...]) -> list[float]:
    return _traits_of(sys.modules["cv2"].VideoCapture(*_without_threads(path)))


def _traits_of(reader: object) -> list[float]:
    area = _get(reader, "FRAME_WIDTH") * _get(reader, "FRAME_HEIGHT")  # a setting can swap the two
    return [area, *(_get(reader, name) for name in _TRAITS)]


def _without_threads(path: str) -> tuple[Any, ...]:
    cv2 = sys.modules["cv2"]
    return path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]


def _get(reader: Any, name: str) -> float:
    return float(reader.get(getattr(sys.modules["cv2"], f"CAP_PROP_{name}")))
