"""Shell jobs as work for a runner: their outcomes, and what the user is told of them.

A job's last outcome is withheld from the store until its output has been printed. So if the runner is killed
first, or cannot print, the job runs again.
"""

from __future__ import annotations

import json
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._policy.retry import Retry
from ...durable.payload import decode_call
from ...durable.running.work import AttemptResult, JobHandler, Work
from ...durable.settings import QueueSettings
from ...durable.store import DIED, PAGE_BYTES, SHELL, WAITING, NewJob, Record, Store, record_of
from ...errors import JobFailed, JobTimeout
from ..arguments.placeholders import Unfillable
from ..invocation import FAILED, WRONG_CALL, counted
from ..quoting import printable, quote, shortened
from .feed import Feed
from .ordering import PrintOrder
from .output import Printer
from .process import CannotStart, Command, adopt_orphans
from .stream import JobOutput

TIMED_OUT = 124
"""The exit code that `timeout` gives."""
_MOST_PLACES = 10_000
"""No job starts while this many wait to be printed, so that memory is bounded behind a job that never ends."""
_MOST_IN_MEMORY = 4 << 20
"""Bytes of output that may wait in memory. The rest waits in spool files."""
_CHECK_INTERVAL = 0.5


class Manner(NamedTuple):
    """How shell jobs are run and shown, beside the runner's `QueueSettings`."""

    nowait: bool = True
    keep_order: bool = False
    halt: bool = False
    tag: bool = False
    progress: bool = True
    max_attempts: float = math.inf
    stored: bool = True
    """If not, the store is a scratch store: it keeps no output, and jobs are not told of it."""


class _Ending(NamedTuple):
    """An attempt whose output has yet to be printed."""

    record: Record
    attempt: AttemptResult
    state: str
    code: int
    streams: Sequence[JobOutput]


class ShellWork(Work):
    """If there is a `feed`, it brings the jobs."""

    ahead = 0.04  # few processes start in 10 ms, so the trips to the store would take a tenth of the cores

    def __init__(
        self,
        command: Command,
        store: Store,
        settings: QueueSettings,
        manner: Manner,
        printer: Printer,
        feed: Feed | None,
    ) -> None:
        self._command = command
        retry = Retry(settings.retries, Exception, settings.backoff)
        self._handlers = {SHELL: JobHandler(command, retry, settings.time_limit)}
        self.initializer = adopt_orphans if settings.time_limit else None
        self._printer = printer
        self._store = store
        self._manner = manner
        self._has_failure = False
        if manner.halt:
            self.ahead = 0  # A job that was claimed ahead could start after a failure.
        self._feed = feed
        self._order: PrintOrder[_Ending] = PrintOrder()
        self._streams: Sequence[JobOutput] = ()
        """Those of the attempt that was interpreted last."""
        self._in_memory = 0
        self._check_at = 0.0
        self._first_is_due = False
        """Whether the job that all output waits for can be claimed again."""
        self.began = time.monotonic()
        self.done = self.failed = self.last_code = 0
        self.start_error: CannotStart | None = None

    @property
    def broken(self) -> bool:
        return self.start_error is not None or self._printer.error is not None

    @property
    def halted(self) -> bool:
        return self._manner.halt and self._has_failure

    @property
    def room(self) -> float:
        if self._feed and not self._feed.started:
            return 0
        return math.inf if len(self._order) < _MOST_PLACES else int(self._first_is_due)

    def handlers(self) -> Mapping[str, JobHandler]:
        return self._handlers

    def supply(self, waiting: int) -> float | None:
        return self._feed.supply(waiting, self._printer.tell) if self._feed else None

    def claimed(self, record: Record) -> None:
        if self._first_is_due:  # The job behind it may be waiting in the store too.
            self._first_is_due, self._check_at = False, 0.0
        if self._manner.keep_order:
            self._order.reserve(record.id)

    def interpret(self, record: Record, value: Any, error: BaseException | None) -> AttemptResult | None:
        if isinstance(error, CannotStart):
            self.start_error = error
            return None
        refused = isinstance(error, Unfillable)
        if error is None:
            self.last_code, problem = _describe_status(value.status)
            problem = problem or value.problem
        elif isinstance(error, JobTimeout):
            self.last_code, problem = TIMED_OUT, f"timed out after {self._handlers[SHELL].time_limit:g} s"
        else:
            self.last_code, problem = WRONG_CALL if refused else FAILED, str(error)
        self._streams = (
            value.streams if value else self._command.streams_of(record.id, record.attempts, spilled=True)
        )
        if problem is None:
            return AttemptResult(None, receipt=value.receipt)
        return AttemptResult(
            None, JobFailed(problem) if error is None else error, problem, retryable=not refused
        )

    def decided(self, record: Record, state: str, attempt: AttemptResult) -> AttemptResult | None:
        self._has_failure |= state == "fail"
        self._hold(self._streams)
        ending = _Ending(record, attempt, state, self.last_code, self._streams)
        self._order.add(record.id, ending)
        if state == "retry":  # a retry does not wait for the jobs before it
            self._order.suspend(record.id)
            return self._with_result(ending)
        self._order.close(record.id)
        return None

    def release(self) -> list[tuple[Record, AttemptResult | None]]:
        released: list[tuple[Record, AttemptResult | None]] = []
        size = 0
        while size < PAGE_BYTES and (ending := self._order.pop()):
            printed = self._printer.print(ending.streams, _tag_of(ending.record) if self._manner.tag else b"")
            if ending.state != "done":
                verb = "will retry" if ending.state == "retry" else "failed"
                self._printer.tell(f"{verb}: {name_of(ending.record)}: {ending.attempt.summary}")
            if ending.state != "retry":
                attempt = self._with_result(ending) if printed else None
                released.append((ending.record, attempt))
                size += len(attempt.result or "") if attempt else 0
            for stream in ending.streams:
                self._in_memory -= len(stream.in_memory)
                stream.discard()
        return released

    def recorded(self, record: Record, state: str, attempt: AttemptResult) -> None:
        self.done += state == "done"
        self.failed += state == "fail"
        if attempt.summary == DIED:
            self._printer.tell(f"failed: {name_of(record)}: {DIED}")

    def dropped(self, record: Record) -> None:
        self._order.suspend(record.id)

    def surveyed(self, left: int) -> None:
        while (job_id := self._order.awaited) is not None and time.monotonic() > self._check_at:
            self._check_awaited(job_id)
        if status := self._printer.status:
            unpushed, more = (len(self._feed.ahead), not self._feed.at_end) if self._feed else (0, False)
            status.draw(self.done, self.failed, left + unpushed, more=more)

    def stopping(self, running: int) -> None:
        if running and not (self.broken or self.halted) and not self._printer.overdue():
            self._printer.tell(f"waiting for {counted(running, 'job')}; a second signal skips the wait")

    def ending(self) -> None:
        self._order.close_all()

    def _check_awaited(self, job_id: str) -> None:
        """Stop waiting for the first job if another runner has taken it, or it was removed."""
        record = record_of(self._store, job_id)
        if record and record.state in WAITING:
            self._first_is_due = record.state == "todo"
            self._check_at = time.monotonic() + _CHECK_INTERVAL
        else:
            self._order.close(job_id)

    def _hold(self, streams: Sequence[JobOutput]) -> None:
        """They wait for their turn in memory, as far as there is room."""
        for stream in streams:
            if self._in_memory + len(stream.in_memory) > _MOST_IN_MEMORY:
                try:
                    stream.spill()
                except OSError as error:
                    self._printer.error = error  # this ends the run, and the job goes back
            self._in_memory += len(stream.in_memory)

    def _with_result(self, ending: _Ending) -> AttemptResult:
        """The attempt, with what the store keeps of it."""
        if not self._manner.stored:
            return ending.attempt
        stdout, stderr = map(JobOutput.kept, ending.streams)
        result = {"exit_code": ending.code, "stdout": stdout, "stderr": stderr}
        return ending.attempt._replace(result=json.dumps(result))


def name_of(job: NewJob | Record) -> str:
    """How a message names a shell job."""
    return shortened(quote(decode_call(job.payload)[0]))


def _tag_of(job: Record) -> bytes:
    return os.fsencode(printable(" ".join(decode_call(job.payload)[0]))) + b"\t"


def _describe_status(status: int) -> tuple[int, str | None]:
    """The exit code as a shell gives it, and what went wrong."""
    if status >= 0:
        return status, f"exit code {status}" if status else None
    names = {number.value: number.name for number in signal.Signals}
    return 128 - status, f"killed by {names.get(-status, f'signal {-status}')}"
