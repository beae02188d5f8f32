"""What logs and events may show of a job's arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

MASK = "***"

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]
Redactor = Callable[[tuple[Any, ...], Mapping[str, Any]], Arguments]
Redact = bool | Collection[str] | Redactor


def redactor(redact: Redact) -> Redactor:
    """Turn the `redact` setting into a function from arguments to what may be shown."""
    if redact is True:
        return _mask_all
    if redact is False:
        return lambda args, kwargs: (args, kwargs)
    if callable(redact):
        return partial(_ask_user, redact)
    if isinstance(redact, str) or not isinstance(redact, Collection):
        raise TypeError(f"redact must be True, False, a set of keys or a callable, got {redact!r}")
    keys = frozenset(redact)
    return partial(_ask_user, lambda args, kwargs: _mask_keys((args, kwargs), keys))


def digest(job_id: object) -> str:
    """What stands in logs and events for an ID that was made from arguments."""
    import hashlib  # loads OpenSSL, which most programs never need

    return hashlib.blake2b(repr(job_id).encode(), digest_size=6).hexdigest()


def _mask_all(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    return (MASK,) * len(args), dict.fromkeys(kwargs, MASK) if kwargs else {}


def _ask_user(redact: Redactor, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    try:
        shown_args, shown_kwargs = redact(args, kwargs)
        return tuple(shown_args), dict(shown_kwargs)
    except Exception:  # such as data that contains itself: in doubt, show nothing
        return _mask_all(args, kwargs)


def _mask_keys(value: Any, keys: frozenset[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: MASK if key in keys else _mask_keys(each, keys) for key, each in value.items()}
    if isinstance(value, list):
        return [_mask_keys(each, keys) for each in value]
    if isinstance(value, tuple):
        return tuple(_mask_keys(each, keys) for each in value)
    return value
