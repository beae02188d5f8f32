"""How to look into an object, by its class."""

from __future__ import annotations

import collections
import enum
import functools
import io
import sys
import types
import weakref
from typing import Any

from .._codec.memory import is_shared
from .._codec.modules import is_users
from .._codec.pickler import CACHED_FUNCTION


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    """Never changes, and holds none of the user's code."""
    CLASS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    CACHE = enum.auto()
    """A function under `functools.lru_cache`."""
    FROZEN = enum.auto()
    """Never changes, but what it holds may."""
    PLAIN = enum.auto()
    """Its state is the objects that it holds: a container, or an instance of a class of the user's."""
    FOREIGN = enum.auto()
    """A library's object, whose state is what it pickles."""
    HANDLE = enum.auto()
    """Stands for something outside the process's data, such as a lock or a file. Only its identity counts."""


_CONSTANT: set[Any] = {
    *(int, float, complex, bool, str, bytes, range, object),
    *(types.NoneType, types.EllipsisType, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GenericAlias, types.UnionType),
}
_CONSTANT_PACKAGES = {"datetime", "fractions", "pathlib", "re", "typing", "uuid", "zoneinfo"}
_CONSTANT_BASES = {
    *("decimal.Decimal", "logging.Logger", "numpy.number", "numpy.dtype", "numpy.ufunc", "numpy.character"),
    *("pyarrow.lib.Table", "pyarrow.lib.RecordBatch", "pyarrow.lib.Array", "pyarrow.lib.ChunkedArray"),
}
_FROZEN = {
    *(tuple, frozenset, slice, property, staticmethod, classmethod, types.MappingProxyType),
    *(types.MethodType, types.BuiltinFunctionType, type({}.keys()), type({}.values()), type({}.items())),
}
_PLAIN = {
    *(list, dict, set, types.SimpleNamespace, types.CellType),
    *(collections.deque, collections.defaultdict, collections.OrderedDict),
    *(functools.partial, functools.partialmethod, functools.singledispatchmethod),
}
_PLAIN_BASES = _PLAIN | {object, tuple, frozenset, str, bytes, int, float, property}
_PLAIN_PACKAGES = {"abc", "argparse", "collections", "typing"}
_HANDLE_PACKAGES = {
    *("_asyncio", "_contextvars", "_queue", "_socket", "_thread", "asyncio", "concurrent", "mmap", "mpqueue"),
    *("multiprocessing", "queue", "subprocess", "tempfile", "threading"),
    *("IPython", "ipykernel", "loguru", "rich", "tqdm"),
}
_HANDLE_BASES = {
    *("builtins.memoryview", "logging.Handler", "tarfile.TarFile", "zipfile.ZipFile"),
    # Each use of a client changes its caches and its pool of connections, which is no edit of the user's.
    *("botocore.client.BaseClient", "redis.client.Redis", "sqlalchemy.engine.base.Engine"),
}
_EXACT: dict[type, Kind] = {
    **dict.fromkeys(_CONSTANT, Kind.CONSTANT),
    **dict.fromkeys(_FROZEN, Kind.FROZEN),
    **dict.fromkeys(_PLAIN, Kind.PLAIN),
    types.FunctionType: Kind.FUNCTION,
    CACHED_FUNCTION: Kind.CACHE,
    functools.cached_property: Kind.FROZEN,
}

_known: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()


def kind_of(cls: type) -> Kind:
    if (kind := _EXACT.get(cls) or _known.get(cls)) is None:
        kind = _known[cls] = _classify(cls)
    return kind


def _classify(cls: type) -> Kind:
    if issubclass(cls, type):
        return Kind.CLASS
    if issubclass(cls, types.ModuleType):
        return Kind.MODULE
    bases = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
    if issubclass(cls, enum.Enum) or bases & _CONSTANT_BASES or package_of(cls) in _CONSTANT_PACKAGES:
        return Kind.CONSTANT
    if all(
        base in _PLAIN_BASES or package_of(base) in _PLAIN_PACKAGES or is_users(base.__module__)
        for base in cls.__mro__
    ):
        return Kind.PLAIN
    if issubclass(cls, BaseException | io.BytesIO | io.StringIO):
        return Kind.FOREIGN
    if (
        issubclass(cls, io.IOBase)
        or bases & _HANDLE_BASES
        or _HANDLE_PACKAGES & {*map(package_of, cls.__mro__)}
    ):
        return Kind.HANDLE
    return Kind.FOREIGN


def package_of(cls: type) -> str:
    """Empty for a class of the user's, whose module may have any name."""
    module = str(cls.__module__)
    return "" if is_users(module) else module.partition(".")[0]


def is_shared_memory(obj: Any) -> bool:
    """Whether it is an array that other processes write to, so that a copy would lose their writes."""
    cls = type(obj)
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        return is_shared(obj)
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return bool(obj.is_cpu and obj.layout == torch.strided and obj.is_shared())
    return hasattr(cls, "from_buffer") and "_wrapper" in attributes_of(obj)  # multiprocessing's `RawArray`


def is_back_reference(obj: Any) -> bool:
    """Whether it is a weak reference that only points, as from a child to its parent. It is followed like any other."""
    return type(obj) is weakref.ref and obj.__callback__ is None


def joins_processes(handle: Any) -> bool:
    """Whether another that was made in the same way would be cut off from the caller's."""
    return package_of(type(handle)) in ("multiprocessing", "mmap") or is_shared_memory(handle)


def attributes_of(obj: Any) -> dict[str, Any]:
    """`vars`, without running the object's own code; empty if it has none."""
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}
