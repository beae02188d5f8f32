"""Prints each job's output in one piece, in the order of the jobs if asked, above the status line."""

from __future__ import annotations

import io
import os
import sys
import time
from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ..durable.store import WAITING, Store
from .invocation import say
from .process import KEPT

if TYPE_CHECKING:
    from .status_line import StatusLine

Stream = bytes | str
"""The bytes themselves, or the path of a spool file, which does not exist if there were none."""


class Output(NamedTuple):
    stdout: Stream = b""
    stderr: Stream = b""
    message: str | None = None


class _Place:
    """A job's place in the order of output."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.running = True
        self.will_retry = False


class Printer:
    def __init__(self, store: Store, *, keep_order: bool, quiet: bool, status: StatusLine | None) -> None:
        self._store = store
        self._keep_order = keep_order
        self._quiet = quiet
        self._status = status
        self._order: OrderedDict[str, _Place] = OrderedDict()
        self._next_check = 0.0
        self.write_error: OSError | None = None

    def reserve(self, job_id: str) -> None:
        if self._keep_order:
            self._order.setdefault(job_id, _Place()).running = True

    def add(self, job_id: str, output: Output) -> None:
        if self._keep_order:
            self._order[job_id].outputs.append(output)
        else:
            self._print(output)

    def release(self, job_id: str, *, will_retry: bool = False) -> None:
        if place := self._order.get(job_id):
            place.running, place.will_retry = False, will_retry
            self._advance()

    def progress(self, done: int, failed: int, left: int) -> None:
        if self._order and time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + 0.5
            self._check_awaited_retry()
        if self._status:
            self._status.draw(done, failed, left)

    def tell(self, message: str) -> None:
        if not self._quiet:
            self.erase_status()
            say(message)

    def erase_status(self) -> None:
        if self._status:
            self._status.erase()

    def close(self) -> None:
        for place in self._order.values():
            place.running = place.will_retry = False
        self._advance()
        self.erase_status()

    def _check_awaited_retry(self) -> None:
        """Stop waiting for the first job's retry if another runner has taken it, or it was removed."""
        job_id, place = next(iter(self._order.items()))
        if not place.running:
            record = self._store.get([job_id]).get(job_id)
            self.release(job_id, will_retry=bool(record and record.state in WAITING))

    def _advance(self) -> None:
        """Print the output of the jobs at the front of the order that have ended for good."""
        while self._order:
            place = next(iter(self._order.values()))
            if place.running or place.will_retry:
                return
            for output in self._order.popitem(last=False)[1].outputs:
                self._print(output)

    def _print(self, output: Output) -> None:
        for stream, target in (output.stdout, sys.stdout), (output.stderr, sys.stderr):
            if not stream or self.write_error is not None:
                continue
            try:
                self.erase_status()
                with _open(stream) as source:
                    while chunk := source.read(KEPT):
                        target.buffer.write(chunk)
                        target.buffer.flush()
                        if self._status and target.isatty():
                            self._status.mid_line = not chunk.endswith(b"\n")
            except OSError as error:
                self.write_error = error
            if isinstance(stream, str):
                with suppress(FileNotFoundError):
                    os.unlink(stream)
        if output.message:
            self.tell(output.message)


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
