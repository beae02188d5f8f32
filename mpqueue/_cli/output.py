"""A job's stdout and stderr in the runner: holding them, printing them whole, and what the store keeps."""

from __future__ import annotations

import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from .capture import KEPT
from .invocation import as_message

if TYPE_CHECKING:
    from .status_line import StatusLine

Stream = bytes | str
"""The bytes themselves, or the path of a spool file, which does not exist if there were none."""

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

    def print(self, stdout: Stream, stderr: Stream, tag: bytes = b"") -> bool:
        """Say whether all of both was written. The `tag` goes before each line."""
        for stream, target in (stdout, sys.stdout), (stderr, sys.stderr):
            if stream and self.error is None:
                self.erase_status()
                try:
                    self._copy(stream, target.fileno(), tag)
                except OSError as error:
                    self.error = error
        return self.error is None or not (stdout or stderr)

    def tell(self, message: str) -> None:
        if not self._quiet:
            self.print(b"", f"{as_message(message)}\n".encode(sys.stderr.encoding, "backslashreplace"))

    def erase_status(self) -> None:
        if self.status:
            self.status.erase()

    def _copy(self, stream: Stream, fd: int, tag: bytes) -> None:
        with _open(stream) as source:
            for chunk in _tagged(source, tag) if tag else iter(partial(source.read, KEPT), b""):
                self._write(memoryview(chunk), fd)
                if self.status and os.isatty(fd):
                    self.status.mid_line = not chunk.endswith(b"\n")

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


def size_in_memory(stream: Stream) -> int:
    return len(stream) if isinstance(stream, bytes) else 0


def spooled(stream: Stream, path: str) -> Stream:
    """The same stream, moved to this file if it is in memory."""
    if not isinstance(stream, bytes) or not stream:
        return stream
    with open(path, "wb") as file:
        file.write(stream)
    return path


def discard(stream: Stream) -> None:
    if isinstance(stream, str):
        with suppress(FileNotFoundError):
            os.unlink(stream)


def kept(stream: Stream) -> str:
    """The end of the stream, as the store keeps it."""
    if isinstance(stream, bytes):
        return os.fsdecode(stream)
    with _open(stream) as source:
        skipped = source.seek(max(0, source.seek(0, os.SEEK_END) - KEPT))
        return f"[{skipped:,} earlier bytes were not kept]\n" * bool(skipped) + os.fsdecode(source.read())


def _open(stream: Stream) -> BinaryIO:
    if isinstance(stream, bytes):
        return io.BytesIO(stream)
    return open(stream, "rb") if os.path.exists(stream) else io.BytesIO()
