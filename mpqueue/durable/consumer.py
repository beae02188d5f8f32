"""The owner of a queue's runner: it makes runners for the queue's tasks, and knows which one is active."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from .._mutex import Mutex
from ..events import logger
from .client import Client
from .settings import for_runner
from .store import SHELL

if TYPE_CHECKING:
    from .running.runner import QueueRunner

_starting = Mutex()


class _OpenMap(NamedTuple):
    name: str
    runner: QueueRunner
    is_for_maps: bool
    """Whether the runner was made for maps, and ends with them."""
    is_current: Callable[[], bool]


class Consumer:
    """`make_initializer` is called at the start of each runner. Its result runs in each of the workers."""

    def __init__(self, client: Client, make_initializer: Callable[[Client], Callable[[], None]]) -> None:
        self.client = client
        self._make_initializer = make_initializer
        self._runner: QueueRunner | None = None
        self._maps: list[_OpenMap] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_runner": None, "_maps": []}  # a runner stays in its process

    @property
    def active_runner(self) -> QueueRunner | None:
        runner = self._runner
        return runner if runner is not None and runner.active else None

    def run(self, max_workers: int | None, until_empty: bool, /, **pool_settings: Any) -> QueueRunner:
        """Run jobs in this thread. Return the runner, which says why it ended."""
        runner = self.replace_runner(max_workers, until_empty, pool_settings)
        runner.run()
        if until_empty:
            self._warn_of_jobs_left()
        return runner

    @contextmanager
    def runner_for(
        self, name: str, max_workers: int | None, basis: str, exact: bool, is_current: Callable[[], bool]
    ) -> Iterator[QueueRunner]:
        """A runner with workers that see the program as it is now, for a map. It may have yet to be started.

        It is the active one, or else one that runs only this task, until the last of the task's maps has ended.
        `is_current` says whether the program still has the map's `basis`, which is `exact` unless it is a version.
        """
        with _starting:
            own = [
                each.runner
                for each in self._maps
                if each.name == name and each.is_for_maps and each.runner.active
            ]
            runner = own[0] if own else self.active_runner or self._new_runner(max_workers, {}, only=name)
            self._maps.append(opened := _OpenMap(name, runner, runner is not self._runner, is_current))
        try:
            with runner.workers.pinned(basis, exact=exact):
                yield runner
        except BaseException:  # includes `GeneratorExit`, which is all that a map sees of its reader's Ctrl-C
            if self._was_last(opened):
                runner.interrupt()
            raise
        if self._was_last(opened):
            runner.stop()

    def _was_last(self, closed: _OpenMap) -> bool:
        """Forget the map, and say whether its runner has no further use."""
        self._maps.remove(closed)
        return closed.is_for_maps and all(each.runner is not closed.runner for each in self._maps)

    def replace_runner(
        self, max_workers: int | None, until_empty: bool, given: Mapping[str, Any]
    ) -> QueueRunner:
        # New workers would run the jobs of these maps with other code or data than they were pushed for.
        changed = [each for each in self._maps[:] if not each.is_current()]
        with _starting:
            if self.active_runner is not None:
                raise RuntimeError("this JobQueue is running already")
            self._runner = self._new_runner(max_workers, given, until_empty=until_empty, changed=changed)
            return self._runner

    def _new_runner(
        self,
        max_workers: int | None,
        given: Mapping[str, Any],
        *,
        until_empty: bool = False,
        only: str | None = None,
        changed: Sequence[_OpenMap] = (),
    ) -> QueueRunner:
        """It runs `only` that task, if one is named, and none of the maps that have `changed` while they are open."""
        # These load the pool, which a process that only pushes never needs.
        from .running.runner import QueueRunner
        from .running.task_work import TaskWork

        client = self.client
        settings, pool_settings = for_runner(client.settings, given)
        work = TaskWork(client.tasks, settings, self._make_initializer(client), only)
        if changed:
            work.left_out = lambda: {each.name for each in changed if each in self._maps}
        runner = QueueRunner(
            client.store, settings, work, max_workers, until_empty=until_empty, **pool_settings
        )
        work.sees = runner.workers.sees
        return runner

    def _warn_of_jobs_left(self) -> None:
        store, tasks = self.client.store, self.client.tasks
        for (state, queue, name), n in store.survey().counts.items():
            if state == "todo" and name != SHELL and not (name in tasks and queue in self.client.queues):
                unknown = f"queue {queue!r}" if name in tasks else "such task"
                logger.warning("%s: left %d of %r, since this runner has no %s", store, n, name, unknown)
