"""`JobQueue`, the front of the durable queue."""

from __future__ import annotations

import builtins
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from .._policy import checks
from .._policy.breaker import CircuitBreaker
from .._policy.middleware import Middleware
from .._policy.redaction import Redact
from .._policy.retry import Retry
from .._policy.weights import DEFAULT_QUEUE
from ..errors import DuplicateJob, StoreError
from ..events import Listener, logger
from ..validators import JobInfo, Validator
from . import liveness
from .ids import fresh_id
from .job import Health, Job, Stats
from .locations import DEFAULT_STORE, anchored, open_store
from .payload import Unfit, encode_call
from .reporter import Reporter
from .settings import BACKOFF, GRACE, KEEP, LEASE, RETRIES, Settings, check, check_text, read_config
from .store import SHELL, STATES, NewJob, State, Store, pages, push_all
from .task import PLAIN, PushOptions, QueueView, Task

if TYPE_CHECKING:
    from .runner import Runner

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
        self._tasks: dict[str, Task[..., Any]] = {}
        self._runner: Runner | None = None
        self._settings = Settings()
        self._configure(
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

    @classmethod
    def from_config(cls, path: str | os.PathLike[str]) -> JobQueue:
        """Read `store` and the keywords from a YAML file. A relative path starts at the file's folder."""
        beside = anchored(DEFAULT_STORE, os.path.dirname(os.path.abspath(path)))
        return cls(**{"store": beside, **read_config(path)})

    def _configure(self, store: str | os.PathLike[str] | Store, **settings: Any) -> None:
        self._settings = self._settings.changed(**settings)
        self._queues = tuple(self._settings.queues or ())
        self._store = open_store(store)
        self._reporter = Reporter(str(self._store), self._settings)

    def __repr__(self) -> str:
        return f"<JobQueue {self._store}>"

    def __getstate__(self) -> tuple[Store, Settings, dict[str, Task[..., Any]]]:
        return self._store, self._settings._replace(on_event=()), self._tasks  # listeners are local

    def __setstate__(self, state: tuple[Store, Settings, dict[str, Task[..., Any]]]) -> None:
        store, self._settings, self._tasks = state
        self._runner = None
        self._configure(store)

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
        _check_name(name)
        if inspect.iscoroutinefunction(checks.function(f"task {name!r}", fn)):
            raise TypeError(f"task {name!r} must be a plain function; call asyncio.run inside it")
        if (earlier := self._tasks.get(name)) and _origin(earlier.fn) != _origin(fn):
            raise ValueError(f"the name {name!r} is taken by {_origin(earlier.fn)}; choose another")
        own = {key: self._check_setting(key, value) for key, value in settings.items() if value is not None}
        task = Task(self, name, fn, own)
        self._tasks[name] = task
        return task

    def register_many(self, mapping: Mapping[str, Callable[..., Any]]) -> dict[str, Task[..., Any]]:
        return {name: self.register(name, fn) for name, fn in mapping.items()}

    def _check_setting(self, key: str, value: Any) -> Any:
        if key == "queue":
            return checks.choice("queue", value, self._queues)
        if key == "retry_on":
            return Retry.checked(0, value, 0).retry_on
        if key in ("retries", "backoff", "time_limit"):
            return check(key, value)
        raise TypeError(f"a task takes queue, retries, retry_on, backoff and time_limit, got {key!r}")

    # Pushing

    def push(self, name: str, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Store a job. The task need not be registered in this process."""
        return self._push(name, args, kwargs, PLAIN)

    def push_many(self, name: str, arg_tuples: Iterable[Sequence[Any]]) -> list[Job[Any]]:
        """Store a job for each tuple of arguments. If one of them is refused, none is stored."""
        return self._push_many(name, arg_tuples, PLAIN)

    def options(
        self, *, id: str | int | None = None, queue: str | None = None, delay: float = 0
    ) -> QueueView:
        """A view whose pushes take this ID, go to this queue, or start after this many seconds."""
        if queue is not None:
            self._check_setting("queue", queue)
        return QueueView(
            self, PushOptions(None if id is None else _check_id(id), queue, check("delay", delay))
        )

    def _push(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: PushOptions
    ) -> Job[Any]:
        job_id, queue = options.id or fresh_id(), self._queue_of(name, options.queue)
        job = NewJob(job_id, name, queue, self._encode(name, args, kwargs), options.delay, not options.id)
        self._validate(job, args, kwargs)
        if not self._store.push((job,)):
            raise DuplicateJob(f"the ID {job_id!r} is taken until its job is removed")
        self._reporter.job("submitted", job)
        return Job(self._store, job_id)

    def _push_many(
        self, name: str, arg_tuples: Iterable[Sequence[Any]], options: PushOptions
    ) -> builtins.list[Job[Any]]:
        stem, queue, jobs = fresh_id(), self._queue_of(name, options.queue), []
        for index, args in enumerate(arg_tuples):
            if not isinstance(args, (tuple, list)):
                raise TypeError(f"item {index} must be a tuple of arguments, got a {type(args).__name__}")
            job = NewJob(
                f"{stem}-{index}", name, queue, self._encode(name, args, {}, index), options.delay, True
            )
            self._validate(job, args, {})
            jobs.append(job)
        self._store_all(jobs)
        return [Job(self._store, job.id) for job in jobs]

    def _store_all(self, jobs: Sequence[NewJob]) -> None:
        push_all(self._store, jobs)
        if self._reporter.wants("submitted"):
            for job in jobs:
                self._reporter.job("submitted", job)

    def _queue_of(self, name: str, chosen: str | None) -> str:
        if isinstance(name, str) and name in self._tasks:
            chosen = chosen or self._tasks[name]._settings.get("queue")
        else:
            _check_name(name)
        return chosen or (DEFAULT_QUEUE if DEFAULT_QUEUE in self._queues else self._queues[0])

    def _encode(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], item: int | None = None
    ) -> str:
        try:
            return encode_call(args, kwargs)
        except Unfit as unfit:
            argument = _name_argument(self._tasks.get(name), unfit.path[0]) if unfit.path else "the call"
            where = "" if item is None else f" in item {item}"
            raise unfit.error(f"{argument} of {name}{where}", skip=1) from None

    def _validate(self, job: NewJob, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for validator in self._settings.validators:
            validator(JobInfo(job.id, job.name, job.queue, 1, tuple(args), kwargs, len(job.payload)))

    # Looking and mending

    def get(self, id: str | int) -> Job[Any] | None:
        job_id = _check_id(id)
        record = self._store.get([job_id]).get(job_id)
        return record and Job(self._store, job_id, record)

    def list(self, state: State | None = None) -> Iterator[Job[Any]]:
        """The jobs in that state, or all, oldest first. They are read from the store as they are needed."""
        checks.choice("state", state, (*STATES, None))
        return (Job(self._store, record.id, record) for page in pages(self._store, state) for record in page)

    def retry(self, id: str | int) -> Job[Any]:
        """Make the job `todo` now, with all its retries. Raises `KeyError`, or `ValueError` while it runs."""
        job_id = _check_id(id)
        if not liveness.requeue(self._store, job_id):
            if self.get(job_id) is None:
                raise KeyError(f"there is no job {job_id!r}")
            raise ValueError(f"job {job_id!r} is running, so it cannot be retried yet")
        return Job(self._store, job_id)

    def remove(self, id: str | int) -> bool:
        """Remove the job and free its ID, and say whether it existed. If it is running, it is stopped."""
        job_id = _check_id(id)
        record = self._store.get([job_id]).get(job_id)
        if record is None or not self._store.move([job_id], STATES, None):
            return False
        if record.state not in ("done", "fail"):
            self._reporter.job("cancelled", record)
        return True

    def stats(self) -> Stats:
        survey = self._store.survey()
        queues = dict.fromkeys(self._queues, 0) | survey.waiting_by_queue()
        return Stats._make((*survey.by_state().values(), queues))

    def health(self) -> Health:
        try:
            leases = self._store.leases()
        except StoreError as error:
            return Health(False, str(error), 0)
        return Health(True, None, sum(map(liveness.seems_alive, leases)))

    # Running

    def run(self, max_workers: int | None = None, *, until_empty: bool = False) -> None:
        """Run jobs until SIGINT, SIGTERM or `stop()`; with `until_empty`, also until none is left to run."""
        if (cause := self._run(max_workers, until_empty).locked_by) is not None:
            raise StoreError(f"{self._store} is locked: {os.fsdecode(cause)}")

    def _run(self, max_workers: int | None, until_empty: bool) -> Runner:
        runner = self._new_runner(max_workers, until_empty)
        runner.run()
        for (state, queue, name), n in self._store.survey().counts.items() if until_empty else ():
            if state == "todo" and name != SHELL and not (name in self._tasks and queue in self._queues):
                unknown = f"queue {queue!r}" if name in self._tasks else "such task"
                logger.warning(
                    "%s: left %d of %r, since this runner has no %s", self._store, n, name, unknown
                )
        return runner

    def start(self, max_workers: int | None = None) -> None:
        """Run jobs in the background until `stop()` or the end of the program."""
        self._new_runner(max_workers).start()

    def stop(self, grace: float | None = None) -> None:
        """Claim no more, give running jobs the grace, and put the rest back."""
        grace = None if grace is None else check("grace", grace)
        if runner := self._active_runner():
            runner.stop(grace)

    def close(self) -> None:
        """Stop, and let go of the store's connections."""
        self.stop()
        self._store.close()

    def _active_runner(self) -> Runner | None:
        return self._runner if self._runner and self._runner.active else None

    def _new_runner(self, max_workers: int | None, until_empty: bool = False) -> Runner:
        from .runner import Runner  # brings in the pool, which a process that only pushes never needs
        from .task_work import TaskWork

        with _starting:
            if self._active_runner():
                raise RuntimeError("this JobQueue is running already")
            work = TaskWork(self)
            self._runner = Runner(self._store, self._settings, work, max_workers, until_empty=until_empty)
            return self._runner


_starting = threading.Lock()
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


def _check_id(id: object) -> str:
    return check_text("id", str(id) if type(id) is int else id)


def _check_name(name: object) -> None:
    if check_text("a task's name", name) == SHELL:
        raise ValueError(f"the name {SHELL!r} is kept for jobs that are pushed from the shell")


def _origin(fn: Callable[..., Any]) -> str:
    """Defining the same function again, as in a notebook, replaces its task. Another function may not."""
    fn = inspect.unwrap(fn)
    return f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', type(fn).__name__)}"


def _name_argument(task: Task[..., Any] | None, step: int | str) -> str:
    if isinstance(step, str):
        return f"argument {step!r}"
    code = task and getattr(inspect.unwrap(task.fn), "__code__", None)
    names = code.co_varnames[inspect.ismethod(task.fn) : code.co_argcount] if task and code else ()
    return f"argument {step + 1}" + (f" ({names[step]!r})" if step < len(names) else "")
