"""Shell jobs as work for a runner: their outcomes, and what the user is told of them."""

from __future__ import annotations

import json
import signal
from collections.abc import Mapping
from typing import Any

from .._policy.retry import Retry
from ..durable.store import DIED, SHELL, Record
from ..durable.work import Attempt, Handler, Work
from ..errors import JobFailed, JobTimeout
from .invocation import FAILED, counted
from .output import Output, Printer, kept
from .process import CannotStart, Command, adopt_orphans

TIMED_OUT = 124
"""The exit code that `timeout` gives."""


class ShellWork(Work):
    def __init__(self, command: Command, retry: Retry, time_limit: float | None, printer: Printer) -> None:
        self._command = command
        self._handlers = {SHELL: Handler(command, retry, time_limit)}
        self.initializer = adopt_orphans if time_limit else None
        self._printer = printer
        self.done = self.failed = self.last_code = 0
        self.start_error: CannotStart | None = None

    @property
    def broken(self) -> bool:
        return self.start_error is not None or self._printer.write_error is not None

    def handlers(self) -> Mapping[str, Handler]:
        return self._handlers

    def claimed(self, record: Record) -> None:
        self._printer.reserve(record.id)

    def interpret(self, record: Record, value: Any, error: BaseException | None) -> Attempt | None:
        if isinstance(error, CannotStart):
            self.start_error = error
            return None
        if error is None:
            code, problem = _describe_status(value.status)
        elif isinstance(error, JobTimeout):
            code, problem = TIMED_OUT, f"timed out after {self._handlers[SHELL].time_limit:g} s"
        else:
            code, problem = FAILED, str(error)
        stdout, stderr = (
            self._command.spool_file(record.id, record.attempts, number) if data is None else data
            for number, data in enumerate(value.output if error is None else (None, None))
        )
        result = json.dumps({"exit_code": code, "stdout": kept(stdout), "stderr": kept(stderr)})
        self._printer.add(record.id, Output(stdout, stderr))
        self.last_code = code
        if problem is None:
            return Attempt(result)
        return Attempt(result, JobFailed(problem) if error is None else error, problem)

    def decided(self, record: Record, state: str, attempt: Attempt) -> None:
        if state != "done":
            message = f"{'will retry' if state == 'retry' else 'failed'}: {record.id}: {attempt.summary}"
            self._printer.add(record.id, Output(message=message))

    def recorded(self, record: Record, state: str, attempt: Attempt) -> None:
        self.done += state == "done"
        self.failed += state == "fail"
        if attempt.summary == DIED:
            self._printer.tell(f"failed: {record.id}: {DIED}")
        self._printer.release(record.id, will_retry=state == "retry")

    def dropped(self, record: Record) -> None:
        self._printer.release(record.id)

    def surveyed(self, left: int) -> None:
        self._printer.progress(self.done, self.failed, left)

    def stopping(self, running: int) -> None:
        if running and not self.broken:
            self._printer.tell(f"waiting for {counted(running, 'job')}; a second signal puts them back")


def _describe_status(status: int) -> tuple[int, str | None]:
    """The exit code as a shell gives it, and what went wrong."""
    if status >= 0:
        return status, f"exit code {status}" if status else None
    names = {number.value: number.name for number in signal.Signals}
    return 128 - status, f"killed by {names.get(-status, f'signal {-status}')}"
