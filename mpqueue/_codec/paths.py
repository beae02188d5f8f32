"""The text of a path, without parsing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _join_raw_parts(path: Any) -> str:
    """`str` would parse the path, which takes six times as long. Few paths have anything that parsing removes."""
    parts = path._raw_paths  # noqa: SLF001
    text = "/".join(parts)
    closed = f"{text}/"
    if "//" in closed or "/./" in closed or closed.startswith("./") or not (parts and parts[0]):
        return str(path)
    return text


text_of_path: Callable[[Any], str] = _join_raw_parts if (3, 12) <= sys.version_info < (3, 15) else str
"""The same as `str`, for an exact `PosixPath`."""
