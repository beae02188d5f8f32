"""Runs in a worker: one shell job's process, from its start to its exit code and output."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import NamedTuple

from ..._channel.segment import LINUX, libc
from ..._policy.redaction import digest
from ..._resume.outputs import Staging
from ..._resume.rule import Receipt, new_run
from ..._resume.stamps import pack_stamps, possible_paths, stamps_of, stamps_of_job, unpack_stamps
from ..._worker import tree
from ..._worker.context import current_worker
from ...errors import Interrupted
from ...validators import JobInfo
from ..arguments.placeholders import CommandTemplate
from ..invocation import as_message
from .capture import Capture
from .resuming import basis_of, item_of
from .stream import JobOutput

_CLEANUP = 0.1
"""Seconds from SIGTERM to SIGKILL, in which a program can remove a half-written file. The pool waits longer."""
_PR_SET_CHILD_SUBREAPER = 36


class Completed(NamedTuple):
    status: int
    """The exit status, negative for a signal."""
    streams: Sequence[JobOutput]
    receipt: str | None = None
    problem: str | None = None
    """Why the job has failed although its command has not."""


class CannotStart(Exception):
    """The command itself is at fault, so every job would fail alike."""


class Command:
    def __init__(self, template: CommandTemplate, program: str | None, store: str | None, spool: str) -> None:
        self._template = template
        self._program = program
        self._store = store
        self._spool = spool
        self._basis, self._run_id = basis_of(template).digest, new_run()
        self._locale = _locale_at_start()

    def streams_of(self, job_id: str, attempt: int, *, spilled: bool = False) -> list[JobOutput]:
        """Its stdout and stderr. For a job that never returned, the runner asks for them as `spilled`."""
        prefix = os.path.join(self._spool, f"{digest(job_id)}-{attempt}")
        return [JobOutput(f"{prefix}-{number}", spilled=spilled) for number in (0, 1)]

    @cached_property
    def _environment(self) -> dict[bytes, bytes]:
        variables = {**os.environb, b"LC_CTYPE": self._locale}
        if self._store is not None:
            variables[b"Q"] = variables[b"MPQUEUE_STORE"] = os.fsencode(self._store)
        return {name: value for name, value in variables.items() if value is not None}

    def __call__(self, job: JobInfo) -> Completed:
        worker, output = current_worker() or 0, job.kwargs.get("output")
        texts = self._template.filled_texts(job.args, job.kwargs, worker) if self._store else []
        before = {*unpack_stamps(stamps_of(possible_paths(texts)))}
        streams = self.streams_of(job.id, job.attempt)
        with Staging(output, "") if output else nullcontext() as staging:
            extras = {**job.kwargs, "output": staging.path} if staging else job.kwargs
            status = self._run(self._template.expand(job.args, extras, worker), job, streams)
            try:
                written = staging.commit() if staging and status == 0 else []
            except OSError as error:
                return Completed(status, streams, problem=f"{output}: {error.strerror}")
        if self._store is None:
            return Completed(status, streams)
        item = item_of(job.args, job.kwargs)
        inputs, outputs = stamps_of_job(item.paths, texts + written, "")
        read = pack_stamps([stamp for stamp in unpack_stamps(outputs) if stamp in before])
        receipt = Receipt(self._basis, inputs, outputs, b"", self._run_id, item.place, read)
        return Completed(status, streams, receipt.to_json())

    def _run(self, words: list[str], job: JobInfo, streams: Sequence[JobOutput]) -> int:
        capture = Capture(streams)
        try:
            try:
                pid = self._spawn(words, job, capture.open())
            except OSError as error:
                return self._not_started(error, streams[1])
            return os.waitstatus_to_exitcode(capture.read_until_exit(pid))
        except Interrupted:
            os.killpg(0, signal.SIGTERM)  # the worker leads the group, and outlives this signal
            for seconds in 0, _CLEANUP:  # A worker that is slow is killed, so it first saves what it has.
                capture.read_until_closed(seconds)
                for stream in streams:
                    stream.spill()
            _end_descendants()
            raise
        finally:
            capture.close()

    def _spawn(self, words: list[str], job: JobInfo, pipes: Sequence[int]) -> int:
        self._environment[b"Qn"] = b"%d" % job.attempt
        self._environment[b"Qd"] = os.fsencode(job.kwargs.get("data", ""))
        return os.posix_spawnp(
            self._program or words[0],
            words,
            self._environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, pipe, fd) for fd, pipe in enumerate(pipes, 1)],
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two
        )

    def _not_started(self, error: OSError, stderr: JobOutput) -> int:
        """Fail the job if it names the program or its arguments are too long. Otherwise blame the command."""
        if error.errno != errno.E2BIG and self._template.program is not None:
            hint = " (does it start with a correct #! line?)" * (error.errno in (errno.ENOEXEC, errno.ENOENT))
            raise CannotStart(f"cannot run {self._template.program}: {error.strerror}{hint}")
        stderr.add(os.fsencode(f"{as_message(str(error))}\n"))
        return 127 if error.errno == errno.ENOENT else 126


def adopt_orphans() -> None:
    """Keep a process in this worker's tree when its parent ends, as a daemon's does."""
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _locale_at_start() -> bytes | None:
    """`LC_CTYPE` as the user gave it. In the C locale Python sets it to UTF-8, which would change `wc` or `sed`."""
    if not LINUX:
        return os.environb.get(b"LC_CTYPE")
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0")).get(b"LC_CTYPE")


def _end_descendants() -> None:
    """Kill all of this worker's descendants. The pool kills only those that it saw before the interrupt."""
    with suppress(ChildProcessError):
        while True:
            tree.kill_each(tree.descendants(os.getpid()))
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
