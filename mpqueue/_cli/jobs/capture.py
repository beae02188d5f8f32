"""Runs in a worker: reads a process's stdout and stderr until it ends.

They are pipes, because `> /dev/stderr` in the job would truncate a file.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Sequence

from .stream import JobOutput

_EXIT_POLL_MS = 50


class Capture:
    def __init__(self, streams: Sequence[JobOutput]) -> None:
        self._streams = streams
        self._reading: dict[int, JobOutput] = {}
        """The pipes that have not reached their end."""
        self._write_ends: list[int] = []
        self._poll = select.poll()

    def open(self) -> list[int]:
        """Return the descriptors that the process is to write to."""
        for stream in self._streams:
            read_fd, write_fd = os.pipe()
            self._reading[read_fd] = stream
            self._write_ends.append(write_fd)
            self._poll.register(read_fd, select.POLLIN)
        return self._write_ends

    def read_until_exit(self, pid: int) -> int:
        """Return the wait status. The pipes' end is not awaited: a background process may hold them for ever."""
        self._close_write_ends()
        ended = 0
        while not ended:
            self._read(_EXIT_POLL_MS)
            ended, status = os.waitpid(-1, os.WNOHANG if self._reading else 0)
            while ended not in (0, pid):  # an adopted orphan
                ended, status = os.waitpid(-1, os.WNOHANG)
        for _ in range(16):  # a pipe holds at most this many reads
            if not self._reading or not self._read(0):
                break
        for stream in self._streams:
            if stream.spilled:
                stream.spill()
        return status

    def read_until_closed(self, seconds: float) -> None:
        """Read until no process holds the pipes, or the time is up."""
        self._close_write_ends()
        deadline = time.monotonic() + seconds
        while self._reading and time.monotonic() < deadline:
            self._read(10)

    def close(self) -> None:
        self._close_write_ends()
        while self._reading:
            os.close(self._reading.popitem()[0])

    def _close_write_ends(self) -> None:
        while self._write_ends:
            os.close(self._write_ends.pop())

    def _read(self, timeout_ms: int) -> bool:
        """Read once from each pipe that is ready, and say whether any was."""
        for fd, _ in (ready := self._poll.poll(timeout_ms)):
            if chunk := os.read(fd, 1 << 16):
                self._reading[fd].add(chunk)
            else:
                self._poll.unregister(fd)
                del self._reading[fd]
                os.close(fd)
        return bool(ready)
