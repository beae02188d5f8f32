"""The checked settings of a `JobQueue`, from keywords or from a YAML file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from .. import validators as ready_made
from .._policy import checks
from .._policy.breaker import CircuitBreaker, check_breaker
from .._policy.middleware import Middleware
from .._policy.redaction import Redact, redactor
from .._policy.weights import check_queues
from ..events import Listener
from ..validators import Validator
from .locations import anchored

RETRIES = 5
BACKOFF = 0.5
GRACE = 60.0
LEASE = 30.0
KEEP = 7 * 24 * 3600.0
FOREVER = 1e10
"""Stands for any longer time, since stores take only finite numbers."""
_POOL_SETTINGS = {
    *("mp_context", "initializer", "initargs", "name", "trace"),
    *("max_memory", "max_tasks_per_child", "threads_per_worker"),
}
_REPLACEABLE = {"middleware", "on_event", "redact"}


class QueueSettings(NamedTuple):
    queues: Mapping[str, int] | None = None
    """`None`, for the shell's runner, serves every queue alike, other than that of `map`."""
    middleware: tuple[Middleware, ...] = ()
    validators: tuple[Validator, ...] = ()
    breaker: CircuitBreaker | None = None
    on_event: tuple[Listener, ...] = ()
    redact: Redact = True
    grace: float = GRACE
    lease: float = LEASE
    keep: float = KEEP
    retries: int = RETRIES
    backoff: float = BACKOFF
    time_limit: float | None = None

    def changed(self, **values: object) -> QueueSettings:
        checked: dict[str, Any] = {name: check(name, value) for name, value in values.items()}
        return self._replace(**checked)


def for_runner(settings: QueueSettings, given: Mapping[str, Any]) -> tuple[QueueSettings, dict[str, Any]]:
    """Split the keywords of `run` into changes to the queue's settings, and the settings of the pool."""
    if unknown := given.keys() - (known := _POOL_SETTINGS | _REPLACEABLE):
        raise TypeError(f"a runner takes only {sorted(known)}, got {sorted(unknown)}")
    changes = {name: given[name] for name in given.keys() & _REPLACEABLE}
    return settings.changed(**changes), {name: given[name] for name in given.keys() & _POOL_SETTINGS}


def check(name: str, value: Any) -> Any:
    match name:
        case "queues":
            return {check_text("a queue's name", queue): n for queue, n in check_queues(value).items()}
        case "middleware" | "validators" | "on_event":
            return checks.functions(name, value)
        case "breaker":
            return check_breaker(value)
        case "redact":
            redactor(value)
            return value
        case "retries":
            return checks.count(name, value, least=0)
        case "time_limit" if value is None:
            return None
        case _:
            return min(checks.seconds(name, value, zero=name not in ("lease", "time_limit")), FOREVER)


def check_text(what: str, value: object) -> str:
    """Check a name or ID, which stores keep as UTF-8 and lists show on one line."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, got {value!r}")
    if not value.strip():
        raise ValueError(f"{what} must not be blank, got {value!r}")
    if len(value) > 1_000_000:
        raise ValueError(f"{what} must have at most a million characters, got {len(value):,}")
    if not value.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise ValueError(f"{what} must be Unicode text with no NUL, got {value!r}")
    return value


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's `store` and settings, as keywords for `JobQueue`."""
    import yaml

    with open(path, "rb") as file:
        try:
            found = yaml.safe_load(file)
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {_without_excerpt(error)}") from None
    if found is None:
        return {}
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold lines like 'store: jobs.db', got a {type(found).__name__}")
    try:
        _check_keys(found, ("store", *QueueSettings._fields))
        config = {key: _build(key, value) for key, value in found.items() if value is not None}
        if "store" in config:
            folder = os.path.dirname(os.path.abspath(path))
            config["store"] = anchored(check_text("store", config["store"]), folder)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return config


def _without_excerpt(error: Exception) -> str:
    """The line itself is left out, since it may hold a password."""
    mark = getattr(error, "problem_mark", None)
    return f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]


def _check_keys(found: Mapping[object, object], known: tuple[str, ...], where: str = "") -> None:
    for key in found:
        if key not in known:
            raise ValueError(f"unknown key {key!r}{where}; expected one of {', '.join(known)}")


def _build(key: str, value: object) -> object:
    if key == "store":
        return value
    if key == "breaker" and isinstance(value, dict):
        _check_keys(value, ("failures", "window", "cooldown"), " in breaker")
        value = CircuitBreaker(**value)
    elif key in ("middleware", "validators", "on_event"):
        entries = value if isinstance(value, list) else [value]
        value = [function for entry in entries for function in _functions(key, entry)]
    return check(key, value)


def _functions(key: str, entry: object) -> list[object]:
    if key == "validators" and isinstance(entry, dict):
        _check_keys(entry, ("allow", "match", "max_payload", "max_args"), " in validators")
        return [
            getattr(ready_made, name)(*(given if isinstance(given, list) else [given]))
            for name, given in entry.items()
        ]
    try:
        return [resolve_name(check_text(f"each of {key}", entry))]
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{key} takes names like 'module:function', got {entry!r}: {error}") from None
