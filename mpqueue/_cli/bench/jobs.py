"""What the workers run. Kept apart, so that a peer whose workers start afresh imports little."""

from __future__ import annotations

import io
import resource
from collections.abc import Callable
from importlib import import_module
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


def with_peak_memory(job: Callable[[str], T], path: str) -> tuple[T, int]:
    return job(path), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resize(path: str) -> bytes:
    with import_module("PIL.Image").open(path) as photo:
        photo.resize((photo.width // 2, photo.height // 2)).save(output := io.BytesIO(), "JPEG")
    return output.getvalue()


def _pixels(path: str) -> Any:
    with import_module("PIL.Image").open(path) as photo:
        return import_module("numpy").asarray(photo)


def normalise(path: str) -> float:
    pixels = _pixels(path).astype("float32") / 255
    return float(((pixels - pixels.mean()) / pixels.std()).clip(-2, 2).sum())


def edges(path: str) -> int:
    cv2 = import_module("cv2")
    blurred = cv2.GaussianBlur(cv2.imread(path), (5, 5), 0)
    return int(cv2.countNonZero(cv2.Canny(cv2.cvtColor(blurred, cv2.COLOR_BGR2GRAY), 20, 60)))


def segment(path: str) -> int:
    color, filters = import_module("skimage.color"), import_module("skimage.filters")
    slopes = filters.sobel(color.rgb2gray(_pixels(path)))
    return int((slopes > filters.threshold_otsu(slopes)).sum())


def tabulate(path: str) -> Any:
    table = import_module("pandas").DataFrame(_pixels(path).reshape(-1, 3), columns=["r", "g", "b"])
    table["light"] = 0.299 * table.r + 0.587 * table.g + 0.114 * table.b
    return table[table.light > 64].groupby("r").light.mean().to_dict()
