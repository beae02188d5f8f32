"""Exceptions, which must arrive with their type and attributes, or at least with their message."""

from __future__ import annotations

import errno
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

from .._channel.segment import has_unusable
from ..errors import RemoteError
from .exception_state import Salvaged
from .frames import from_the_job, with_source
from .values import ATOMS, Codec, Detached, Packed

_TUPLE_OVERHEAD = 64
# Drivers report the error of a system call as text, in an exception of their own. The last two are psycopg's words.
_SIGNS_OF_DISCONNECTION = (
    *(os.strerror(errno.EBADF), os.strerror(errno.ENOTSOCK)),
    *("connection socket closed", "another command is already in progress"),
)
_DISCONNECTED = (
    "The job may have used a connection that was opened before the pool's workers started. Workers cannot use the "
    "caller's sockets and pipes, since their messages would mix. Open the connection in the job or in the pool's "
    "initializer. With Django, call django.db.connections.close_all() before the first job; with SQLAlchemy, give the "
    "pool initializer=lambda: engine.dispose(close=False)."
)


class RemoteTraceback(Exception):
    """The `__cause__` of a job's exception: its traceback in the worker."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def pack_error(codec: Codec, error: BaseException, inline: int, note: str | None = None) -> Packed:
    """The exception is pickled apart from its description, so that the description survives it."""
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only()).strip()
    remote, pickles, address = "".join(report.format()), _pickles_of(codec, error), 0
    notes = [note] if note else []
    if any(sign in remote for sign in _SIGNS_OF_DISCONNECTION) and has_unusable():
        notes.append(_DISCONNECTED)
    if codec.tracebacks is not None and (frames := from_the_job(error.__traceback__)):
        codec.tracebacks[address := id(frames)] = frames
    try:
        return codec.pack((summary, remote, pickles, notes, address), inline)
    except OSError as trouble:
        lost = f"There was no room for the details: {os.strerror(trouble.errno or 0)}"
    # What is left needs no block of the arena: the exception if it is small, or else the start of its message.
    room = inline - len(lost.encode()) - _TUPLE_OVERHEAD
    if isinstance(pickled := pickles[0], bytes) and len(pickled) <= room:
        room -= len(pickled)
    else:
        pickled = lost  # the pickle holds it once
    summary = summary.encode(errors="replace")[:room].decode(errors="ignore")
    return codec.pack((summary, lost, [pickled], (), address), inline)


def _pickles_of(codec: Codec, error: BaseException) -> list[bytes | str]:
    """From the most complete to the surest to load. Where one cannot be made, a text says why."""

    def attempt(make: Callable[[], object]) -> bytes | str:
        try:
            return codec.pack_whole(make())
        except Exception as trouble:
            return describe(trouble)

    def travels(part: object) -> bool:
        return isinstance(attempt(lambda: part), bytes)

    pickles = [attempt(lambda: error)]
    if isinstance(pickles[0], str):
        pickles.append(attempt(lambda: Salvaged(error, travels)))
    return [*pickles, attempt(lambda: Salvaged(error, lambda part: type(part) in ATOMS))]


def take_traceback(codec: Codec, packet: Detached) -> TracebackType | None:
    """The frames of a packed error, if its job ran in this process."""
    return codec.tracebacks.pop(codec.unpack(packet)[-1], None) if codec.tracebacks else None


def unpack_error(codec: Codec, packet: Detached) -> BaseException:
    summary, remote, pickles, notes, _ = codec.unpack(packet)
    troubles = []
    for pickled in pickles:
        try:
            error: object = pickle.loads(pickled) if isinstance(pickled, bytes) else pickled
        except Exception as trouble:
            error = describe(trouble)
        if isinstance(error, BaseException):
            break
        troubles.append(error)
    if not isinstance(error, BaseException):
        error = RemoteError(
            f"{summary} (the exception itself could not travel from the worker: {troubles[0]})"
        )
    elif troubles:
        notes = [f"Parts of this exception could not travel from the worker: {troubles[0]}", *notes]
    cause = RemoteTraceback(with_source(remote))
    BaseException.__setattr__(error, "__cause__", cause)  # even on a frozen dataclass
    for note in notes:
        add_note(error, note)
    return error


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def untravelled(kind: type[pickle.PickleError], what: str, cause: BaseException) -> pickle.PickleError:
    verb = "pickled" if kind is pickle.PicklingError else "unpickled"
    error = kind(f"{what} cannot be {verb}: {describe(cause)}")
    error.__cause__ = cause
    return error


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`. Python 3.10 has none and prints no notes, so there it goes into the cause too."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    if sys.version_info < (3, 11) and isinstance(error.__cause__, RemoteTraceback | None):
        above = error.__cause__.args[0] if error.__cause__ else ""
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"{above}{note}\n"))
