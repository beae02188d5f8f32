"""IDs for jobs that were given none."""

from __future__ import annotations

import itertools
import os
import time


def fresh_id() -> str:
    """The time comes first, so that new IDs fall on the same few pages of the store's index."""
    return f"{time.time_ns() // 1000:x}{next(_serial):x}"


def _reseed() -> None:
    """Each process counts up from a random number, which saves every push a system call."""
    global _serial
    _serial = itertools.count(1 << 48 | int.from_bytes(os.urandom(6), "big"))


_serial: itertools.count[int]
_reseed()
os.register_at_fork(after_in_child=_reseed)
