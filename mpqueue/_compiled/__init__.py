"""The compiled form of the files that have a `.pxd` beside them. `build.py` makes it, in this folder.

It is used only while all of those files are as they were when it was made, so that it can never hide an edit.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES

SWITCH = "MPQUEUE_COMPILED"
"""In the environment, 0 keeps the compiled form from being made or used, and 1 makes it in an editable install."""
FOLDER = os.path.dirname(__file__)
PACKAGE = os.path.dirname(FOLDER)
STAMP = f"sources{EXTENSION_SUFFIXES[0]}.txt"
"""The name of a file that has the checksum of the sources, and then their paths, one to a line."""
FRAME_PREFIX = os.path.basename(PACKAGE) + os.sep
"""In a traceback, a compiled function has the path that its file had in the checkout."""


def checksum(sources: Iterable[str]) -> str:
    value = 0
    for source in sources:
        with open(os.path.join(PACKAGE, source), "rb", buffering=0) as file:
            value = zlib.crc32(file.read(), value)
    return f"{value:08x}"


def _is_up_to_date() -> bool:
    try:
        with open(os.path.join(FOLDER, STAMP), encoding="utf-8") as stamp:
            then, *sources = stamp.read().split()
        return checksum(sources) == then
    except OSError:
        return False


IN_USE = os.environ.get(SWITCH) != "0" and _is_up_to_date()
FORM = "compiled" if IN_USE else "pure Python"


def interpreted() -> None:
    """Compiled code calls this, because only the interpreter handles signals and hands the GIL over."""


def prefer(package: str, path: list[str]) -> None:
    """Have a package, given by its `__name__` and `__path__`, find its compiled modules before their sources."""
    if IN_USE:
        path.insert(0, os.path.join(FOLDER, package.rpartition(".")[2]))
