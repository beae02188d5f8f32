"""Sends log records and, where the caller's streams are no files, printed text to the caller."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

from .._channel.messages import Sender
from .plan import Plan

LOG, WARNING, TRACKER = "log", "warning", "tracker"
"""Topics of messages, beside "stdout" and "stderr"."""

_PLAIN = (str, int, float, bool, type(None))

_retired: list[list[logging.Handler]] = []  # dropped, they would flush or close what is the caller's


def warn(sender: Sender, subject: str, text: str) -> None:
    sender.send(WARNING, (subject, text))


def relay_streams(sender: Sender, plan: Plan) -> None:
    for name in plan.relayed_streams:
        raw = _RelayedStream(sender, name)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True))


def relay_tracker(sender: Sender) -> None:
    """A resource tracker of the worker's own would unlink, when the worker exits, what the caller still uses."""
    tracker = resource_tracker._resource_tracker  # noqa: SLF001
    if tracker._fd is None:  # type: ignore[attr-defined]  # noqa: SLF001
        tracker._send = lambda *message: sender.send(TRACKER, message)  # type: ignore[attr-defined]  # noqa: SLF001


def _all_loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]


def relay_logs(sender: Sender, plan: Plan) -> None:
    """Leave handling, filtering and propagation to the caller's loggers."""
    for logger in _all_loggers():
        _retired.append(logger.handlers)
        logger.handlers, logger.filters, logger.propagate = [], [], True
    logging.root.addHandler(_RelayHandler(sender))
    logging.basicConfig = own_logging_allowed(plan)(logging.basicConfig)


@contextlib.contextmanager
def own_logging_allowed(plan: Plan) -> Iterator[None]:
    """If the caller has not set logging up, let `logging.basicConfig` take effect here."""
    if plan.log_configured:
        yield
        return
    handlers = logging.root.handlers
    logging.root.handlers = [handler for handler in handlers if not isinstance(handler, _RelayHandler)]
    try:
        yield
    finally:
        logging.root.handlers = logging.root.handlers or handlers


@contextlib.contextmanager
def logging_kept() -> Iterator[None]:
    """Around an import whose set-up of logging has already happened in the caller."""
    before = {logger: (logger.level, list(logger.handlers)) for logger in _all_loggers()}
    try:
        yield
    finally:
        for logger in _all_loggers():
            _retired.append(logger.handlers)
            level, logger.handlers = before.get(logger, (logging.NOTSET, []))
            logger.propagate = True
            if logger.level != level:
                logger.setLevel(level)


class _RelayedStream(io.RawIOBase):
    def __init__(self, sender: Sender, name: str) -> None:
        self._sender, self.name = sender, name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def write(self, data: Any) -> int:
        self._sender.send(self.name, str(data, "utf-8", "replace"))
        return len(data)


class _RelayHandler(logging.Handler):
    def __init__(self, sender: Sender) -> None:
        super().__init__()
        self._sender = sender

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self._sender.send(LOG, (_portable(fields), self._has_company(record.name)))
        except Exception:
            self.handleError(record)

    def _has_company(self, name: str) -> bool:
        """Whether a handler that was added in this worker gets the logger's records too."""
        logger: logging.Logger | None = logging.getLogger(name)
        while logger and not set(logger.handlers) - {self}:
            logger = logger.parent
        return logger is not None


def _portable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    if type(value) is dict:
        return {_portable(key): _portable(each) for key, each in value.items()}
    return value if type(value) in _PLAIN else f"{value}"
