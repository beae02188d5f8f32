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
    import dask.config
    import distributed.client
    from dask.task_spec import Alias, Task, TaskRef
    from distributed import Status, Worker, WorkerPlugin

    from mpqueue.integrations import _dask_coordination as coordination
except ModuleNotFoundError as error:
    raise _missing("dask") from error

# A shuffle's steps are functions of `distributed`, but for the first, which data frames wrap in their own.
_DASKS_OWN = re.compile(r"distributed\..+|dask\..+_transfer")
# Which argument is the target, in the steps of `dask.array.store`.
_TARGET_OF = {"dask.array.core.load_store_chunk": 1, "dask.array.core.load_chunk": 0}


class PoolPlugin(WorkerPlugin):
    """A task that crashes or runs past `time_limit` fails alone, and its Dask worker keeps the data it holds.

    Each Dask worker gets a pool with one process for each of its threads; other keywords go to that pool.
    A task that calls `get_worker` or `worker_client` must stay in the Dask worker's own process: submit it
    under `dask.annotate(executor="threads")`. Dask's own such tasks, as in a shuffle, stay there unasked.
    Dask's locks, semaphores, events, queues and variables work in any task.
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
        self._worker, self._server = worker, coordination.Server(worker)
        if not keywords.get("inline"):
            own = keywords.get("initializer"), *keywords.get("initargs", ())
            keywords |= {"initializer": _initialize, "initargs": (self._server.address, *own)}
        self._pool = Pool(**keywords)
        await asyncio.to_thread(self._pool.start)
        worker.executors["threads"] = worker.executors["default"]
        worker.executors["default"] = _TaskExecutor(self._pool, self.time_limit)

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if finish == "executing":
            task, actors = self._worker.state.tasks[key], self._worker.state.actors
            # In a cluster that is all one process, a task's arguments are the caller's own objects.
            copied = not self._worker.address.startswith("inproc://")
            uses_actor = any(each.key in actors for each in (task, *task.dependencies))
            if uses_actor or _needs_worker(task.run_spec, {}, copied):
                task.annotations = {"executor": "threads", **(task.annotations or {})}

    async def teardown(self, worker: Worker) -> None:
        if isinstance(worker.executors["default"], _TaskExecutor):  # or else the setup failed
            worker.executors["default"] = worker.executors["threads"]
            await asyncio.to_thread(
                self._pool.stop if worker.status is Status.closing else self._pool.shutdown
            )
        await asyncio.to_thread(self._server.close)


class _TaskExecutor(Executor):
    def __init__(self, pool: Pool, time_limit: float | None) -> None:
        self._limited = pool.options(time_limit=time_limit)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._limited.submit(_run_task, fn, *args, **kwargs)


def _initialize(
    address: coordination.Address, initializer: Callable[..., object] | None, *initargs: object
) -> None:
    # An inherited client has lost its thread, so a task's own `compute` would wait for it for ever.
    distributed.client._global_clients.clear()  # noqa: SLF001
    if dask.config.get("scheduler", None) in ("dask.distributed", "distributed"):
        dask.config.set(scheduler=None)
    coordination.forward_to(address)
    if initializer is not None:
        initializer(*initargs)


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


def _needs_worker(node: object, inputs: dict[Any, Any], copied: bool) -> bool:
    """Whether a task, or one that was fused into it, is a step of Dask's own that needs its worker.

    A store does if its target lives there, since the pool would write to a copy. `inputs` are those of the fused
    task that holds `node`, and `copied` says whether values that are written into a task are copies anyway.
    """
    if not isinstance(node, Task):
        return False
    name = f"{getattr(node.func, '__module__', '')}.{getattr(node.func, '__name__', '')}"
    args = [inputs.get(each.key, each) if isinstance(each, TaskRef) else each for each in node.args]
    if name in _TARGET_OF and (not copied or isinstance(args[_TARGET_OF[name]], Task | TaskRef | Alias)):
        return True
    parts = [part for each in node.args for part in (each.values() if isinstance(each, dict) else (each,))]
    match args:
        case [dict(), _, tuple(keys), *values] if name.endswith("._execute_subgraph"):
            inputs = inputs | dict(zip(keys, values, strict=False))
    return bool(_DASKS_OWN.fullmatch(name)) or any(_needs_worker(each, inputs, copied) for each in parts)
