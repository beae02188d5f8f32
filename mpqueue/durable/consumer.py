"""The owner of a queue's runner: it makes runners for the queue's tasks, and knows which one is active."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..events import logger
from .client import Client
from .settings import for_runner
from .store import SHELL

if TYPE_CHECKING:
    from .runner import Runner

_starting = threading.Lock()


class Consumer:
    """`make_initializer` is called at the start of each runner. Its result runs in each of the workers."""

    def __init__(self, client: Client, make_initializer: Callable[[Client], Callable[[], None]]) -> None:
        self.client = client
        self._make_initializer = make_initializer
        self._runner: Runner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None}  # a runner stays in its process

    @property
    def active_runner(self) -> Runner | None:
        runner = self._runner
        return runner if runner is not None and runner.active else None

    def run(self, max_workers: int | None, until_empty: bool, /, **pool_settings: Any) -> Runner:
        """Run jobs in this thread. Return the runner, which says why it ended."""
        runner = self._replace_runner(max_workers, until_empty, pool_settings)
        runner.run()
        if until_empty:
            self._warn_of_jobs_left()
        return runner

    def start(self, max_workers: int | None, /, **pool_settings: Any) -> None:
        self._replace_runner(max_workers, False, pool_settings).start()

    def stop(self, grace: float | None) -> None:
        if (runner := self.active_runner) is not None:
            runner.stop(grace)

    @contextmanager
    def runner_for(self, name: str, max_workers: int | None) -> Iterator[Runner]:
        """The active runner, or else one that runs only this task until the block ends."""
        if (runner := self.active_runner) is not None:
            yield runner
            return
        runner = self._new_runner(max_workers, {}, only=name)
        runner.start()
        try:
            yield runner
        except BaseException:  # includes `GeneratorExit`, which is all that a map sees of its reader's Ctrl-C
            runner.interrupt()
            raise
        finally:
            runner.stop()

    def _replace_runner(self, max_workers: int | None, until_empty: bool, given: Mapping[str, Any]) -> Runner:
        with _starting:
            if self.active_runner is not None:
                raise RuntimeError("this JobQueue is running already")
            self._runner = self._new_runner(max_workers, given, until_empty=until_empty)
            return self._runner

    def _new_runner(
        self,
        max_workers: int | None,
        given: Mapping[str, Any],
        *,
        until_empty: bool = False,
        only: str | None = None,
    ) -> Runner:
        # These load the pool, which a process that only pushes never needs.
        from .runner import Runner
        from .task_work import TaskWork

        client = self.client
        settings, pool_settings = for_runner(client.settings, given)
        work = TaskWork(client.registry, settings, self._make_initializer(client), only)
        return Runner(client.store, settings, work, max_workers, until_empty=until_empty, **pool_settings)

    def _warn_of_jobs_left(self) -> None:
        store, tasks = self.client.store, self.client.registry.definitions
        for (state, queue, name), n in store.survey().counts.items():
            if state == "todo" and name != SHELL and not (name in tasks and queue in self.client.queues):
                unknown = f"queue {queue!r}" if name in tasks else "such task"
                logger.warning("%s: left %d of %r, since this runner has no %s", store, n, name, unknown)
