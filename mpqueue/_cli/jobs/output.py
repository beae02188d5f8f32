"""Prints jobs' output whole, and the runner's messages."""

from __future__ import annotations

import io
import os
import select
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from ..invocation import as_message
from .stream import KEPT, JobOutput

if TYPE_CHECKING:
    from .status_line import StatusLine

_PATIENCE = 0.25
"""Seconds for which a reader may take nothing, once the runner is due to end."""


class Printer:
    """Writes jobs' output and the runner's messages above the status line."""

    def __init__(self, *, quiet: bool, status: StatusLine | None) -> None:
        self._quiet = quiet
        self.status = status
        self.overdue: Callable[[], bool] = lambda: False
        """Whether the runner is due to end, and so no longer waits for a reader that has stalled."""
        self.error: OSError | None = None
        """Why output was lost. Nothing is written after that."""

    def print(self, streams: Sequence[JobOutput], tag: bytes) -> bool:
        """Say whether all of a job's stdout and stderr was written. The `tag` goes before each line."""
        printed = True
        for stream, target in zip(streams, (sys.stdout, sys.stderr), strict=True):
            if stream.in_memory or stream.spilled:
                printed = self._copy(stream.open, target.fileno(), tag)
        return printed

    def tell(self, message: str) -> None:
        if not self._quiet:
            line = f"{as_message(message)}\n".encode(sys.stderr.encoding, "backslashreplace")
            self._copy(partial(io.BytesIO, line), sys.stderr.fileno(), b"")

    def erase_status(self) -> None:
        if self.status:
            self.status.erase()

    def _copy(self, open_source: Callable[[], BinaryIO], fd: int, tag: bytes) -> bool:
        if self.error is None:
            self.erase_status()
            try:
                with open_source() as source:
                    for chunk in _tagged(source, tag) if tag else iter(partial(source.read, KEPT), b""):
                        self._write(memoryview(chunk), fd)
                        if self.status and os.isatty(fd):
                            self.status.mid_line = not chunk.endswith(b"\n")
            except OSError as error:
                self.error = error
        return self.error is None

    def _write(self, data: memoryview, fd: int) -> None:
        """A pipe that is ready takes `PIPE_BUF` bytes without blocking, so a stop is never held up in `write`."""
        step = len(data) if os.path.isfile(fd) else select.PIPE_BUF
        while data:
            if select.select([], [fd], [], _PATIENCE)[1]:
                with suppress(BlockingIOError):  # another writer has filled the pipe
                    data = data[os.write(fd, data[:step]) :]
            elif self.overdue():
                raise InterruptedError("the reader of the output has stalled")


def _tagged(source: BinaryIO, tag: bytes) -> Iterator[bytes]:
    """It ends the last line, so that the next job's tag starts one."""
    at_start = True
    while chunk := source.read(max(1, KEPT // len(tag))):
        yield tag * at_start + chunk[:-1].replace(b"\n", b"\n" + tag) + chunk[-1:]
        at_start = chunk.endswith(b"\n")
    if not at_start:
        yield b"\n"
