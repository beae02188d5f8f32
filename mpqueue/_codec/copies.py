"""Quicker ways for the commonest values that travel as copies. They arrive private and writable.

Arrays and images go as a short header and their raw bytes. Their own ways cost several times as much: NumPy pickles a
dtype for each array and number, and Pillow encodes each row. Checkpoints hold these pickles, so the functions that
they call must keep their names and parameters.
"""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from .._channel.mapping import Mapping

IN_BAND = 2048
"""Smaller buffers are cheaper inside the pickle."""

_CARRIERS = {
    **dict.fromkeys(("1", "L", "P"), ("L", 1)),
    **dict.fromkeys(("I;16", "I;16L", "I;16B", "I;16N"), ("I;16", 2)),
    **dict.fromkeys(
        ("RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV", "I", "F", "LA", "La", "PA"),
        ("RGBX", 4),
    ),
}
"""For each of Pillow's modes: one with pixels of the same size that it can lay over a buffer, and that size."""


class Private(Mapping):
    """The base of an array over another library's memory, which is known to be private."""


def owns_memory(array: Any) -> bool:
    """A quick yes for most arrays that no other process can see. `memory.owner_of` decides for the others."""
    base = array.base
    return base is None or (type(base) is type(array) and base.base is None) or type(base) is Private


def short_dtype(dtype: Any) -> Any:
    """What to pickle for a dtype whose elements are nothing but their bytes, or else `None`."""
    if dtype.isbuiltin == 1:
        return dtype.char if dtype.kind in "biufc" else None
    return dtype if dtype.kind in "biufcmMSUV" and dtype.itemsize and not dtype.hasobject else None


def reduce_array(array: Any) -> Any:
    """For an exact `ndarray`. `None` leaves it to NumPy."""
    flags = array.flags
    if (dtype := short_dtype(array.dtype)) is None:
        return None if flags.writeable and flags.forc else array.copy().__reduce_ex__(5)
    order = "F" if flags.fnc else "C"
    if array.nbytes < IN_BAND:
        return _array_from, (array.tobytes(order), array.shape, dtype, order)
    flat = array.ravel(order) if flags.writeable else array.flatten(order)
    return _array_over, (pickle.PickleBuffer(flat.view("B")), array.shape, dtype, order)


def _array_from(data: bytes, shape: Any, dtype: Any, order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, data, 0, None, order).copy(order)


def _array_over(private: Any, shape: Any, dtype: Any, order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, private, 0, None, order)


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    """By name, so that no library is imported. A reducer that the program has registered comes first."""
    return None if cls in copyreg.dispatch_table else _REDUCERS.get((str(cls.__module__), cls.__name__))


def _reduce_path(path: Any) -> Any:
    return type(path), tuple(path._raw_paths)  # noqa: SLF001


def _reduce_number(number: Any) -> Any:
    return type(number), (number.item(),)


def _reduce_index(index: Any) -> Any:
    """pandas loads one through its constructor, which checks and converts the labels again."""
    return _index, (type(index), index._data, index.name)  # noqa: SLF001


def _index(cls: Any, labels: Any, name: Any) -> Any:
    return cls._simple_new(labels, name)


def _reduce_uuid(uuid: Any) -> Any:
    return (_uuid, (type(uuid), uuid.int)) if uuid.is_safe._value_ is None else NotImplemented


def _uuid(cls: Any, number: int) -> Any:
    uuid = object.__new__(cls)
    object.__setattr__(uuid, "int", number)
    object.__setattr__(uuid, "is_safe", _unknown_safety())
    return uuid


@functools.cache
def _unknown_safety() -> Any:
    return sys.modules["uuid"].SafeUUID.unknown


def _reduce_image(image: Any) -> Any:
    width, height = size = image.size
    if image.mode not in _CARRIERS or not width * height:
        return NotImplemented
    image.load()
    pixels = bytearray(width * height * _CARRIERS[image.mode][1])
    _laid_over(pixels, image.mode, size).paste(image.im, (0, 0, *size))
    palette = None
    if image.mode in ("P", "PA") and image.palette:
        mode = image.im.getpalettemode()  # `convert` adds transparency to the core's palette alone
        palette = image.im.getpalette(mode, mode), mode, None if mode == image.palette.mode else image.palette
    # The metadata is state, so that it may lead back to the image.
    return (
        _image_from,
        (pickle.PickleBuffer(pixels), image.mode, size, palette),
        image.info,
        None,
        None,
        _set_info,
    )


def _laid_over(pixels: Any, mode: str, size: tuple[int, int]) -> Any:
    """The core of an image in that buffer. A core pastes rows as they are, whatever the modes."""
    carrier = _CARRIERS[mode][0]
    return sys.modules["PIL.Image"].frombuffer(carrier, size, pixels, "raw", carrier, 0, 1).im


def _image_from(pixels: Any, mode: str, size: tuple[int, int], palette: Any) -> Any:
    from PIL import Image

    image = Image.new(mode, size, None)
    image.im.paste(_laid_over(pixels, mode, size), (0, 0, *size))
    if palette:
        colors, palette_mode, shown = palette
        image.putpalette(colors, palette_mode)
        image.load()  # which hands the palette to the core
        image.palette = shown or image.palette
    return image


def _set_info(image: Any, info: dict[Any, Any]) -> None:
    image.info = info


_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("PIL.Image", "Image"): _reduce_image,
    ("pandas", "Index"): _reduce_index,
    ("pandas.core.indexes.base", "Index"): _reduce_index,  # before pandas 3
    ("uuid", "UUID"): _reduce_uuid,
    **{("numpy", name): _reduce_number for name in ("bool", "float32", "float64", "int32", "int64", "uint8")},
}
if sys.version_info[:2] == (3, 12):  # It parses each path to pickle it, which 3.13 avoids in this way.
    _REDUCERS |= {("pathlib", "PosixPath"): _reduce_path, ("pathlib", "PurePosixPath"): _reduce_path}
