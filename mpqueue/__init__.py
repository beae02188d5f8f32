"""A process pool for CPU-bound Python that is fast and does not hang or lose work."""

_NEEDS_FORK = "mpqueue needs fork(), which Windows does not have; use Linux, WSL or macOS"
TYPE_CHECKING = False  # importing `typing` would take longer than all of this file

if TYPE_CHECKING:
    from . import validators
    from ._engine.future import Future
    from ._engine.records import Failure, Stats, StepStats, WorkerInfo
    from ._policy.breaker import CircuitBreaker
    from ._pool.pipeline.description import Pipeline
    from ._pool.pool import Pool, ProcessPoolExecutor
    from ._pool.submitter import Options
    from ._service import Service, ServiceWorker
    from ._worker.context import CurrentJob, critical, current_job, current_worker
    from .durable.job import Job
    from .durable.queue import JobQueue, push, set_default
    from .durable.store import Store
    from .durable.task import Task
    from .errors import (
        CircuitOpen,
        DuplicateJob,
        Error,
        Interrupted,
        JobFailed,
        JobKilled,
        JobRejected,
        JobTimeout,
        QueueFull,
        RemoteError,
        StoreError,
        WorkerCrashed,
    )
    from .events import Event
    from .validators import JobInfo
else:
    # Names load on first use, so that a shell command pays only for what it needs.
    _HOMES = {
        "_policy.breaker": "CircuitBreaker",
        "_engine.future": "Future",
        "_pool.pool": "Pool ProcessPoolExecutor",
        "_engine.records": "Failure Stats StepStats WorkerInfo",
        "_pool.pipeline.description": "Pipeline",
        "_pool.submitter": "Options",
        "_service": "Service ServiceWorker",
        "_worker.context": "CurrentJob critical current_job current_worker",
        "durable.job": "Job",
        "durable.queue": "JobQueue push set_default",
        "durable.store": "Store",
        "durable.task": "Task",
        "events": "Event",
        "validators": "JobInfo",
    }

    def __getattr__(name):
        import sys
        from importlib import import_module

        if name in ("errors", "events", "validators"):
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names.split()), "errors")
        if sys.platform == "win32" and home in ("_pool.pool", "_service", "durable.queue"):
            return _needs_fork
        globals()[name] = value = getattr(import_module(f".{home}", __name__), name)
        return value

    def __dir__():
        return __all__

    def _needs_fork(*args, **kwargs):
        raise OSError(_NEEDS_FORK)


__all__ = [
    "CircuitBreaker",
    "CircuitOpen",
    "CurrentJob",
    "DuplicateJob",
    "Error",
    "Event",
    "Failure",
    "Future",
    "Interrupted",
    "Job",
    "JobFailed",
    "JobInfo",
    "JobKilled",
    "JobQueue",
    "JobRejected",
    "JobTimeout",
    "Options",
    "Pipeline",
    "Pool",
    "ProcessPoolExecutor",
    "QueueFull",
    "RemoteError",
    "Service",
    "ServiceWorker",
    "Stats",
    "StepStats",
    "Store",
    "StoreError",
    "Task",
    "WorkerCrashed",
    "WorkerInfo",
    "critical",
    "current_job",
    "current_worker",
    "push",
    "set_default",
    "validators",
]
