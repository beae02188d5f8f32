"""A job's error: unpickled when it is first looked at, and logged if it never is."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._codec.exceptions import take_traceback, unpack_error, untravelled
from .._codec.values import Codec, Detached
from ..errors import JobKilled
from ..events import logger


class StoredError:
    def __init__(
        self, load: Callable[[], BaseException], *, quiet: bool = False, frames: TracebackType | None = None
    ) -> None:
        """`frames` lead back to this object, so they must not be in `load`, which is held until it is dropped."""
        self._quiet = quiet  # the user knows of it anyway, so it is never logged
        self._load, self._frames = load, frames
        self._loaded: list[BaseException] = []
        self._logger: weakref.finalize[Any, Any] | None = None

    @classmethod
    def of(cls, error: BaseException, *, quiet: bool = False) -> StoredError:
        # The caller's frames would keep the job's arguments, and the job itself, alive.
        link: BaseException | None = error
        while link is not None and link.__traceback__ is not None:
            link = link.with_traceback(None).__cause__
        return cls(lambda: error, quiet=quiet or isinstance(error, JobKilled))

    @classmethod
    def packed(cls, codec: Codec, packet: Detached, pins: object) -> StoredError:
        """`pins` keep the classes alive that the packet names."""
        return cls(lambda _=pins: unpack_error(codec, packet), frames=take_traceback(codec, packet))  # type: ignore[misc]

    @classmethod
    def unloadable(cls, name: str, cause: BaseException) -> StoredError:
        return cls.of(untravelled(pickle.UnpicklingError, f"the result of job {name!r}", cause))

    def peek(self) -> BaseException:
        if not self._loaded:
            error = self._load().with_traceback(self._frames) if self._frames else self._load()
            self._loaded.append(error)  # should two threads race here, both get the first
        return self._loaded[0]

    def error(self) -> BaseException:
        self.dismiss()
        return self.peek()

    def log_unless_seen(self, label: str) -> None:
        """When this is dropped, or when the program ends."""
        if not self._quiet:
            self._logger = weakref.finalize(self, _log_unseen, os.getpid(), label, self._load)

    def dismiss(self) -> None:
        if self._logger is not None:
            self._logger.detach()


def _log_unseen(pid: int, label: str, load: Callable[[], BaseException]) -> None:
    if os.getpid() == pid:
        error = load()
        logger.error("%s failed, and nobody looked: %r", label, error, exc_info=error)
