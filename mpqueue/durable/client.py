"""The owner of a queue's store, settings and tasks, which turns calls into stored jobs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._policy import checks
from .._policy.retry import Retry
from .._policy.weights import DEFAULT_QUEUE
from ..errors import DuplicateJob
from ..validators import JobInfo
from .ids import fresh_id
from .job import Job
from .job_events import JobEvents
from .locations import open_store
from .payload import Unfit, encode_call
from .registry import Registry, check_name
from .settings import Settings, check, check_text
from .store import NewJob, Store, push_all


class PushOptions(NamedTuple):
    id: str | None = None
    queue: str | None = None
    delay: float = 0.0


NO_OPTIONS = PushOptions()


class Client:
    """A `JobQueue` shares one with its tasks and views, so they all follow a change of store or settings.

    Others may read its attributes. Only `configure` assigns them.
    """

    def __init__(self, store: str | os.PathLike[str] | Store, **settings: Any) -> None:
        self.registry = Registry()
        self.settings = Settings()
        self.configure(store, **settings)

    def __getstate__(self) -> tuple[Store, Settings, Registry]:
        return (
            self.store,
            self.settings._replace(on_event=()),
            self.registry,
        )  # listeners stay in their process

    def __setstate__(self, state: tuple[Store, Settings, Registry]) -> None:
        store, self.settings, self.registry = state
        self.configure(store)

    def configure(self, store: str | os.PathLike[str] | Store, **settings: Any) -> None:
        """Use this store from now on, and replace the settings that are given."""
        self.settings = self.settings.changed(**settings)
        self.queues = tuple(self.settings.queues or ())
        self.store = open_store(store)
        self.events = JobEvents(str(self.store), self.settings)

    def check_task_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return a task's own settings in their checked form, without those that are `None`."""
        return {key: self._check_setting(key, value) for key, value in settings.items() if value is not None}

    def check_options(self, id: str | int | None, queue: str | None, delay: float) -> PushOptions:
        if queue is not None:
            self._check_setting("queue", queue)
        return PushOptions(None if id is None else check_id(id), queue, check("delay", delay))

    def push(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: PushOptions = NO_OPTIONS
    ) -> Job[Any]:
        job_id, queue = options.id or fresh_id(), self.queue_of(name, options.queue)
        job = NewJob(job_id, name, queue, self.encode(name, args, kwargs), options.delay, not options.id)
        self.validate(job, args, kwargs)
        if not self.store.push((job,)):
            raise DuplicateJob(f"the ID {job_id!r} is taken until its job is removed")
        self.events.send("submitted", job)
        return Job(self.store, job_id)

    def push_many(
        self, name: str, arg_tuples: Iterable[Sequence[Any]], options: PushOptions = NO_OPTIONS
    ) -> list[Job[Any]]:
        if options.id is not None:
            raise ValueError("push_many gives each job an ID of its own, so it cannot take id=")
        prefix, queue, jobs = fresh_id(), self.queue_of(name, options.queue), []
        for index, args in enumerate(arg_tuples):
            if not isinstance(args, (tuple, list)):
                raise TypeError(f"item {index} must be a tuple of arguments, got a {type(args).__name__}")
            payload = self.encode(name, args, {}, index)
            job = NewJob(f"{prefix}-{index}", name, queue, payload, options.delay, True)
            self.validate(job, args, {})
            jobs.append(job)
        self.store_all(jobs)
        return [Job(self.store, job.id) for job in jobs]

    # The steps of a push. `task.map` takes them itself, because it makes each job's ID from the payload.

    def queue_of(self, name: str, chosen: str | None = None) -> str:
        """The queue for a job of this task: the chosen one, else the task's own, else the default."""
        if isinstance(name, str) and name in self.registry.definitions:
            chosen = chosen or self.registry.definitions[name].settings.get("queue")
        else:
            check_name(name)
        return chosen or (DEFAULT_QUEUE if DEFAULT_QUEUE in self.queues else self.queues[0])

    def encode(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], item: int | None = None
    ) -> str:
        try:
            return encode_call(args, kwargs)
        except Unfit as unfit:
            argument = self.registry.describe_argument(name, unfit.path[0]) if unfit.path else "the call"
            where = "" if item is None else f" in item {item}"
            raise unfit.error(f"{argument} of {name}{where}", skip=1) from None

    def validate(self, job: NewJob, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for validator in self.settings.validators:
            validator(JobInfo(job.id, job.name, job.queue, 1, tuple(args), kwargs, len(job.payload)))

    def store_all(self, jobs: Sequence[NewJob]) -> None:
        push_all(self.store, jobs)
        if self.events.wants("submitted"):
            for job in jobs:
                self.events.send("submitted", job)

    def _check_setting(self, key: str, value: Any) -> Any:
        if key == "queue":
            return checks.choice("queue", value, self.queues)
        if key == "retry_on":
            return Retry.checked(0, value, 0).retry_on
        if key in ("retries", "backoff", "time_limit"):
            return check(key, value)
        raise TypeError(f"a task takes queue, retries, retry_on, backoff and time_limit, got {key!r}")


def check_id(id: object) -> str:
    return check_text("id", str(id) if type(id) is int else id)
