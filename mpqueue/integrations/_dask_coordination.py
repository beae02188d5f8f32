"""Makes Dask's locks, semaphores, events, queues and variables work in a pool's processes.

They need their Dask worker's process: most reach the scheduler through it, and a `SerializableLock` excludes only
its threads. So a pool's process sends each of their calls to the Dask worker, which makes it on a copy of the object.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import cloudpickle
from dask.utils import SerializableLock
from distributed import Event, Lock, MultiLock, Queue, Semaphore, Variable, Worker

from mpqueue._engine.callbacks import OwnThread

_FORWARDED: dict[Any, tuple[str, ...]] = {
    Event: ("clear", "is_set", "set", "wait"),
    Lock: ("acquire", "locked"),
    MultiLock: ("acquire", "locked", "release"),
    Queue: ("close", "get", "put", "qsize"),
    Semaphore: ("acquire", "close", "get_value", "register", "release"),
    SerializableLock: ("acquire", "locked", "release"),
    Variable: ("delete", "get", "set"),
}

Address = tuple[Any, bytes]
"""Of a Unix socket, with the key that it asks for."""


class Server:
    """Runs in the Dask worker. Each connection has a thread, since a call may wait for long."""

    def __init__(self, worker: Worker) -> None:
        key = os.urandom(32)
        self._listener = Listener(family="AF_UNIX", backlog=128, authkey=key)
        self.address: Address = self._listener.address, key
        self._worker, self._closing = worker, False
        self._processes: dict[int, _Process] = {}
        self._thread = OwnThread("mpqueue-dask", self._accept)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        # Nothing else ends an `accept`. With the key, this would wait for an answer from a thread that may have ended.
        Client(self._listener.address).close()
        self._thread.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closing:
            # A process may die as it connects.
            with contextlib.suppress(EOFError, ConnectionError, AuthenticationError):
                OwnThread("mpqueue-dask", functools.partial(self._serve, self._listener.accept())).start()

    def _serve(self, connection: Connection) -> None:
        # A process never closes a connection, so the end of one is the end of that process.
        with connection, contextlib.suppress(EOFError, ConnectionError):
            pid = connection.recv()
            process = self._processes.setdefault(pid, _Process(self._worker))
            try:
                while True:
                    connection.send_bytes(process.answer(connection.recv_bytes()))
            finally:
                self._processes.pop(pid, None)
                process.release_all()


class _Process:
    """The Dask worker's copies of the objects of one of the pool's processes."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._copies: dict[tuple[int, bytes], Any] = {}
        self._held: list[Any] = []

    def answer(self, request: bytes) -> bytes:
        try:
            return bytes(cloudpickle.dumps((self._call(*pickle.loads(request)), None)))
        except Exception as error:
            return bytes(cloudpickle.dumps((None, error)))

    def _call(self, cls: type, name: str, key: tuple[int, bytes], args: Any, kwargs: Any) -> Any:
        if key not in self._copies:
            if cls is not SerializableLock:
                _ = self._worker.client  # made on first use, and then the one that such objects find
            self._copies[key] = pickle.loads(key[1])
        copy = self._copies[key]
        result = getattr(cls, name)(copy, *args, **kwargs)
        if name == "acquire" and result:
            self._held.append(copy)
        elif name == "release" and copy in self._held:
            self._held.remove(copy)
        return result

    def release_all(self) -> None:
        """A task that crashed or was killed must not hold up the others."""
        while self._held:
            self._held.pop().release()


def forward_to(address: Address) -> None:
    """Called in each of the pool's processes, and changes Dask's classes only there."""
    for cls, names in _FORWARDED.items():
        for name in names:
            setattr(cls, name, _forwarder(address, cls, name))
        if "release" in names:
            cls.__enter__, cls.__exit__ = _enter, _exit
    # These two would look for a client as soon as the object is made.
    MultiLock.__init__ = _name_locks  # type: ignore[method-assign]
    Queue._maybe_start = lambda self: None  # type: ignore[method-assign]  # noqa: SLF001


def _forwarder(address: Address, cls: type, name: str) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = cloudpickle.dumps((cls, name, (id(self), cloudpickle.dumps(self)), args, kwargs))
        idle = _idle.setdefault(os.getpid(), [])
        try:
            connection = idle.pop()
        except IndexError:
            _all.append(connection := Client(address[0], authkey=address[1]))
            connection.send(os.getpid())
        connection.send_bytes(request)
        result, error = connection.recv()
        idle.append(connection)
        if error is not None:
            raise error
        return result

    return forward


_idle: dict[int, list[Connection]] = {}
"""By process ID, since a task may fork."""
_all: list[Connection] = []
"""Keeps a connection open even if a call on it was interrupted."""


def _enter(self: Any) -> Any:
    self.acquire()
    return self


def _exit(self: Any, *exc_info: object) -> None:
    self.release()


def _name_locks(self: Any, names: list[str] | None = None, client: object = None) -> None:
    self.names = names or []
