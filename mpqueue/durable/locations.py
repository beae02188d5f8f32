"""From a path or URL to a store."""

from __future__ import annotations

import os

from .store import Store

MEMORY = ":memory:"
DEFAULT_STORE = "mpqueue.db"


def open_store(location: str | os.PathLike[str] | Store, *, create: bool = True) -> Store:
    if not isinstance(location, str | os.PathLike):
        if isinstance(location, Store):
            return location
        raise TypeError(f"store must be a path, a URL or a Store, got {type(location).__name__}")
    location = os.fspath(location)
    if not location.strip():
        raise ValueError(f"store must be a path or a URL, got {location!r}")
    if not is_url(location):
        from .sqlite import ScratchStore, SQLiteStore

        return ScratchStore() if location == MEMORY else SQLiteStore(location, create=create)

    scheme = location.partition("://")[0]
    if scheme not in ("redis", "rediss", "unix"):
        raise ValueError(f"a store's URL must start with redis://, rediss:// or unix://, got {scheme}://")
    from .redis import RedisStore

    return RedisStore(location)


def is_url(location: str) -> bool:
    return "://" in location


def anchored(location: str, folder: str) -> str:
    """Resolve a relative path against `folder`, and leave any other location as it is."""
    if is_url(location) or location == MEMORY or not location.strip():
        return location
    return os.path.join(folder, os.path.expanduser(location))
