"""Runs in a worker: one shell job's process, from its start to its exit code and output."""

from __future__ import annotations

import ctypes
import errno
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial

from .._channel.segment import LINUX, libc
from .._policy.redaction import digest
from .._worker import tree
from ..errors import Interrupted
from ..validators import JobInfo
from .placeholders import Template
from .quoting import printable

KEPT = 1 << 20
"""Bytes of each stream that the store keeps. Longer output travels to the runner in a file."""
_EXIT_POLL_MS = 50
_CLEANUP = 0.1
"""Seconds from SIGTERM to SIGKILL. It is well within the time that the pool gives an interrupted worker."""
_PR_SET_CHILD_SUBREAPER = 36


Completed = tuple[int, bytes | None, bytes | None]
"""The exit status, negative for a signal; then stdout and stderr, each `None` if it is in its spool file."""


class CannotStart(Exception):
    """The command itself is at fault, so every job would fail alike."""


class Command:
    def __init__(self, template: Template, program: str | None, store: str | None, spool: str) -> None:
        self._template = template
        self._program = program
        self._store = store
        self._spool = spool

    def spool_file(self, job_id: str, attempt: int, stream: int) -> str:
        """Where long output goes. The runner computes the same path, even for a job that never returned."""
        return os.path.join(self._spool, f"{digest(job_id)}-{attempt}-{stream}")

    @cached_property
    def _environment(self) -> dict[bytes, bytes]:
        if self._store is None:
            return dict(os.environb)
        return {**os.environb, b"Q": os.fsencode(self._store), b"MPQUEUE_STORE": os.fsencode(self._store)}

    def __call__(self, job: JobInfo) -> Completed:
        words = self._template.expand(job.args)
        with ExitStack() as stack:
            streams = [
                stack.enter_context(_Stream(partial(self.spool_file, job.id, job.attempt, number)))
                for number in (0, 1)
            ]
            try:
                pid = self._spawn(words, job, streams)
            except OSError as error:
                return self._not_started(error)
            try:
                status = _read_until_exit(pid, streams)
            except Interrupted:
                _ask_to_end(streams)
                for stream in streams:
                    stream.spill()
                _end_descendants()
                raise
            return os.waitstatus_to_exitcode(status), streams[0].take(), streams[1].take()

    def _spawn(self, words: list[str], job: JobInfo, streams: Sequence[_Stream]) -> int:
        self._environment[b"Qn"] = b"%d" % job.attempt
        self._environment[b"Qd"] = os.fsencode(job.kwargs.get("data", ""))
        try:
            return os.posix_spawnp(
                self._program or words[0],
                words,
                self._environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, stream.write_fd, fd) for fd, stream in enumerate(streams, 1)
                ],
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two
            )
        finally:
            for stream in streams:
                os.close(stream.write_fd)

    def _not_started(self, error: OSError) -> Completed:
        """Fail the job if it names the program or its arguments are too long. Otherwise blame the command."""
        if error.errno != errno.E2BIG and self._template.program is not None:
            hint = " (does it start with a correct #! line?)" * (error.errno in (errno.ENOEXEC, errno.ENOENT))
            raise CannotStart(f"cannot run {self._template.program}: {error.strerror}{hint}")
        return (
            127 if error.errno == errno.ENOENT else 126,
            b"",
            os.fsencode(f"mpqueue: {printable(str(error))}\n"),
        )


class _Stream:
    """A job's stdout or stderr. It is a pipe, because `> /dev/stderr` in the job would truncate a file."""

    def __init__(self, path: Callable[[], str]) -> None:
        self._path = path
        self._data = bytearray()
        self._file: int | None = None
        self.read_fd, self.write_fd = os.pipe()

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        os.close(self.read_fd)
        if self._file is not None:
            os.close(self._file)

    def read(self) -> bool:
        chunk = os.read(self.read_fd, 1 << 16)
        self._data += chunk
        if len(self._data) > KEPT:
            self.spill()
        return bool(chunk)

    def spill(self) -> None:
        while self._data:
            if self._file is None:
                self._file = os.open(self._path(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            del self._data[: os.write(self._file, self._data)]

    def take(self) -> bytes | None:
        if self._file is None:
            return bytes(self._data)
        self.spill()
        return None


def adopt_orphans() -> None:
    """Keep a process in this worker's tree when its parent ends, as a daemon's does."""
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _ask_to_end(streams: Sequence[_Stream]) -> None:
    """Give the job's programs a moment to clean up, as gzip does by removing a half-written file."""
    os.killpg(0, signal.SIGTERM)  # the worker leads the group, and outlives this signal
    deadline, open_streams = time.monotonic() + _CLEANUP, list(streams)
    while open_streams and (left := deadline - time.monotonic()) > 0:
        ready = select.select([stream.read_fd for stream in open_streams], [], [], left)[0]
        open_streams = [stream for stream in open_streams if stream.read_fd not in ready or stream.read()]


def _end_descendants() -> None:
    """Kill all of this worker's descendants. The pool kills only those that it saw before the interrupt."""
    with suppress(ChildProcessError):
        while True:
            tree.kill_each(tree.descendants(os.getpid()))
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _read_until_exit(pid: int, streams: Sequence[_Stream]) -> int:
    """Return the wait status. The pipes' end is not awaited: a background process may hold them for ever."""
    poll, open_streams = select.poll(), {stream.read_fd: stream for stream in streams}
    for fd in open_streams:
        poll.register(fd, select.POLLIN)

    def read(timeout_ms: int) -> bool:
        for fd, _ in (ready := poll.poll(timeout_ms)):
            if not open_streams[fd].read():
                poll.unregister(fd)
                del open_streams[fd]
        return bool(ready)

    while True:
        read(_EXIT_POLL_MS)
        ended, status = os.waitpid(-1, os.WNOHANG if open_streams else 0)
        while ended not in (0, pid):  # an adopted orphan
            ended, status = os.waitpid(-1, os.WNOHANG)
        if ended:
            break
    for _ in range(16):  # a pipe holds at most this many reads
        if not open_streams or not read(0):
            break
    return status
