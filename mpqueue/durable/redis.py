"""The store for many machines. Its logic runs on the server, in redis.lua."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ..errors import StoreError
from .store import (
    DIED,
    FORMAT,
    LOCK,
    MAX_DEATHS,
    PAGE_BYTES,
    Lease,
    NewJob,
    Outcome,
    Record,
    State,
    Survey,
    newer_format,
)

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise StoreError(
        'a Redis store needs the redis extra: pip install ".[redis]" in a checkout, or pip install redis'
    ) from error

_SCRIPT = Path(__file__).with_suffix(".lua").read_text(encoding="utf-8")
_NEWS = "mpqueue:news"
_NO_NEWS = b"0-0"


class RedisStore:
    """Takes the URLs of redis-py, with its options in the query, such as `?ssl_ca_certs=ca.pem`."""

    def __init__(self, url: str) -> None:
        self._url = url
        # redis-py must not retry calls by itself: a claim whose reply was lost must not be made twice.
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 10}
        # Each thread in a call needs a connection, and redis-py 8 would raise at 100. A pool that makes threads
        # wait instead is not fair, so busy pushers could keep a runner from renewing its lease.
        options["max_connections"] = sys.maxsize
        if not url.startswith("unix:"):
            options["socket_connect_timeout"] = 3
        if url.startswith("rediss:"):
            options |= {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
        try:
            parts = urlsplit(url)
            if "@" in url and "@" not in parts.netloc and parts.scheme != "unix":
                raise ValueError  # the password has a "/", "?" or "#", so part of it would pass for the host
            if parts.scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
                raise ValueError  # redis-py would fall back on database 0
            pool = redis.ConnectionPool.from_url(url, **options)
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options; connects to nothing
        except (ValueError, TypeError, redis.RedisError):
            raise ValueError(  # redis-py's own message may quote the password
                f"expected a URL like redis://:password@host:6379/0, with a percent-encoded password and "
                f"only redis-py's options after a '?', got {self}"
            ) from None
        self._client = redis.Redis(connection_pool=pool)
        self._script = self._client.register_script(_SCRIPT)
        weakref.finalize(self, pool.disconnect)
        _pools.add(pool)

    def __str__(self) -> str:
        scheme, _, rest = self._url.partition("://")
        return f"{scheme}://{re.sub(r'[?&]password=.*', '', rest).rpartition('@')[2].partition('?')[0]}"

    def __reduce__(self) -> tuple[object, ...]:
        return RedisStore, (self._url,)

    def push(self, jobs: Sequence[NewJob]) -> int:
        if jobs:
            return int(self._call("push", jobs))
        if policy := self._call("check"):
            raise StoreError(
                f"the store {self} will lose jobs when it is full, because the server's maxmemory-policy is "
                f"{policy}: set it to noeviction"
            )
        return 0

    def get(self, ids: Sequence[str]) -> dict[str, Record]:
        return {record.id: record for record in map(_record, self._call("get", ids))}

    def scan(self, state: State | None, after: int, limit: int) -> list[Record]:
        return list(map(_record, self._call("scan", state, after, limit)))

    def survey(self) -> Survey:
        fields, due_in, lock = self._call("survey")
        flat, counts = list(fields), {}
        for field, n in zip(flat[::2], flat[1::2], strict=True):
            state, length, lane = field.split(":", 2)
            both = lane.encode()
            counts[state, both[: int(length)].decode(), both[int(length) :].decode()] = int(n)
        return Survey(counts, None if due_in is False else due_in, _bytes(lock))

    def move(
        self,
        ids: Sequence[str],
        sources: Collection[State],
        target: Literal["todo", "hold"] | None,
        cause: str | None = None,
    ) -> int:
        return int(self._call("move", ids, list(sources), target, cause))

    def tick(self) -> None:
        self._call("tick")

    def claim(self, runner: str, queue: str, names: Sequence[str], limit: int, deaths: int) -> list[Record]:
        return list(map(_record, self._call("claim", runner, queue, names, limit, deaths)))

    def finish(self, runner: str, outcomes: Sequence[Outcome]) -> set[str]:
        return set(self._call("finish", runner, outcomes))

    def renew(self, runner: str, about: str, seconds: float) -> set[str]:
        return set(self._call("renew", runner, about, seconds))

    def leases(self) -> list[Lease]:
        rows = sorted(self._call("leases"))
        return [Lease(runner, about, float(ends), lapsed) for runner, about, ends, lapsed in rows]

    def dismiss(self, runner: str) -> set[str]:
        return set(self._call("dismiss", runner, DIED))

    def value(self, key: bytes) -> bytes | None:
        return _bytes(self._call("value", _text(key)))

    def swap(self, key: bytes, old: bytes | None, new: bytes | None) -> bool:
        return bool(self._call("swap", _text(key), _text(old), _text(new)))

    def wait(self, seen: object, timeout: float) -> object:
        # The latest entry is compared, and not only awaited: a server that lost data may be behind `seen`.
        latest = self._latest()
        if latest == seen and timeout >= 0.001:
            self._ask(self._client.xread, {_NEWS: latest}, block=int(min(timeout, 5) * 1000))
            return self._latest()
        return latest

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _latest(self) -> object:
        entries = self._ask(self._client.xrevrange, _NEWS, count=1)
        return entries[0][0] if entries else _NO_NEWS

    def _call(self, name: str, *args: object) -> Any:
        constants = FORMAT, MAX_DEATHS, PAGE_BYTES, LOCK
        words = name, *constants, json.dumps(args)
        while (reply := self._ask(self._script, args=words)) is None:
            pass  # The call has taken a step of the migration instead.
        return json.loads(reply)

    def _ask(self, command: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        try:
            return command(*args, **kwargs)
        except (redis.RedisError, OSError) as error:
            if str(error).startswith("FORMAT "):
                raise newer_format(str(self), str(error).split()[1]) from None
            if "used memory > 'maxmemory'" in str(error):
                raise StoreError(
                    f"the store {self} is full: remove jobs that have ended, or raise the server's maxmemory"
                ) from None
            raise StoreError(f"cannot use the store {self}: {str(error).rstrip('.')}") from None


def _record(row: list[Any]) -> Record:
    """Redis gives every field as text, and `False` for one that is missing."""
    seq, name, queue, payload, state, attempts, failures, deaths, runner, error, result, *rest = row
    pushed, started, ended, basis, receipt, job_id = rest
    return Record(
        int(seq),
        job_id,
        name,
        queue,
        payload,
        state,
        int(attempts),
        int(failures),
        int(deaths),
        runner or None,
        None if error is False else error,
        result or None,
        float(pushed),
        float(started) if started else None,
        float(ended) if ended else None,
        basis or None,
        receipt or None,
    )


def _text(value: bytes | None) -> str | None:
    """JSON carries only text, and Latin-1 has a character for each byte."""
    return None if value is None else value.decode("latin-1")


def _bytes(value: str | Literal[False]) -> bytes | None:
    return None if value is False else value.encode("latin-1")


_pools: weakref.WeakSet[redis.ConnectionPool] = weakref.WeakSet()


def _free_locks() -> None:
    """redis-py 8.1 keeps a pool's lock across a fork, so a child would wait for a thread that it does not have."""
    for pool in _pools:
        pool._lock = threading.RLock()  # noqa: SLF001


os.register_at_fork(after_in_child=_free_locks)
