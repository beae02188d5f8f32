"""`set`, `get`, `del` and `upd`, with which jobs share values; `lock` and `unlock`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import click

from ..durable.store import LOCK, Store
from .invocation import Refusal, command, connect, read_stdin, refuse_if_locked, write
from .quoting import printable, quote

_key = click.argument("key")
_value = click.argument("words", metavar="VAL...", nargs=-1, required=True)
_cause = click.argument("words", metavar="CAUSE", nargs=-1, required=True)


@command("set", "mpqueue set count 0")
@_key
@_value
def set_(key: str, words: tuple[str, ...]) -> None:
    """Give a key its first value. Exits 1 if it has one."""
    if not connect(create=True).swap(_stored(key), None, _joined(words)):
        raise Refusal(f"key {quote([key])} has a value already; upd changes it")


@command("get", "mpqueue get quality default-quality")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
def get(keys: tuple[str, ...]) -> None:
    """Print the value of the first key that has one."""
    store = connect()
    for key in keys:
        if (value := store.value(_stored(key))) is not None:
            line = value + b"\n"
            write(printable(os.fsdecode(line), keep="\n\t") if sys.stdout.isatty() else line)
            return
    raise Refusal(f"there is no key {quote(keys)}")


@command("del", "mpqueue del count 7")
@_key
@_value
def del_(key: str, words: tuple[str, ...]) -> None:
    """Remove a key, if it has this value."""
    if not (store := connect()).swap(_stored(key), _joined(words), None):
        raise _mismatch(store, key)


@command("upd", 'until n=$(mpqueue get count); echo "$n" | mpqueue upd count $((n + 1)); do :; done')
@_key
@_value
def upd(key: str, words: tuple[str, ...]) -> None:
    """Replace a key's value atomically, if stdin is the present one.

    The newline that get and echo add does not count.
    """
    store, given = connect(), read_stdin("the present value")
    old = store.value(_stored(key))
    if old is None or given not in (old, old + b"\n") or not store.swap(_stored(key), old, _joined(words)):
        raise _mismatch(store, key)


@command("lock", "mpqueue lock backup")
@_cause
def lock(words: tuple[str, ...]) -> None:
    """Pause the store: other commands exit 69, and no job starts."""
    store = connect(create=True)
    while not store.swap(LOCK, None, _joined(words)):
        refuse_if_locked(store.value(LOCK))


@command("unlock", "mpqueue unlock backup")
@_cause
def unlock(words: tuple[str, ...]) -> None:
    """End the lock that has this cause."""
    store = connect(even_if_locked=True)
    if not store.swap(LOCK, _joined(words), None):
        if (cause := store.value(LOCK)) is None:
            raise Refusal("the store is not locked")
        raise Refusal(f"the store is locked for another cause: {os.fsdecode(cause)}")


def _stored(key: str) -> bytes:
    return b"value:" + os.fsencode(key)


def _joined(words: Sequence[str]) -> bytes:
    return os.fsencode(" ".join(words))


def _mismatch(store: Store, key: str) -> Refusal:
    if store.value(_stored(key)) is None:
        return Refusal(f"there is no key {quote([key])}")
    return Refusal(f"key {quote([key])} has another value")
