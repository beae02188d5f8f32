"""Delivers what workers log, print and warn of, on a thread that does nothing else."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from typing import Any

from ..._channel import messages
from ..._channel.scoreboard import Row
from ..._worker.relay import LOG, TRACKER, WARNING
from ...events import logger


def deliver_all(fd: int, rows: Sequence[Row], warn: Callable[[str, str], None]) -> None:
    for topic, body in messages.receive(fd, rows):
        try:
            _deliver(topic, body, warn)
        except BaseException:  # workers wait for this thread, so no handler may end it
            logger.exception("a worker's %s could not be delivered", topic)


def _deliver(topic: str, body: Any, warn: Callable[[str, str], None]) -> None:
    if topic == LOG:
        fields, handled = body
        target = logging.getLogger(fields["name"])
        if target.hasHandlers() or not handled:  # or logging's last resort would print it again
            target.handle(logging.makeLogRecord(fields))
    elif topic == WARNING:
        warn(*body)
    elif topic == TRACKER:
        resource_tracker._resource_tracker._send(*body)  # type: ignore[attr-defined]  # noqa: SLF001
    elif stream := getattr(sys, topic):
        stream.write(body)
