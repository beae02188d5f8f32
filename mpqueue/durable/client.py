"""The owner of a queue's store, settings and tasks, which turns calls into stored jobs."""

from __future__ import annotations

import inspect
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._policy import checks
from .._policy.retry import Retry
from .._policy.weights import DEFAULT_QUEUE
from ..errors import DuplicateJob
from ..validators import JobInfo
from .job import Job
from .job_events import JobEvents
from .locations import open_store
from .payload import Unfit, encode_call
from .settings import QueueSettings, check, check_text
from .store import SHELL, NewJob, Store, push_all


class Definition(NamedTuple):
    function: Callable[..., object]
    task: Callable[..., object]
    """What workers call. It may have replaced `function` in its module, so only it can be sent by name."""
    settings: Mapping[str, Any]
    """Those that the task sets for itself. The others are the queue's."""
    source: str
    """A checksum of the function's file as it was at the registration. It is empty if there is none."""


class Client:
    """A `JobQueue` shares one with its tasks and views, so they all follow a change of store or settings.

    Others may read its attributes. Only its own methods change them.
    """

    def __init__(self, store: str | os.PathLike[str] | Store, **settings: object) -> None:
        self.tasks: dict[str, Definition] = {}
        self.settings = QueueSettings()
        self.configure(store, **settings)

    def __getstate__(self) -> tuple[Store, QueueSettings, dict[str, Definition]]:
        """Listeners stay in their process."""
        return self.store, self.settings._replace(on_event=()), self.tasks

    def __setstate__(self, state: tuple[Store, QueueSettings, dict[str, Definition]]) -> None:
        store, self.settings, self.tasks = state
        self.configure(store)

    def configure(self, store: str | os.PathLike[str] | Store, **settings: object) -> None:
        """Use this store from now on, and replace the settings that are given."""
        self.settings = self.settings.changed(**settings)
        self.queues = tuple(self.settings.queues or ())
        self.store = open_store(store)
        self.events = JobEvents(str(self.store), self.settings)

    def register(
        self,
        name: str,
        function: Callable[..., object],
        task: Callable[..., object],
        settings: Mapping[str, Any],
    ) -> None:
        """Defining the same function again, as in a notebook, replaces its task. Another function may not."""
        settings, earlier = self.check_task_settings(settings), self.tasks.get(name)
        if earlier is not None and _origin(earlier.function) != _origin(function):
            raise ValueError(f"the name {name!r} is taken by {_origin(earlier.function)}; choose another")
        self.tasks[name] = Definition(function, task, settings, _source(function))

    def check_task_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return a task's own settings in their checked form, without those that are `None`."""
        return {key: self._check_setting(key, value) for key, value in settings.items() if value is not None}

    # The steps of a push, which a `QueueView` and `task.map` take.

    def queue_of(self, name: str, chosen: str | None = None) -> str:
        """The queue for a job of this task: the chosen one, else the task's own, else the default."""
        if isinstance(name, str) and name in self.tasks:
            chosen = chosen or self.tasks[name].settings.get("queue")
        else:
            check_name(name)
        return chosen or (DEFAULT_QUEUE if DEFAULT_QUEUE in self.queues else self.queues[0])

    def encode(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object], item: int | None = None
    ) -> str:
        try:
            return encode_call(args, kwargs)
        except Unfit as unfit:
            argument = self._describe_argument(name, unfit.path[0]) if unfit.path else "the call"
            where = "" if item is None else f" in item {item}"
            raise unfit.error(f"{argument} of {name}{where}", skip=1) from None

    def validate(self, job: NewJob, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        for validator in self.settings.validators:
            validator(JobInfo(job.id, job.name, job.queue, 1, tuple(args), kwargs, len(job.payload)))

    def store_all(self, jobs: Sequence[NewJob]) -> None:
        push_all(self.store, jobs)
        if self.events.wants("submitted"):
            for job in jobs:
                self.events.send("submitted", job)

    def _describe_argument(self, name: str, key: int | str) -> str:
        """Name a positional or keyword argument of a task for an error message."""
        if isinstance(key, str):
            return f"argument {key!r}"
        function = self.tasks[name].function if name in self.tasks else None
        code = None if function is None else getattr(inspect.unwrap(function), "__code__", None)
        names = () if code is None else code.co_varnames[inspect.ismethod(function) : code.co_argcount]
        return f"argument {key + 1}" + (f" ({names[key]!r})" if key < len(names) else "")

    def _check_setting(self, key: str, value: Any) -> Any:
        if key == "queue":
            return checks.choice("queue", value, self.queues)
        if key == "retry_on":
            return Retry.checked(0, value, 0).retry_on
        if key in ("retries", "backoff", "time_limit"):
            return check(key, value)
        raise TypeError(f"a task takes queue, retries, retry_on, backoff and time_limit, got {key!r}")


class QueueView:
    """Pushes jobs with these options. It is what `JobQueue.options` returns."""

    def __init__(
        self, client: Client, id: str | int | None = None, queue: str | None = None, delay: float = 0
    ) -> None:
        self._client = client
        self._queue = None if queue is None else checks.choice("queue", queue, client.queues)
        self._id = None if id is None else check_id(id)
        self._delay = check("delay", delay)

    def push(self, name: str, /, *args: object, **kwargs: object) -> Job[Any]:
        client, job_id = self._client, self._id or _fresh_id()
        queue = client.queue_of(name, self._queue)
        job = NewJob(job_id, name, queue, client.encode(name, args, kwargs), self._delay, not self._id)
        client.validate(job, args, kwargs)
        if not client.store.push((job,)):
            raise DuplicateJob(f"the ID {job_id!r} is taken until its job is removed")
        client.events.send("submitted", job)
        return Job(client.store, job_id)

    def push_many(self, name: str, arg_tuples: Iterable[Sequence[object]]) -> list[Job[Any]]:
        if self._id is not None:
            raise ValueError("push_many gives each job an ID of its own, so it cannot take id=")
        client, prefix, jobs = self._client, _fresh_id(), []
        queue = client.queue_of(name, self._queue)
        for index, args in enumerate(arg_tuples):
            if not isinstance(args, (tuple, list)):
                raise TypeError(f"item {index} must be a tuple of arguments, got a {type(args).__name__}")
            payload = client.encode(name, args, {}, index)
            job = NewJob(f"{prefix}-{index}", name, queue, payload, self._delay, True)
            client.validate(job, args, {})
            jobs.append(job)
        client.store_all(jobs)
        return [Job(client.store, job.id) for job in jobs]


def check_id(id: object) -> str:
    return check_text("id", str(id) if type(id) is int else id)


def check_name(name: object) -> None:
    if check_text("a task's name", name) == SHELL:
        raise ValueError(f"the name {SHELL!r} is kept for jobs that are pushed from the shell")


def _fresh_id() -> str:
    """The time comes first, so that new IDs fall on the same few pages of the store's index."""
    return f"{time.time_ns() // 1000:x}{os.urandom(6).hex()}"


def _origin(function: Callable[..., object]) -> str:
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{getattr(function, '__module__', '')}.{name}"


def _source(function: Callable[..., object]) -> str:
    """Unlike a basis, it is the same in all processes that have loaded the file, on any machine and Python."""
    try:
        with open(inspect.getfile(inspect.unwrap(function)), "rb") as file:
            return f"{zlib.crc32(b' '.join(file.read().splitlines())):08x}"
    except (OSError, TypeError, ValueError):
        return ""
