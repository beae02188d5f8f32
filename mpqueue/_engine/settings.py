"""A pool's settings, checked where they are given."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from .._policy import checks
from .._policy.breaker import CircuitBreaker, check_breaker
from .._policy.redaction import Redactor, redactor
from .._policy.weights import check_queues
from .._tuples import NamedTuple
from .._worker.plan import Setup
from ..events import Listener
from ..validators import Validator
from .cpus import usable_cpus

MOST_WORKERS = 4096
MOST_SLOTS = 1 << 20

_numbers = itertools.count(1)


class Settings(NamedTuple):
    name: str
    workers: int
    cpus: int
    start_method: str | None
    setup: Setup
    slots: int
    max_pending: int | None
    dedup: str
    max_tasks: int | None
    max_memory: int | None
    memory_budget: int | None
    keep_memory: bool
    threads: int | None
    grace: float
    queues: dict[str, int]
    validators: tuple[Validator, ...]
    breaker: CircuitBreaker | None
    listeners: tuple[Listener, ...]
    redact: Redactor
    shows_ids: bool
    """Whether an ID that was made from arguments may be shown."""
    trace: str | os.PathLike[str] | None
    follow: bool
    is_standard: bool
    """Whether it stands in for a standard pool, and so keeps to that pool's ways where they differ from ours."""
    endless: bool = False
    """Whether jobs keep coming, or never end, so that the program's end stops the pool instead of draining it."""
    may_wait_for_ever: bool = False
    """Whether a job that nothing can wake is left alone."""

    @classmethod
    def checked(cls, given: Any) -> Settings:
        """From an object that has each parameter of `Pool` as an attribute."""
        name, workers, mp_context = given.name, given.max_workers, given.mp_context
        initializer, initargs, trace = given.initializer, given.initargs, given.trace
        if mp_context is not None and not hasattr(mp_context, "get_start_method"):
            raise TypeError(f"mp_context must come from multiprocessing.get_context(), got {mp_context!r}")
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ValueError(f"name must be a string that is not blank, got {name!r}")
        if not isinstance(initargs, Iterable):
            raise TypeError(f"initargs must be a tuple, got {initargs!r}")
        if trace is not None and not isinstance(trace, str | os.PathLike):
            raise TypeError(f"trace must be a path, got {trace!r}")
        cpus, budget = usable_cpus(), given.memory_budget
        return cls(
            name=name or f"pool-{next(_numbers)}",
            workers=cpus if workers is None else _bounded("max_workers", workers, MOST_WORKERS),
            cpus=cpus,
            start_method=None if mp_context is None else mp_context.get_start_method(),
            setup=Setup(
                None if initializer is None else checks.function("initializer", initializer),
                tuple(initargs),
                checks.functions("middleware", given.middleware),
            ),
            slots=_bounded("slots", given.slots, MOST_SLOTS),
            max_pending=_count_or_none("max_pending", given.max_pending),
            dedup=checks.choice("dedup", given.dedup, ("active", "waiting")),
            max_tasks=_count_or_none("max_tasks_per_child", given.max_tasks_per_child),
            max_memory=_count_or_none("max_memory", given.max_memory),
            memory_budget=None if budget is None else checks.size("memory_budget", budget, least=1),
            keep_memory=checks.flag("keep_memory", given.keep_memory),
            threads=_count_or_none("threads_per_worker", given.threads_per_worker),
            grace=checks.seconds("grace", given.grace),
            queues=check_queues(given.queues),
            validators=checks.functions("validators", given.validators),
            breaker=check_breaker(given.breaker),
            listeners=checks.functions("on_event", given.on_event),
            redact=redactor(given.redact),
            shows_ids=given.redact is False,
            trace=trace,
            follow=checks.flag("follow", given.follow),
            is_standard=not given.follow,
        )


def _bounded(name: str, value: Any, most: int) -> int:
    if checks.count(name, value) > most:
        raise ValueError(f"{name} must be at most {most}, got {value!r}")
    return int(value)


def _count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else checks.count(name, value)
