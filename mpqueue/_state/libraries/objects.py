"""Where the objects of particular libraries keep their state, and which parts of it change by mere use.

A class is named as `package.Class`, whichever module of the package defines it.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from ..._codec.lazy_imports import target_of
from ..._codec.memory import bases_of, is_shared
from ..._codec.sharing import is_frozen
from ..._tuples import NamedTuple
from ..attributes import MISSING, attributes_of, fields_of, find_in, package_of, slots_of

Parts = Callable[[Any], Iterable[Any]]

_STRIDE = 1 << 16
_SAMPLE = 256


class Contents(NamedTuple):
    """Bytes that are a part of an object. They are fetched only if the look can afford them."""

    size: int
    pieces: Callable[[], Iterable[Any]]
    fixed_by: Any = None
    """An object that holds them read-only. While it lives, its address stands for them, and they are not hashed."""


# Arrays.


def is_shared_memory(obj: Any) -> bool:
    """Whether it is an array that other processes write to, so that a copy would lose their writes."""
    cls = type(obj)
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        return is_shared(_as_ndarray(obj))
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return bool(obj.is_cpu and obj.layout == torch.strided and obj.is_shared())
    return find_in(cls, "_b_base_") is not MISSING and "_wrapper" in attributes_of(obj)  # a `RawArray`


def owner_of_memory(obj: object) -> Any:
    """The array of which this one is a view, or else the object itself."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    while issubclass(type(obj), ndarray) and issubclass(type(base := ndarray.base.__get__(obj)), ndarray):  # type: ignore[union-attr]
        obj = base
    return obj


def _as_ndarray(array: object) -> Any:
    """Without its subclass, whose methods may be the user's."""
    ndarray = sys.modules["numpy"].ndarray
    return array if type(array) is ndarray else ndarray.view(array, ndarray)


def _array(original: object) -> list[Any]:
    array, owner = _as_ndarray(original), owner_of_memory(original)
    layout = [repr(array.dtype) if array.dtype.names else array.dtype.str, repr(array.shape)]
    if is_shared(array):
        return [*layout, array.__array_interface__["data"][0], repr(array.strides)]
    fixed = not _as_ndarray(owner).flags.writeable and type(bases_of(owner)[-1]) is not bytearray
    if array.dtype.hasobject and not (fixed and array.nbytes > _STRIDE and is_frozen(original)):
        fields = [array[name].copy() for name in array.dtype.names] if array.dtype.names else [array]
        return [*layout, *(each.flat for each in fields)]
    if not fixed or array.nbytes <= _STRIDE:
        return [*layout, Contents(array.nbytes, lambda: _pieces_of(array))]
    # The sample tells it from an array that had the same address before the caller first looked.
    sample = array.flat[:: max(1, array.size // _SAMPLE)].tobytes()
    return [*layout, sample, Contents(array.nbytes, lambda: _pieces_of(array), owner)]


def _masked_array(array: object) -> list[Any]:
    """Mere use replaces a missing fill value by the default, so that stands in for it."""
    numpy, fill = sys.modules["numpy"], attributes_of(array).get("_fill_value")
    fill = numpy.ma.default_fill_value(_as_ndarray(array).dtype) if fill is None else fill
    return [*_array(array), numpy.asarray(fill).tolist()]


def _pieces_of(array: Any) -> Iterator[Any]:
    numpy = sys.modules["numpy"]
    if array.dtype.hasobject:
        yield repr(array.tolist()).encode()
    elif array.nbytes and array.flags.forc:
        yield b"C" if array.flags.c_contiguous else b"F"
        yield array.ravel("K").view("u1")
    elif array.nbytes:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        for part in numpy.nditer(distinct, ["external_loop", "buffered"], buffersize=_STRIDE, order="C"):
            yield numpy.ascontiguousarray(part).view("u1")


def _tensor(tensor: Any) -> list[Any]:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():  # noqa: SLF001
        layout = [repr(tensor.shape), str(tensor.dtype), tensor.requires_grad, tensor.is_leaf and tensor.grad]
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
            return [*layout, tensor._version]  # It counts the edits.  # noqa: SLF001
        if tensor.is_shared():
            return [*layout, tensor.data_ptr()]
        values = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor).resolve_conj().resolve_neg()
    pieces = lambda: [values.contiguous().view(-1).view(torch.uint8).numpy()]  # noqa: E731
    return [*layout, Contents(values.numel() * values.element_size(), pieces if values.numel() else list)]


def _buffer(obj: Any) -> list[Any]:
    with memoryview(obj) as view:
        layout, size = [view.format, repr(view.shape)], view.nbytes
    if is_shared_memory(obj):
        return layout
    return [*layout, Contents(size, lambda: [obj if memoryview(obj).c_contiguous else bytes(obj)])]


def _pixels(core: object) -> list[Any]:
    """Only an image that has been loaded has a core."""
    image = sys.modules["PIL.Image"].Image()._new(core)  # noqa: SLF001
    return [Contents(4 * image.width * image.height, lambda: [image.tobytes()])]


def _arrow(data: Any) -> list[Any]:
    columns = getattr(data, "columns", [data])
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    buffers = [buffer for chunk in chunks for buffer in chunk.buffers() if buffer]
    layout = (
        str(getattr(data, "schema", None) or data.type),
        repr([(each.offset, len(each)) for each in chunks]),
    )
    sample = bytes(memoryview(buffers[-1])[:_SAMPLE]) if buffers else b""
    return [*layout, sample, Contents(sum(map(len, buffers)), lambda: buffers, data)]


ARRAYS: dict[str, Parts] = {
    "numpy.ndarray": _array,
    "numpy.MaskedArray": _masked_array,
    "torch.Tensor": _tensor,
    "builtins.ImagingCore": _pixels,
    **dict.fromkeys(("builtins.bytearray", "array.array", "_ctypes.Array"), _buffer),
    **dict.fromkeys(("pyarrow._Tabular", "pyarrow.Array", "pyarrow.ChunkedArray"), _arrow),
}
"""Objects that are mostly `Contents`."""

# Other objects.


def _ufunc(ufunc: Any) -> list[Any]:
    """One that `frompyfunc` has made holds a function."""
    return [ufunc.__name__, *(each for each in gc.get_referents(ufunc) if type(each) is types.FunctionType)]


def _hint(hint: object) -> list[Any]:
    """What it was made of. Its `repr` may run the user's code, and use changes some of its other attributes."""
    fields = fields_of(hint, slots_of(type(hint)))
    names = "__name__", "_name", "__origin__", "__args__", "__metadata__", "__forward_arg__"
    return [fields.get(name) for name in names]


CONSTANTS: dict[str, Parts] = {
    "pathlib.PurePath": lambda path: [sys.modules["pathlib"].PurePath.__str__(path)],
    "re.Pattern": lambda pattern: [pattern.pattern, pattern.flags],
    "enum.Enum": lambda member: [attributes_of(member).get("_name_") or attributes_of(member).get("_value_")],
    "logging.Logger": lambda logger: [logger.name],
    "uuid.UUID": lambda uuid: [uuid.int],
    "fractions.Fraction": lambda fraction: [fraction.numerator, fraction.denominator],
    "builtins.lazy_import": target_of,
    "builtins.sentinel": lambda sentinel: [sentinel.__module__, sentinel.__name__],
    "numpy.ufunc": _ufunc,
    "typing._Final": _hint,
    **dict.fromkeys(("numpy.number", "numpy.bool", "numpy.bool_"), lambda number: [number.tobytes()]),
    **dict.fromkeys(("pandas.NAType", "pandas.NaTType"), lambda _: []),
}
"""Values that never change. A copy of one is equal to it."""
CONSTANTS_BY_PICKLE = frozenset(
    {
        *("builtins.range", "builtins.ellipsis", "builtins.NotImplementedType", "decimal.Decimal"),
        *("datetime.date", "datetime.time", "datetime.timedelta", "datetime.timezone", "zoneinfo.ZoneInfo"),
        *("numpy.dtype", "numpy.datetime64", "numpy.timedelta64", "types.GenericAlias", "types.UnionType"),
    }
)
KNOWN_BY_NAME = frozenset({"enum.Enum", "logging.Logger"})
"""Even the user's subclasses of these are constants, since a copy is found by its name."""

READERS: dict[str, Parts] = {
    "pandas.BlockManager": lambda manager: [*manager.axes, *manager.blocks],
    "pandas.Block": lambda block: [block.values, block.mgr_locs.as_array.tobytes()],
    "pandas.NDArrayBacked": lambda array: [array._ndarray, array.dtype, attributes_of(array).get("_freq")],  # noqa: SLF001
    **dict.fromkeys(("sklearn.BinaryTree32", "sklearn.BinaryTree64"), lambda tree: [*tree.get_arrays()]),
    "numba.Dispatcher": lambda dispatcher: [dispatcher.py_func],
    "_contextvars.ContextVar": lambda variable: [variable.get(None)],
    "_thread._local": lambda local: [*threading.local.__getattribute__(local, "__dict__").items()],
    "threading.Event": lambda event: [threading.Event.is_set(event)],
    "itertools.count": lambda counter: [repr(counter)],
    "os._Environ": lambda _: [],  # It is followed as a setting.
}
"""Objects whose attributes or pickles hold more, or less, than their state."""

_PLAIN = frozenset({"builtins.bytearray", "array.array", "os._Environ"})
_PLAIN_PACKAGES = frozenset({"pandas", "polars", "pyarrow", "dateutil", "pytz"})


def is_plain(names: list[str]) -> bool:
    """Whether a copy is sure to equal an object. The `names` are those of its class and that one's bases."""
    package = names[0].partition(".")[0]
    # Only their own classes count, since the pickle of another's subclass of `ndarray` drops its attributes.
    if package in ("numpy", "torch"):
        return "numpy.ndarray" in names or "torch.Tensor" in names
    return package in _PLAIN_PACKAGES or names[0] in _PLAIN


LEFT_BY_USE = {
    "pandas": {"_references", "_id", "_is_copy", "_flags", "_cache", "_item_cache", "_cacher"},
    "scipy": {"_has_sorted_indices", "_has_canonical_format"},
    "numpy": {"_mmap", "flush", "_optinfo", "_basedict", "_fill_value"},
}
"""The attributes of each package's objects that mere use changes."""


def is_private_cache(name: object) -> bool:
    return type(name) is str and name[:1] == "_" and "cache" in name


POINTERS = frozenset(
    {"builtins.PyCapsule", "builtins.SwigPyObject", "ctypes.c_void_p", "_cffi_backend._CDataBase"}
)


# Handles: objects that stand for something outside the program's data. Only their identity counts.

_HANDLE_PACKAGES = frozenset(
    {
        *("_asyncio", "_queue", "_socket", "_thread", "asyncio", "concurrent", "mmap", "mpqueue", "queue"),
        *("multiprocessing", "subprocess", "tempfile", "threading"),
        *("IPython", "ipykernel", "loguru", "rich", "tqdm"),
    }
)
_HANDLES = frozenset(
    {
        *("_io._IOBase", "builtins.memoryview", "logging.Handler", "sqlite3.Connection"),
        *("tarfile.TarFile", "zipfile.ZipFile"),
        # Each use of a client changes its caches and its pool of connections, which is no edit of the user's.
        *("botocore.BaseClient", "redis.Redis", "sqlalchemy.Engine", "urllib3.PoolManager"),
    }
)
_MOST_PAGES = 64


def is_handle(names: list[str]) -> bool:
    """The `names` are those of its class and that one's bases."""
    if "_io.BytesIO" in names or "_io.StringIO" in names:
        return False
    return any(name in _HANDLES or name.partition(".")[0] in _HANDLE_PACKAGES for name in names)


def describe_handle(handle: object) -> str:
    """What tells it from another handle that has had the same address."""
    if (sqlite3 := sys.modules.get("sqlite3")) and issubclass(type(handle), sqlite3.Connection):
        with contextlib.suppress(sqlite3.Error):  # It is closed, or belongs to another thread.
            return _describe_database(sqlite3, handle)
    if type(handle).__module__ == "_io" and type(raw := _file_under(handle)) is io.FileIO:
        return repr(attributes_of(raw).get("name"))
    return ""


def _file_under(stream: Any) -> Any:
    with contextlib.suppress(ValueError):  # It has been detached.
        stream = stream.buffer if type(stream) is io.TextIOWrapper else stream
        is_buffered = type(stream) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
        return stream.raw if is_buffered else stream


def _describe_database(sqlite3: Any, connection: Any) -> str:
    def ask(pragma: str) -> Any:
        return sqlite3.Cursor(connection).execute(f"PRAGMA {pragma}").fetchall()[0][-1]

    if file := ask("database_list"):  # Workers see the changes to a file by themselves.
        return os.fsdecode(file)
    if 0 < ask("page_count") <= _MOST_PAGES and sys.version_info >= (3, 11):
        return xxh3_128_hexdigest(sqlite3.Connection.serialize(connection))
    return f"{connection.total_changes} {ask('schema_version')} {ask('page_count')}"


def joins_processes(handle: object) -> bool:
    """Whether it links the caller to other processes, so that one which a worker's import makes cannot replace it."""
    return package_of(type(handle)) in ("multiprocessing", "mmap") or is_shared_memory(handle)
