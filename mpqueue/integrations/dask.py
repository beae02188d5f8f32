"""A plugin that makes each worker of a Dask cluster run its tasks on a `Pool`."""

from __future__ import annotations

import asyncio
import pickle
import re
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from mpqueue import Interrupted, Pool
from mpqueue.integrations import _missing

try:
    from dask.task_spec import Task
    from distributed import Status, Worker, WorkerPlugin
except ModuleNotFoundError as error:
    raise _missing("dask") from error

# A shuffle's steps are functions of `distributed`, but for the first, which data frames wrap in their own.
_DASKS_OWN = re.compile(r"distributed\..+|dask\..+_transfer")


class PoolPlugin(WorkerPlugin):
    """A task that crashes or runs past `time_limit` fails alone, and its Dask worker keeps the data it holds.

    Each Dask worker gets a pool with one process for each of its threads; other keywords go to that pool.
    A task that calls `get_worker` or `worker_client` must stay in the Dask worker's own process: submit it
    under `dask.annotate(executor="threads")`. Dask's own such tasks, as in a shuffle, stay there unasked.
    """

    name = "mpqueue"

    def __init__(self, *, time_limit: float | None = None, **pool_keywords: Any) -> None:
        # A pool that starts nothing checks the settings, so a wrong one fails here, not on every Dask worker.
        inert: dict[str, Any] = {"inline": True, "initializer": None, "trace": None}
        with Pool(**pool_keywords | inert) as trial:
            trial.options(time_limit=time_limit)
        self.time_limit = time_limit
        self.pool_keywords = pool_keywords

    async def setup(self, worker: Worker) -> None:
        keywords = {"max_workers": worker.state.nthreads, **self.pool_keywords}
        self._worker = worker
        self._pool = Pool(**keywords)
        await asyncio.to_thread(self._pool.start)
        worker.executors["threads"] = worker.executors["default"]
        worker.executors["default"] = _TaskExecutor(self._pool, self.time_limit)

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if finish == "executing":
            task, actors = self._worker.state.tasks[key], self._worker.state.actors
            if _is_dasks_own(task.run_spec) or any(each.key in actors for each in (task, *task.dependencies)):
                task.annotations = {"executor": "threads", **(task.annotations or {})}

    async def teardown(self, worker: Worker) -> None:
        if isinstance(worker.executors["default"], _TaskExecutor):  # or else the setup failed
            worker.executors["default"] = worker.executors["threads"]
            await asyncio.to_thread(
                self._pool.stop if worker.status is Status.closing else self._pool.shutdown
            )


class _TaskExecutor(Executor):
    def __init__(self, pool: Pool, time_limit: float | None) -> None:
        self._limited = pool.options(time_limit=time_limit)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._limited.submit(_run_task, fn, *args, **kwargs)


def _run_task(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        outcome = run(*args, **kwargs)
    except (SystemExit, KeyboardInterrupt) as error:  # either would end the Dask worker's event loop
        raise RuntimeError(f"the task raised {error!r}") from error
    if isinstance(outcome, dict) and "actual_exception" in outcome:
        if isinstance(outcome["actual_exception"], Interrupted):
            raise outcome["actual_exception"]  # Dask caught the interrupt that ends a task at its time limit
        # The original may not pickle. Dask's copy for the client always does.
        outcome["actual_exception"] = pickle.loads(outcome["exception"].data)
    return outcome


def _is_dasks_own(node: object) -> bool:
    """Whether a task, or one that was fused into it, is a step of Dask's own that needs its worker."""
    if isinstance(node, dict):
        return any(map(_is_dasks_own, node.values()))
    if not isinstance(node, Task):
        return False
    name = f"{getattr(node.func, '__module__', '')}.{getattr(node.func, '__name__', '')}"
    return bool(_DASKS_OWN.fullmatch(name)) or any(map(_is_dasks_own, node.args))
