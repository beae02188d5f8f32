"""What counts of an object that has no pickle. Its contents are read where they can be, and it is *opaque* otherwise.

An opaque object counts by its class, and a run that reuses results warns of it. Locks, logs and the like hold no data,
and so are neither. A class is named as `package.Class`, and a package alone stands for all of its classes.
"""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xxhash import xxh3_128

from .._codec.values import MARSHAL_VERSION
from .._state.attributes import attributes_of, is_instance, package_of

_ROWS = 1000  # in one fetch
_INNER_STREAMS = "buffer", "raw", "fileobj", "fp", "_fp", "_file", "stream"
_DEEPEST_STREAM = 6


class Opaque(Exception):
    """The object may hold data that cannot be read."""


def contents_of(obj: object, *, suspect: bool) -> tuple[Any, ...]:
    """Parts that stand for its data. Raises `Opaque`, also for an object of an unknown class that is `suspect`."""
    cls: type = type(obj)
    if (read := _reader_for(cls)) is None:
        if suspect:
            raise Opaque
        return ()
    try:
        return read(obj)
    except Exception as error:  # It may belong to another thread, for example.
        raise Opaque from error


def files_of_readers(handles: Iterable[Any]) -> list[str]:
    """The paths of the files and archives among the handles that are open for reading only."""
    paths = []
    for handle in handles:
        if is_instance(handle, "zipfile", "ZipFile"):
            paths += [handle.filename] * (handle.mode == "r")
        elif issubclass(type(handle), io.IOBase) or is_instance(handle, "tarfile", "TarFile"):
            paths += [getattr(handle, "name", None)] * (getattr(handle, "mode", "") in ("r", "rb", "rt"))
    return [path for path in paths if isinstance(path, str)]


@functools.lru_cache(maxsize=256)
def _reader_for(cls: type) -> Callable[[Any], tuple[Any, ...]] | None:
    names = (
        name for base in cls.__mro__ for name in (f"{package_of(base)}.{base.__name__}", package_of(base))
    )
    return next(filter(None, map(_READERS.get, names)), None)


def _opaque_if(holds_data: object) -> tuple[()]:
    if holds_data:
        raise Opaque
    return ()


def _hash(state: Any) -> tuple[Any, ...]:
    """A SHAKE has no size of its own."""
    return (state.digest() if state.digest_size else state.digest(32),)


def _database(connection: Any) -> tuple[Any, ...]:
    """The tables that are in no file. Those in a file do not count, since jobs may well write to them."""
    cursor = sys.modules["sqlite3"].Cursor(connection)  # Unlike the connection's own, it has no row factory.
    state, is_empty = xxh3_128(), True
    with contextlib.closing(cursor):
        for _, schema, file in cursor.execute("PRAGMA database_list").fetchall():
            for rows in () if file else _rows_in(cursor, _quoted(schema)):
                state.update(marshal.dumps((schema, rows), MARSHAL_VERSION))
                is_empty = False
    return () if is_empty else (state.digest(),)


def _rows_in(cursor: Any, schema: str) -> Iterator[list[Any]]:
    """A virtual table has no pages, since it keeps its rows in ordinary ones."""
    listing = f"SELECT name, type = 'table' AND rootpage, sql FROM {schema}.sqlite_master"
    for name, has_pages, definition in cursor.execute(listing).fetchall():
        yield [definition]
        if has_pages:
            table = f"{schema}.{_quoted(name)}"
            columns = cursor.execute(f"SELECT * FROM {table} LIMIT 0").description
            # An expression has no declared type, so none of the user's converters is called for it.
            cursor.execute(f"SELECT {', '.join('+' + _quoted(each[0]) for each in columns)} FROM {table}")
            while rows := cursor.fetchmany(_ROWS):
                yield rows


def _quoted(name: str | bytes) -> str:
    return '"' + os.fsdecode(name).replace('"', '""') + '"'


def _engine(engine: Any) -> tuple[()]:
    """To read the database of SQLAlchemy's engine could open a connection."""
    return _opaque_if(engine.name == "sqlite" and not os.path.isfile(engine.url.database or ""))


def _stream(stream: Any) -> tuple[Any, ...]:
    """A stream or an archive counts by the bytes in memory that it reads. Files are stamped instead, if at all."""
    if stream is sys.stdout or stream is sys.stderr:  # A tool may be capturing them.
        return ()
    for _ in range(_DEEPEST_STREAM):
        if getattr(stream, "closed", False):
            break
        if isinstance(stream, io.BytesIO | io.StringIO):
            return (stream,)
        # One with no name is a temporary file, whose stamp is new in every run.
        if type(stream) is io.FileIO:
            return _opaque_if(stream.readable() and not os.fstat(stream.fileno()).st_nlink)
        stream = next(filter(None, (getattr(stream, name, None) for name in _INNER_STREAMS)), None)
    return ()


_READERS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys(("_hashlib", "_hmac", "_blake2", "_md5", "_sha1", "_sha2", "_sha3"), _hash),
    **dict.fromkeys(("_sha256", "_sha512", "xxhash"), _hash),
    "sqlite3.Connection": _database,
    "sqlite3.Cursor": lambda cursor: _database(cursor.connection),
    "sqlite3.Row": lambda row: (row.keys(), *row),
    "sqlalchemy.Engine": _engine,
    **dict.fromkeys(("_io._IOBase", "zipfile.ZipFile", "tarfile.TarFile"), _stream),
    "tempfile.SpooledTemporaryFile": _stream,
    "tempfile._TemporaryFileWrapper": lambda file: _opaque_if(not file.closed and file.readable()),
    "multiprocessing.ShareableList": tuple,
    **dict.fromkeys(
        ("queue.Queue", "_queue.SimpleQueue", "asyncio.Queue"), lambda each: _opaque_if(each.qsize())
    ),
    **dict.fromkeys(("concurrent.Future", "_asyncio.Future"), _opaque_if),
    "re.Match": lambda match: (match.re, match.string, match.regs),
    "posix.DirEntry": lambda entry: (entry.path,),
    "weakref.WeakMethod": lambda reference: (reference(),),
    "itertools.count": lambda counter: (repr(counter),),
    **dict.fromkeys(("builtins.odict_keys", "builtins.odict_values", "builtins.odict_items"), tuple),
    # A function of a C library has a name, and one that calls back into Python has none.
    "_ctypes.CFuncPtr": lambda function: _opaque_if("__name__" not in attributes_of(function)),
    # These hold nothing that a result could come from.
    **dict.fromkeys(
        (
            *("_abc", "_json", "_ssl", "select", "_csv.writer", "_multibytecodec.MultibyteCodec"),
            *("random.SystemRandom", "builtins.getset_descriptor", "builtins.classmethod_descriptor"),
            *("builtins.frame", "builtins.traceback", "_contextvars.Token"),
        ),
        lambda _: (),
    ),
}
