"""What workers tell the caller in passing: log records, printed text, and why they could not start."""

from __future__ import annotations

import logging
import marshal
import sys
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any

from .._channel.layout import NOTE_END, NOTE_START
from .._worker.relay import LOG, START_FAILED, TRACKER, WARNING

if TYPE_CHECKING:
    from .ledger import Ledger


class Notes:
    def __init__(self, ledger: Ledger) -> None:
        self.pending = 0
        """Notes that the courier has yet to deliver. Results wait behind them."""
        self.start_failures: dict[int, bytes] = {}
        self._ledger = ledger
        self._unfinished: dict[int, list[bytes]] = {}

    def take(self, sender: int, kind: int, worker: int, piece: bytes) -> None:
        """Called under the mutex."""
        if kind & NOTE_START:
            self._unfinished[sender] = []
        self._unfinished[sender].append(piece)
        if kind & ~NOTE_START == NOTE_END:
            topic, body = marshal.loads(b"".join(self._unfinished.pop(sender)))
            if topic == START_FAILED:
                self.start_failures[worker] = body
            else:
                self.pending += 1
                self._ledger.courier.post(self._deliver, topic, body)

    def _deliver(self, topic: str, body: Any) -> None:
        try:
            if topic == LOG:
                fields, handled = body
                logger = logging.getLogger(fields["name"])
                if logger.hasHandlers() or not handled:  # or logging's last resort would print it again
                    logger.handle(logging.makeLogRecord(fields))
            elif topic == WARNING:
                self._ledger.codec.warn(*body)
                self._ledger.codec.issue_warnings()
            elif topic == TRACKER:
                resource_tracker._resource_tracker._send(*body)  # type: ignore[attr-defined]
            elif stream := getattr(sys, topic):
                stream.write(body)
        finally:
            with self._ledger.mutex:
                self.pending -= 1
