"""What the caller tells the template. A forked one inherits it, and a fresh one is sent it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._policy.middleware import Middleware
from .._shm.layout import Descriptors, Layout
from .._state.files import Position
from .._state.signals import Handler

SPAWNED, EXITED, UNBORN = range(3)
"""What the template says of a seat, with a pid, an exit code, or the reason why it could not fork."""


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
    """The caller's open files, as they were just before the fork."""

    positions: list[Position]
    writers: list[Any]


class Fresh(NamedTuple):
    """What a fresh interpreter needs in order to resemble the caller."""

    argv: list[str]
    package: str | None
    authkey: bytes
    tracker: int | None
    """The descriptor of `multiprocessing`'s resource tracker."""
    files: dict[str, str]
    settings: dict[str, dict[str, bytes]]
    """The small plain globals of the user's own modules, as packets."""
    scope: bytes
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
    threads: int
    threads_are_explicit: bool
    relayed_streams: tuple[str, ...]
    log_levels: dict[str, int]
    log_disabled: int
    log_configured: bool
    """Whether the caller's root logger has a handler."""
    cwd: bytes | None
    coverage: dict[str, Any] | None
    start_method: str | None
    """The default of `multiprocessing`, if the script has fixed it."""
    why_fresh: str | None
    forked: Forked | None
    inherited: dict[int, Any]
    setup: Setup | Fresh


def fresh_notice(pool: str, why: str) -> str:
    return (
        f"The workers of {pool} start from a fresh interpreter, not from a fork of the caller, because {why}"
    )
