"""Whole messages from workers to the caller, such as log records, on a way of their own beside the rings.

    piece:  worker, pid, the message's number, which piece this is, size, whether it is the last │ bytes

A piece is one atomic write to a pipe, and names its message. So threads, signal handlers and a job's own children can
all send at once. A worker waits once it is a few messages ahead of the caller's handlers: a chatty job holds up only
itself, and what waits in the pipe is bounded.
"""

from __future__ import annotations

import itertools
import marshal
import os
import select
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .scoreboard import Row

_HEADER = struct.Struct("iiqiH?")
_PIECE = select.PIPE_BUF - _HEADER.size
_WINDOW = 8
_MOST_UNFINISHED = 8192  # a sender that is killed or interrupted leaves one
_NO_WORKER, _END = -1, -2


class Sender:
    def __init__(self, fd: int, row: Row) -> None:
        self.pending = False
        """Whether there have been messages since the last `flush`."""
        self._fd, self._row, self._pid = fd, row, os.getpid()
        self._numbers = itertools.count()
        self._counts, self._sent = itertools.count(1), 0

    def send(self, topic: str, body: Any) -> None:
        data, pid, number = marshal.dumps((topic, body)), os.getpid(), next(self._numbers)
        worker = self._row.index if pid == self._pid else _NO_WORKER
        for index, at in enumerate(range(0, len(data), _PIECE)):
            piece = data[at : at + _PIECE]
            last = at + _PIECE >= len(data)
            os.write(self._fd, _HEADER.pack(worker, pid, number, index, len(piece), last) + piece)
        if worker != _NO_WORKER:
            self._sent, self.pending = next(self._counts), True
            self._await(self._sent - _WINDOW)

    def flush(self) -> None:
        """Wait until the caller has handled all that was sent."""
        self.pending = False
        self._await(self._sent)

    def _await(self, count: int) -> None:
        pause = 20e-6
        while count > 0 and not _receipt(self._pid, count) <= self._row.handled < _receipt(self._pid + 1, 0):
            time.sleep(pause := min(1.5 * pause, 0.005))


def receive(fd: int, rows: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    """Yields each topic and body, until `end`. A message counts as handled when the next is asked for."""
    unfinished: dict[tuple[int, int], list[bytes]] = {}
    counts: dict[int, tuple[int, int]] = {}
    with open(fd, "rb", closefd=False) as pipe:
        while True:
            worker, pid, number, index, size, last = _HEADER.unpack(pipe.read(_HEADER.size))
            if worker == _END:
                return
            pieces = unfinished.pop((pid, number), []) if index else []
            pieces.append(pipe.read(size))
            if not last:
                unfinished[pid, number] = pieces
                if len(unfinished) > _MOST_UNFINISHED:
                    del unfinished[next(iter(unfinished))]
                continue
            if len(pieces) == index + 1:
                yield marshal.loads(b"".join(pieces))
            if worker != _NO_WORKER:
                known, count = counts.get(worker, (pid, 0))
                counts[worker] = pid, count + 1 if known == pid else 1
                rows[worker].handled = _receipt(*counts[worker])


def end(fd: int) -> None:
    """Make `receive` return, after all that has been sent so far."""
    os.write(fd, _HEADER.pack(_END, 0, 0, 0, 0, True))


def _receipt(pid: int, count: int) -> int:
    """It has the pid, or a new worker would take the count of the one before it for its own."""
    return pid << 40 | count
