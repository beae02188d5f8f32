"""The tasks of a `JobQueue`, as work for a runner."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from ..._policy.retry import Retry
from ..._resume.rule import Receipt, new_run
from ..client import Definition
from ..settings import QueueSettings
from ..store import Record
from .execution import UnfitResult, call_task
from .work import AttemptResult, JobHandler, Work

OTHER_SOURCE = b"\0"
"""The basis of a result whose runner has loaded another version of the task's file than the map has."""

_LONGEST_SUMMARY = 2_000
_LONGEST_TRACEBACK = 50_000


class TaskWork(Work):
    """The jobs of all the tasks, or of the one that `only` names, for its maps."""

    def __init__(
        self,
        tasks: dict[str, Definition],
        settings: QueueSettings,
        initializer: Callable[[], None],
        only: str | None,
    ) -> None:
        self.initializer = initializer
        self._tasks = tasks
        self._settings = settings
        self._only = only
        self.sees: Callable[[str], bool | None] = lambda basis: None
        """As `Crews.sees`."""
        self.left_out: Callable[[], Collection[str]] = tuple
        """Gives the names of the tasks that are not to be run for now."""
        self._run = new_run()
        self._definitions: dict[str, Definition] = {}
        self._handlers: dict[str, JobHandler] = {}

    def handlers(self) -> Mapping[str, JobHandler]:
        if self._definitions != self._tasks:  # tasks may be registered while the runner runs
            definitions = dict(self._tasks)
            self._handlers = self._handlers | {
                name: self._handler(definition)
                for name, definition in definitions.items()
                if self._only in (None, name) and self._definitions.get(name) is not definition
            }
            self._definitions = definitions  # last, as another thread may ask too
        if left_out := self.left_out():
            return {name: each for name, each in self._handlers.items() if name not in left_out}
        return self._handlers

    def _handler(self, definition: Definition) -> JobHandler:
        shared, own = self._settings, definition.settings
        retry = Retry(
            own.get("retries", shared.retries),
            own.get("retry_on", Exception),
            own.get("backoff", shared.backoff),
        )
        call = partial(call_task, shared.middleware, definition.task)
        return JobHandler(call, retry, own.get("time_limit", shared.time_limit))

    def interpret(self, record: Record, value: Any, error: BaseException | None) -> AttemptResult:
        if error is None and type(value) is str:
            return AttemptResult(value)
        if error is None:
            receipt = Receipt(self._basis_of(record), value[1], value[2], run=self._run)
            return AttemptResult(value[0], receipt=receipt.to_json())
        if isinstance(error, UnfitResult):
            return AttemptResult(None, error, str(error), retryable=False)
        report = traceback.TracebackException.from_exception(error)
        if report.__cause__ is None and error.__cause__ is not None:
            # Some Pythons drop the cause of a falsy exception, and the worker's traceback is in the cause.
            report.__cause__ = traceback.TracebackException.from_exception(error.__cause__)
        trace = "".join(report.format())[-_LONGEST_TRACEBACK:]
        summary = "".join(report.format_exception_only()).strip()[:_LONGEST_SUMMARY]
        return AttemptResult(json.dumps({"traceback": trace}), error, summary)

    def surveyed(self, left: int) -> None:
        if not left:  # To receipts, the jobs that come after a pause are another run.
            self._run = new_run()

    def _basis_of(self, record: Record) -> bytes:
        """That of the code and data with which the job has run. It is empty if the job was meant for others."""
        is_seen = self.sees(record.basis or "")
        if is_seen is False or (is_seen is None and self._only):  # Another map has left it.
            return b""
        digest, _, source = (record.basis or "").partition(":")
        own = self._definitions[record.name].source
        return OTHER_SOURCE if source and own and source != own else bytes.fromhex(digest)
