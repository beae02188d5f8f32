"""A process pool for CPU-bound Python that is fast and does not hang or lose work."""

# Names load on first use, so that a shell command or a worker pays only for what it needs.
_HOMES = {
    "CircuitBreaker": "_policy.breaker",
    "CircuitOpen": "errors",
    "DuplicateJob": "errors",
    "Error": "errors",
    "Event": "events",
    "Interrupted": "errors",
    "Job": "durable.job",
    "JobFailed": "errors",
    "JobInfo": "validators",
    "JobKilled": "errors",
    "JobQueue": "durable.queue",
    "JobRejected": "errors",
    "JobTimeout": "errors",
    "QueueFull": "errors",
    "RemoteError": "errors",
    "Store": "durable.store",
    "StoreError": "errors",
    "Task": "durable.task",
    "WorkerCrashed": "errors",
    "push": "durable.queue",
    "set_default": "durable.queue",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _HOMES:
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
    if name in ("errors", "events", "validators"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
