"""What the caller tells the template. A forked one inherits it, and a fresh one is sent it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._policy.middleware import Middleware
from .._shm.layout import Descriptors, Layout

SPAWNED, EXITED, UNBORN = range(3)
"""What the template says of a seat, with a pid, an exit code, or the reason why it could not fork."""


class Setup(NamedTuple):
    """The user's code that every worker needs."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    middleware: tuple[Middleware, ...]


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
    inherited: dict[int, Any]
    setup: Setup | Fresh
