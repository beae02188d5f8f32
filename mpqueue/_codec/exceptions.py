"""Exceptions, which must arrive with their type and attributes, or at least with their message."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from types import TracebackType

from ..errors import RemoteError
from .frames import from_the_job, with_source
from .values import Codec, Detached, Packed

_TUPLE_OVERHEAD = 64


class RemoteTraceback(Exception):
    """The `__cause__` of a job's exception: its traceback in the worker."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def pack_error(codec: Codec, error: BaseException, inline: int, note: str | None = None) -> Packed:
    """The exception is pickled apart from its description, so that the description survives it."""
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only()).strip()
    try:
        pickled: bytes | str = codec.pack_whole(error)
    except Exception as trouble:
        pickled = describe(trouble)
    address = 0
    if codec.tracebacks is not None and (frames := from_the_job(error.__traceback__)):
        codec.tracebacks[address := id(frames)] = frames
    try:
        return codec.pack((summary, "".join(report.format()), pickled, note, address), inline)
    except OSError as trouble:
        lost = f"There was no room for the details: {os.strerror(trouble.errno or 0)}"
    # What is left needs no block of the arena: the exception if it is small, or else the start of its message.
    room = inline - len(lost.encode()) - _TUPLE_OVERHEAD
    if isinstance(pickled, bytes) and len(pickled) <= room:
        room -= len(pickled)
    else:
        pickled = lost  # the pickle holds it once
    summary = summary.encode(errors="replace")[:room].decode(errors="ignore")
    return codec.pack((summary, lost, pickled, None, address), inline)


def take_traceback(codec: Codec, packet: Detached) -> TracebackType | None:
    """The frames of a packed error, if its job ran in this process."""
    return codec.tracebacks.pop(codec.unpack(packet)[-1], None) if codec.tracebacks else None


def unpack_error(codec: Codec, packet: Detached) -> BaseException:
    summary, remote, pickled, note, _ = codec.unpack(packet)
    error: object = pickled
    if isinstance(pickled, bytes):
        try:
            error = pickle.loads(pickled)
        except Exception as trouble:
            error = describe(trouble)
    if not isinstance(error, BaseException):
        error = RemoteError(f"{summary} (the exception itself could not travel from the worker: {error})")
    cause = RemoteTraceback(with_source(remote))
    BaseException.__setattr__(error, "__cause__", cause)  # even on a frozen dataclass
    if note:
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
