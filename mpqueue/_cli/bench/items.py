"""The things that people map over. No two items are alike, so that no pickle can refer to an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Maker = Callable[[int], Sequence[object]]


@dataclass
class Scored:
    id: int
    name: str
    score: float


def paths(count: int) -> list[Path]:
    return [Path(f"photos/{index % 100}/{index}.jpg") for index in range(count)]


def dicts(count: int) -> list[dict[str, Any]]:
    return [{"id": index, "name": f"item {index}", "score": index / 7} for index in range(count)]


def records(count: int) -> list[Scored]:
    return [Scored(**fields) for fields in dicts(count)]


def _noise(*shape: int) -> Any:
    import numpy as np

    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def array_rows(count: int, nbytes: int = 512) -> list[Any]:
    return list(_noise(count, nbytes // 4).astype("float32"))


def arrays(count: int, nbytes: int) -> list[Any]:
    return [row.copy() for row in array_rows(count, nbytes)]


def vectors(count: int) -> list[dict[str, object]]:
    return [{"id": index, "vector": vector} for index, vector in enumerate(arrays(count, 1024))]


def tile_views(count: int, side: int = 64) -> list[Any]:
    """Squares of a colour picture that is ten of them wide, so that none is contiguous."""
    picture = _noise((count // 10 + 1) * side, 10 * side, 3)
    corners = ((index // 10 * side, index % 10 * side) for index in range(count))
    return [picture[top : top + side, left : left + side] for top, left in corners]


def tiles(count: int, side: int = 64) -> list[Any]:
    return [view.copy() for view in tile_views(count, side)]


def images(count: int) -> list[Any]:
    from PIL import Image

    return [Image.frombytes("RGB", (1000, 1000), pixels) for pixels in _noise(count, 3_000_000)]


def save_photo(megapixels: float) -> str:
    """Blurred noise, which makes a JPEG file about as large as a camera's."""
    from PIL import Image

    side, path = round(megapixels**0.5 * 1000), f"{megapixels}.jpg"
    Image.fromarray(_noise(side // 16, side // 16, 3)).resize((side, side)).save(path, quality=90)
    return path


def equal(got: Any, wanted: Any) -> bool:
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, dict):
        return got.keys() == wanted.keys() and all(equal(got[key], wanted[key]) for key in wanted)
    if hasattr(wanted, "dtype"):
        return (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
    return bool(got == wanted)
