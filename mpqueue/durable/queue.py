"""`JobQueue`, the public face of the durable queue, and this process's default queue.

JobQueue, Task ──▶ QueueView ──▶ Client ──▶ the tasks, QueueSettings, Store
      │                            ▲
      └──────────────────────▶ Consumer ──▶ running/
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from .._policy import checks
from .._policy.breaker import CircuitBreaker
from .._policy.middleware import Middleware
from .._policy.redaction import Redact
from ..errors import StoreError
from ..events import Listener
from ..validators import Validator
from . import liveness
from .client import Client, QueueView, check_id, check_name
from .consumer import Consumer
from .job import Health, Job, Stats, has_ended
from .locations import DEFAULT_STORE, anchored
from .settings import BACKOFF, GRACE, KEEP, LEASE, RETRIES, check, read_config
from .store import STATES, State, Store, pages, record_of
from .task import Task

P = ParamSpec("P")
R = TypeVar("R")


class JobQueue:
    """Named tasks, and a store of jobs that call them.

    `store` is the path of a SQLite file, ":memory:", a Redis URL or a `Store`. `retries`, `backoff` and
    `time_limit` are defaults for tasks. `grace`, `lease` and `keep` are seconds: that running jobs get on a
    stop, that a silent runner keeps its jobs, and that a done job with no chosen ID stays in the store.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store = DEFAULT_STORE,
        *,
        queues: Mapping[str, int] | None = None,
        middleware: Middleware | Iterable[Middleware] | None = None,
        validators: Validator | Iterable[Validator] | None = None,
        breaker: CircuitBreaker | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
        redact: Redact = True,
        grace: float = GRACE,
        lease: float = LEASE,
        keep: float = KEEP,
        retries: int = RETRIES,
        backoff: float = BACKOFF,
        time_limit: float | None = None,
    ) -> None:
        self._client = Client(
            store,
            queues=queues,
            middleware=middleware,
            validators=validators,
            breaker=breaker,
            on_event=on_event,
            redact=redact,
            grace=grace,
            lease=lease,
            keep=keep,
            retries=retries,
            backoff=backoff,
            time_limit=time_limit,
        )
        self._view = QueueView(self._client)
        self.consumer = Consumer(self._client, _make_worker_initializer)
        """Not for users: `mpqueue work` and the workers' initializer reach the queue's parts through it."""

    @classmethod
    def from_config(cls, path: str | os.PathLike[str]) -> JobQueue:
        """Read `store` and the keywords from a YAML file. A relative path starts at the file's folder."""
        beside = anchored(DEFAULT_STORE, os.path.dirname(os.path.abspath(path)))
        return cls(**{"store": beside, **read_config(path)})

    @property
    def _store(self) -> Store:
        return self._client.store

    def __repr__(self) -> str:
        return f"<JobQueue {self._store}>"

    def __enter__(self) -> JobQueue:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # Tasks

    @overload
    def task(self, fn: Callable[P, R], /) -> Task[P, R]: ...

    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        queue: str | None = None,
        retries: int | None = None,
        retry_on: type[BaseException] | tuple[type[BaseException], ...] | None = None,
        backoff: float | None = None,
        time_limit: float | None = None,
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(self, fn: Any = None, /, *, name: str | None = None, **settings: Any) -> Any:
        """Register a function under its `__name__`. Settings that are left out are the queue's."""

        def decorate(fn: Callable[P, R]) -> Task[P, R]:
            checks.function("a task", fn)
            return self.register(getattr(fn, "__name__", "") if name is None else name, fn, **settings)

        return decorate if fn is None else decorate(fn)

    def register(self, name: str, fn: Callable[P, R], **settings: Any) -> Task[P, R]:
        """Register `fn` under `name`, with the settings of `task`."""
        check_name(name)
        if inspect.iscoroutinefunction(checks.function(f"task {name!r}", fn)):
            raise TypeError(f"task {name!r} must be a plain function; call asyncio.run inside it")
        task = Task(self.consumer, name, fn)
        self._client.register(name, fn, task, settings)
        return task

    def register_many(self, mapping: Mapping[str, Callable[..., Any]]) -> dict[str, Task[..., Any]]:
        return {name: self.register(name, fn) for name, fn in mapping.items()}

    # Pushing

    def push(self, name: str, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Store a job. The task need not be registered in this process."""
        return self._view.push(name, *args, **kwargs)

    def push_many(self, name: str, arg_tuples: Iterable[Sequence[Any]]) -> list[Job[Any]]:
        """Store a job for each tuple of arguments. If one of them is refused, none is stored."""
        return self._view.push_many(name, arg_tuples)

    def options(
        self, *, id: str | int | None = None, queue: str | None = None, delay: float = 0
    ) -> QueueView:
        """A view whose pushes take this ID, go to this queue, or start after this many seconds."""
        return QueueView(self._client, id, queue, delay)

    # Inspecting, retrying and removing jobs

    def get(self, id: str | int) -> Job[Any] | None:
        record = record_of(self._store, check_id(id))
        return None if record is None else Job(self._store, record.id, record)

    def list(self, state: State | None = None) -> Iterator[Job[Any]]:
        """The jobs in that state, or all, oldest first. They are read from the store as they are needed."""
        checks.choice("state", state, (*STATES, None))
        return (Job(self._store, record.id, record) for page in pages(self._store, state) for record in page)

    def retry(self, id: str | int) -> Job[Any]:
        """Make the job `todo` now, with all its retries. Raises `KeyError`, or `ValueError` while it runs."""
        job_id = check_id(id)
        if not liveness.requeue(self._store, job_id):
            if self.get(job_id) is None:
                raise KeyError(f"there is no job {job_id!r}")
            raise ValueError(f"job {job_id!r} is running, so it cannot be retried yet")
        return Job(self._store, job_id)

    def remove(self, id: str | int) -> bool:
        """Remove the job and free its ID, and say whether it existed. If it is running, it is stopped."""
        record = record_of(self._store, check_id(id))
        if record is None or not self._store.move([record.id], STATES, None):
            return False
        if not has_ended(record):
            self._client.events.send("cancelled", record)
        return True

    def stats(self) -> Stats:
        survey = self._store.survey()
        queues = dict.fromkeys(self._client.queues, 0) | survey.waiting_by_queue()
        return Stats._make((*survey.by_state().values(), queues))

    def health(self) -> Health:
        runners = 0
        try:
            runners = sum(map(liveness.seems_alive, self._store.leases()))
            self._store.push(())  # stores nothing, but raises if the store cannot take jobs
        except StoreError as error:
            return Health(False, str(error), runners)
        return Health(True, None, runners)

    # Running

    def run(self, max_workers: int | None = None, *, until_empty: bool = False, **pool_settings: Any) -> None:
        """Run jobs until SIGINT, SIGTERM or `stop()`; with `until_empty`, also until none is left to run.

        Other keywords, such as `initializer` and `max_memory`, go to the runner's `Pool`. `middleware`,
        `on_event` and `redact` replace the queue's own for this runner.
        """
        if (cause := self.consumer.run(max_workers, until_empty, **pool_settings).locked_by) is not None:
            raise StoreError(f"{self._store} is locked: {os.fsdecode(cause)}")

    def start(self, max_workers: int | None = None, **pool_settings: Any) -> None:
        """Run jobs in the background until `stop()` or the end of the program. Keywords are as for `run`."""
        self.consumer.replace_runner(max_workers, False, pool_settings).start()

    def stop(self, grace: float | None = None) -> None:
        """Claim no more, give running jobs the grace, and put the rest back."""
        grace = None if grace is None else check("grace", grace)
        if runner := self.consumer.active_runner:
            runner.stop(grace)

    def close(self) -> None:
        """Stop, and let go of the store's connections."""
        self.stop()
        self._store.close()


_default: JobQueue | None = None


def set_default(jobs: JobQueue | None) -> None:
    """Choose the queue that `mpqueue.push` uses in this process."""
    global _default
    if jobs is not None and not isinstance(jobs, JobQueue):
        raise TypeError(f"set_default takes a JobQueue or None, got a {type(jobs).__name__}")
    _default = jobs


def push(name: str, /, *args: Any, **kwargs: Any) -> Job[Any]:
    """Store a job in the queue that `set_default` chose."""
    if _default is None:
        raise RuntimeError("there is no default queue: call mpqueue.set_default(jobs) first")
    return _default.push(name, *args, **kwargs)


def _make_worker_initializer(client: Client) -> Callable[[], None]:
    """Find the globals of the tasks' modules that hold this client's queue, for `_initialize_worker`."""
    modules = {getattr(each.function, "__module__", "") for each in client.tasks.values()}
    variables = [
        (module, name)
        for module in (modules - {"__main__"}) & sys.modules.keys()
        for name, value in list(vars(sys.modules[module]).items())
        # `isinstance` would ask each global for its `__class__`, which makes a lazy proxy load.
        if issubclass(type(value), JobQueue) and value.consumer.client is client
    ]
    return partial(_initialize_worker, client.store, variables, _default)


def _initialize_worker(store: Store, variables: Sequence[tuple[str, str]], default: JobQueue | None) -> None:
    """Make pushes from a worker reach the runner's store.

    A worker that imports the tasks' modules again gets new queues, which may have opened another store.
    """
    set_default(default)
    for module, name in variables:
        if isinstance(queue := getattr(sys.modules.get(module), name, None), JobQueue):
            queue.consumer.client.configure(store)
