"""What the workers run. Kept apart, so that a peer whose workers start afresh imports little."""

from __future__ import annotations

import io
from typing import Any, TypeVar

T = TypeVar("T")


def echo(value: T) -> T:
    return value


def count(steps: int) -> int:
    """Pure Python work that takes a time in proportion to `steps`, which it returns."""
    done = 0
    for _ in range(steps):
        done += 1
    return done


def stamp(frame: Any) -> Any:
    """Count this visit in the frame's first byte, so that the caller can tell that it was here."""
    if not frame.flags.writeable:  # joblib maps large arguments read-only
        frame = frame.copy()
    frame[0, 0, 0] = (frame.item(0) + 1) % 256
    return frame


def thumbnail(path: str) -> bytes:
    from PIL import Image

    with Image.open(path) as photo:
        photo.thumbnail((256, 256))
        photo.convert("RGB").save(output := io.BytesIO(), "JPEG")
    return output.getvalue()
