"""Exceptions, which must arrive with their type and attributes, or at least with their message."""

from __future__ import annotations

import contextlib
import copyreg
import pickle
import sys
import traceback
import types
from typing import TYPE_CHECKING, Any

from ..errors import RemoteError

if TYPE_CHECKING:
    from .values import Codec, Detached, Packed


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
    return codec.pack((summary, "".join(report.format()), pickled, note), inline)


def unpack_error(codec: Codec, packet: Detached) -> BaseException:
    summary, remote, pickled, note = codec.unpack(packet)
    error: object = pickled
    if isinstance(pickled, bytes):
        try:
            error = pickle.loads(pickled)
        except Exception as trouble:
            error = describe(trouble)
    if not isinstance(error, BaseException):
        error = RemoteError(f"{summary} (the exception itself could not travel from the worker: {error})")
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(remote))  # even on a frozen dataclass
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


def reduce(error: BaseException) -> Any:
    """Rebuild without the class's own `__init__`, whose parameters are often not the exception's `args`."""
    cls = type(error)
    if cls in copyreg.dispatch_table or any(
        isinstance(getattr(cls, name, None), types.FunctionType)
        for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    ):
        return NotImplemented
    native: Any = error.__reduce__()
    maker, args, *state = native
    if maker is not cls:
        return NotImplemented
    attributes = dict(state[0]) if state and state[0] else {}
    attributes.pop("obj" if isinstance(error, AttributeError) else "", None)  # often large, or unpicklable
    for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            attributes[name] = getattr(error, name)
    return _rebuild, (cls, args), attributes, None, None, _restore


def _rebuild(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    def native(name: str) -> Any:
        methods = (getattr(base, name) for base in cls.__mro__)
        return next(method for method in methods if not isinstance(method, types.FunctionType))

    error: BaseException = native("__new__")(cls, *args)
    native("__init__")(error, *args)
    return error


def _restore(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
