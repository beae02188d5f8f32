"""The script's signal handlers, which workers keep."""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable
from typing import Any

from ..._codec import modules, naming

Handler = Callable[[int, Any], object]

_MANAGED = (signal.SIGINT, signal.SIGTERM, signal.SIGURG, signal.SIGCHLD)

# `signal.getsignal` turns its answer into an enum, which for all signals takes as long as a fork.
_handler_of: Any = signal._signal.getsignal  # type: ignore[attr-defined]  # noqa: SLF001


class Deferred:
    """Takes a handler's place for a while, and has the signal noted instead."""

    def __init__(self, handler: Handler, note: Callable[[int], object]) -> None:
        self.handler, self._note = handler, note

    def __call__(self, signum: int, frame: object) -> None:
        self._note(signum)


class Unsent:
    """Takes the place of a handler that a fresh template could not be given."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, signum: int, frame: object) -> None:
        raise RuntimeError(
            f"the worker got signal {signum} ({signal.strsignal(signum)}), but the caller's handler {self.name!r} "
            "could not be sent to it. Install the handler in the job or in the pool's initializer"
        )


def installed() -> dict[int, Handler]:
    """All handlers that are written in Python."""
    return {signum: each for signum in range(1, signal.NSIG) if callable(each := _handler_of(signum))}


def for_workers() -> dict[int, Handler]:
    """The program's handlers, except for the signals that the pool manages."""
    found = {}
    for signum, handler in installed().items():
        while isinstance(handler, Deferred):
            handler = handler.handler
        if signum not in _MANAGED:
            found[signum] = handler
    return found


def is_portable(handler: object) -> bool:
    """Whether a copy can mean the same. A library's closure or method, such as a server's, acts on the caller."""
    return _is_users(handler) or naming.is_importable(_function_of(handler))


def any_is_users() -> bool:
    """If so, the program's variables can change at any moment, as they can beside a thread."""
    return any(map(_is_users, installed().values()))


def _is_users(handler: object) -> bool:
    return modules.is_users(getattr(_function_of(handler), "__module__", None) or "")


def _function_of(handler: object) -> object:
    return _function_of(handler.func) if isinstance(handler, functools.partial) else handler
