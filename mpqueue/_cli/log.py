"""Shows a runner's log on stderr, at the level that the global options ask for."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ..events import logger
from .invocation import options, say


class _StderrHandler(logging.Handler):
    def __init__(self, erase_status: Callable[[], object]) -> None:
        super().__init__()
        self._erase_status = erase_status

    def emit(self, record: logging.LogRecord) -> None:
        self._erase_status()
        say(record.getMessage())


def log_to_stderr(erase_status: Callable[[], object] = lambda: None) -> None:
    given = options()
    if given.debug or given.verbose or given.quiet:
        logger.setLevel(logging.DEBUG if given.debug else logging.INFO if given.verbose else logging.ERROR)
    if not logger.hasHandlers():  # a module of tasks may have set up logging of its own
        logger.addHandler(_StderrHandler(erase_status))
