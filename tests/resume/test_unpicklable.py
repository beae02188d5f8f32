"""An object with no pickle counts by its contents, or is warned of. Locks, logs and the like are neither."""

import collections
import contextlib
import csv
import ctypes
import decimal
import gzip
import hashlib
import hmac
import io
import itertools
import json
import logging
import mmap
import queue
import random
import re
import sqlite3
import ssl
import sys
import tempfile
import threading
import zipfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import mpqueue
from mpqueue._resume.fingerprint import Fingerprinter


@pytest.fixture
def look(tmp_path, monkeypatch):
    """Makes an object and closes it again. Gives its hash as the data of a job, and whether it is opaque."""
    monkeypatch.chdir(tmp_path)

    def look(make, *args):
        obj, notes = make(*args), Fingerprinter(arguments=False, thorough=True)
        try:
            return notes.of(obj), bool(notes.opaque)
        finally:
            getattr(getattr(obj, "connection", obj), "close", tuple)()

    return look


def database(data, place=":memory:", table="t", **options):
    connection = sqlite3.connect(place, **options)
    connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (a parsed)")
    connection.execute(f"INSERT INTO {table} VALUES (?)", [data])
    return connection


def customized_database(data):
    connection = database(data, table='"odd ""name"""', detect_types=sqlite3.PARSE_DECLTYPES)
    connection.row_factory, connection.text_factory = lambda *_: None, bytes
    return connection


def archive(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as writer:
        writer.writestr(zipfile.ZipInfo("a"), data)
    return zipfile.ZipFile(file)


def filled(obj, method, data):
    getattr(obj, method)(data)
    return obj


READABLE = {
    "a database in memory": database,
    "a temporary database": lambda data: database(data, ""),
    "a temporary table": lambda data: database(data, "file.db", "temp.t"),
    "a database with factories": customized_database,
    "a cursor": lambda data: database(data).cursor(),
    **{name: getattr(hashlib, name) for name in ("md5", "sha256", "blake2b", "shake_128")},
    "a hash's method": lambda data: hashlib.sha1(data).copy,
    "hmac": lambda data: hmac.new(data, b"", "sha256"),
    "BytesIO": io.BytesIO,
    "StringIO": lambda data: io.StringIO(data.decode()),
    "text in memory": lambda data: io.TextIOWrapper(io.BytesIO(data)),
    "gzip in memory": lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data, mtime=0))),
    "an archive in memory": archive,
    "a spooled file": lambda data: filled(tempfile.SpooledTemporaryFile(), "write", data),  # noqa: SIM115
    "mmap": lambda data: filled(mmap.mmap(-1, 1), "write", data),
    "ctypes": ctypes.create_string_buffer,
    "a decimal context": lambda data: decimal.Context(int(data)),
    "a match": lambda data: re.match(b".", data),
    "an iterator": lambda data: iter([data]),
    "an ordered view": lambda data: collections.OrderedDict(a=data).values(),
}
if sys.version_info >= (3, 14):  # Before that it has a pickle.
    READABLE["a counter"] = lambda data: itertools.count(int(data))


@pytest.mark.parametrize("kind", READABLE)
def test_contents_that_can_be_read_count(look, kind, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "PARSED", lambda _: object())
    first, again, other = (look(READABLE[kind], data) for data in (b"1", b"1", b"2"))
    assert first == again != other and not (first[1] or other[1])


class Pointers(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p),)


OPAQUE = {
    "zlib": zlib.compressobj,
    "a generator": lambda: (n for n in range(3)),
    "a reader of rows": lambda: csv.reader(["a"]),
    "a pointer": lambda: ctypes.pointer(ctypes.c_int(1)),
    "a native object with attributes": lambda: Pointers(text=b"a", extra=1),
    "a callback": lambda: ctypes.CFUNCTYPE(None)(print),
    "a temporary file": tempfile.TemporaryFile,
    "a named temporary file": tempfile.NamedTemporaryFile,
    "a queue with items": lambda: filled(queue.Queue(), "put", 1),
    "a future": Future,
}


@pytest.mark.parametrize("kind", OPAQUE)
def test_contents_that_cannot_be_read_are_opaque(look, kind):
    first, again = look(OPAQUE[kind]), look(OPAQUE[kind])
    assert first == again and first[1]


def test_a_database_of_another_thread_is_opaque():
    notes = Fingerprinter(arguments=False, thorough=True)
    with contextlib.closing(database(1)) as connection, ThreadPoolExecutor() as other:
        other.submit(notes.of, connection).result()
    assert notes.opaque == [sqlite3.Connection]


def committed(connection):
    connection.commit()
    return connection


WITHOUT_DATA = {
    "locks": lambda _: (threading.Lock(), threading.RLock(), threading.Condition(), queue.Queue()),
    "a logger": lambda _: logging.getLogger("a"),
    "a handler": lambda _: logging.StreamHandler(io.StringIO()),
    "a log": lambda data: filled(open("log", "ab+"), "write", data),  # noqa: SIM115
    "a writer of rows": lambda _: csv.writer(sys.stderr),
    "captured output": lambda data: print(data) or [sys.stdout, sys.stderr],
    "a database on disk": lambda data: committed(database(data, "file.db")),
    "tools": lambda _: (json.JSONDecoder(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), random.SystemRandom()),
    "a C function": lambda _: ctypes.pythonapi.Py_IsInitialized,
}


@pytest.mark.parametrize("kind", WITHOUT_DATA)
def test_what_holds_no_data_causes_no_discard_and_no_warning(look, kind):
    first, other = (look(WITHOUT_DATA[kind], data) for data in (b"1", b"2"))
    assert first == other and not first[1]


HELD = None


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (database, lambda _: HELD.execute("SELECT a FROM t").fetchall()),
        (hashlib.sha256, lambda _: HELD.hexdigest()),
    ],
)
def test_a_resumed_map_follows_a_global_that_has_no_pickle(tmp_path, monkeypatch, caplog, make, read):
    for data, ran in (b"1", 1), (b"1", 0), (b"2", 1):
        monkeypatch.setitem(globals(), "HELD", make(data))
        with mpqueue.Pool(inline=True) as pool:
            assert list(pool.map(read, [0], checkpoint=tmp_path / "kept")) == [read(0)]
            assert pool.stats().succeeded == ran
        getattr(HELD, "close", tuple)()
    [record] = caplog.records
    assert "discarding 1 result, because the global" in record.getMessage()


class Task:
    def run(self):
        return type(HELD).__name__


def test_an_opaque_object_that_only_the_items_reach_is_warned_of_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(globals(), "HELD", zlib.compressobj())
    for warnings in 0, 1:
        with mpqueue.Pool(inline=True) as pool:
            list(pool.map(lambda task: task.run(), [Task(), Task()], checkpoint=tmp_path / "kept"))
        assert caplog.text.count("cannot tell whether the Compress in the global") == warnings
