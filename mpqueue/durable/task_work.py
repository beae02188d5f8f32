"""The tasks of a `JobQueue`, as work for a runner."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .._policy.retry import Retry
from . import queue
from .execution import UnfitResult, call_task
from .store import Record, Store
from .task import Task
from .work import Attempt, Handler, Work

_LONGEST_SUMMARY = 2_000
_LONGEST_TRACEBACK = 50_000


class TaskWork(Work):
    def __init__(self, jobs: queue.JobQueue, only: str | None = None) -> None:
        self._jobs = jobs
        self._only = only
        self._tasks: dict[str, Task[..., Any]] = {}
        self._handlers: dict[str, Handler] = {}
        self.prepare = partial(_join, jobs._store, _homes(jobs), queue._default)

    def handlers(self) -> Mapping[str, Handler]:
        if self._tasks != self._jobs._tasks:  # tasks may be registered while the runner runs
            known, self._tasks = self._tasks, dict(self._jobs._tasks)
            for name, task in self._tasks.items():
                if self._only in (None, name) and known.get(name) is not task:
                    self._handlers[name] = self._handler(task)
        return self._handlers

    def _handler(self, task: Task[..., Any]) -> Handler:
        shared, own = self._jobs._settings, task._settings
        retry = Retry(
            own.get("retries", shared.retries),
            own.get("retry_on", Exception),
            own.get("backoff", shared.backoff),
        )
        call = partial(call_task, shared.middleware, task)
        return Handler(call, retry, own.get("time_limit", shared.time_limit))

    def conclude(self, record: Record, value: Any, error: BaseException | None) -> Attempt:
        if error is None:
            return Attempt(value)
        if isinstance(error, UnfitResult):
            return Attempt(None, error, str(error), hopeless=True)
        trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
        summary = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_SUMMARY]
        return Attempt(json.dumps({"traceback": trace}), error, summary)


def _homes(jobs: queue.JobQueue) -> list[tuple[str, str]]:
    """The globals of the tasks' modules that hold this queue."""
    modules = {getattr(task.fn, "__module__", "") for task in jobs._tasks.values()} - {"__main__"}
    return [
        (module, name)
        for module in modules & sys.modules.keys()
        for name, value in list(vars(sys.modules[module]).items())
        if value is jobs
    ]


def _join(store: Store, homes: Sequence[tuple[str, str]], default: queue.JobQueue | None) -> None:
    """Runs in a worker, where importing a module again may have made a queue on another store."""
    queue.set_default(default)
    for module, name in homes:
        if isinstance(twin := getattr(sys.modules.get(module), name, None), queue.JobQueue):
            twin._configure(store)
