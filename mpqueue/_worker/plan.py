"""What the caller tells the template. A forked one inherits it, and a fresh one is sent it."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from .._channel.layout import Descriptors, Layout
from .._codec.catalog import Holder
from .._policy.middleware import Middleware
from .._state.forking.files import Position
from .._state.forking.signals import Handler
from .._state.randomness.streams import Seed
from .._state.settings import Values
from .._tuples import NamedTuple

REQUEST = struct.Struct("ii")
"""From the caller: the pid of the template that is meant, and the index of a worker to fork."""
BUSY = 0, 0
"""In place of a request: jobs may be running, so the template has to keep watch."""
BUSY_EVERY = 0.5
CLOSING = 0, 1
"""In place of a request: the workers are leaving, so the spare can end while they do."""
NEWS = struct.Struct("iiq")
"""From the template: one of the kinds below, a worker's index, and a number."""
SPAWNED = 0  # with the pid
EXITED = 1  # with the exit code
NOT_FORKED = 2  # with the errno
REPLACED = 3  # with the new template's pid. The old one has died, and its workers with it
PAUSED, RESUMED = 4, 5  # with the moment, by `time.monotonic_ns`, at which all workers stop or go on
STACK_FILE = 6  # with the descriptor of the file to which the new worker writes its stack
TOO_LARGE = 7  # with the bytes of a worker that is about to be killed, because memory is running out


class Setup(NamedTuple):
    """The user's code that every worker needs."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    middleware: tuple[Middleware, ...]
    handlers: tuple[tuple[int, Handler], ...] = ()
    """The script's signal handlers, which are filled in when the template starts."""

    @property
    def given(self) -> tuple[Any, ...]:
        """What was passed to the pool."""
        return self.initializer, self.initargs, self.middleware


class Forked(NamedTuple):
    """What the caller had just before the fork."""

    positions: list[Position]
    writers: list[Any]
    generators: list[Any]
    """The random ones that the user's code holds."""
    arrays: list[Any]
    """They are kept, since a view of one goes by its address."""
    questions: socket.socket
    """On which the caller asks what an object was at the fork."""


class Fresh(NamedTuple):
    """What a fresh interpreter needs in order to resemble the caller."""

    package: str | None
    authkey: bytes
    tracker: int | None
    """The descriptor of `multiprocessing`'s resource tracker."""
    setup: bytes


class Plan(NamedTuple):
    name: str
    caller: int
    key: int
    layout: Layout
    fds: Descriptors
    queues: tuple[str, ...]
    max_tasks: int | None
    max_memory: int | None
    keep_memory: bool
    cpus: int
    threads: int
    threads_are_explicit: bool
    relayed_streams: tuple[str, ...]
    log_configured: bool
    """Whether the caller's root logger has a handler."""
    cwd: bytes | None
    coverage: dict[str, Any] | None
    start_method: str | None
    """The default of `multiprocessing`, if the script has fixed it."""
    why_fresh: str | None
    forked: Forked | None
    inherited: dict[int, Holder]
    settings: Values
    """Those of the caller's settings that the template has without being told."""
    scope: bytes | None
    """What the setup needs in a fresh template."""
    seed: Seed
    serial: int
    """Counts the templates that the caller has started."""
    generation: int
    """Counts the restarts of this pool."""
    setup: Setup | Fresh


@contextlib.contextmanager
def socket_of(link: Connection) -> Iterator[socket.socket]:
    """Borrows the link between the caller and the template, for what only a socket can do."""
    borrowed = socket.socket(fileno=link.fileno())
    try:
        borrowed.setblocking(True)  # whatever the program's default timeout is
        yield borrowed
    finally:
        borrowed.detach()


def fresh_notice(pool: str, why: str) -> str:
    return (
        f"The workers of {pool} start from a fresh interpreter, not from a fork of the caller, because {why}"
    )
