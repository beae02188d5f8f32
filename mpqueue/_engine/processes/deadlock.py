"""Notices a forked worker that waits for a thread which exists only in the caller."""

from __future__ import annotations

import os
from collections.abc import Sequence

PATIENCE = 10.0
_LOOKS = 10

_FUTEX = {"x86_64": b"202", "aarch64": b"98", "riscv64": b"98", "ppc64le": b"221", "s390x": b"238"}
_PRIVATE_WAITS = (128, 128 | 9)  # FUTEX_WAIT_PRIVATE and FUTEX_WAIT_BITSET_PRIVATE
_CLOCK_REALTIME = 256


class DeadlockWatch:
    """Watches one worker. Only its own threads can end a private wait, so if all are in one, none ever will."""

    def __init__(self, pid: int, left_behind: Sequence[str], now: float) -> None:
        self.pid = pid
        self._left_behind = left_behind
        self._look_at = now + PATIENCE / _LOOKS
        self._waits: list[bytes] | None = None
        self._since = now

    def check(self, now: float) -> str | None:
        """The explanation, once the worker has been stuck for long enough."""
        if now >= self._look_at:
            self._look_at = now + PATIENCE / _LOOKS
            waits = _endless_waits(self.pid)
            if waits is None or waits != self._waits:
                self._waits, self._since = waits, now
            elif now - self._since >= PATIENCE:
                self._waits = None
                return self._explain()
        return None

    def _explain(self) -> str:
        names = ", ".join(map(repr, dict.fromkeys(self._left_behind)))
        return (
            f"has waited for {PATIENCE:g} s for something that none of its threads can do. It is a fork, which "
            f"left these threads of the caller behind: {names}. If it needs one of them, make the pool with "
            "mp_context=multiprocessing.get_context('spawn')"
        )


def _endless_waits(pid: int) -> list[bytes] | None:
    """If all its threads are in private waits with no timeout, a record that changes when any of them wakes."""
    futex, record = _FUTEX.get(os.uname().machine), []
    try:
        for task in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{task}/syscall", "rb") as file:
                number, *arguments = file.read().split()
            if number != futex:
                return None
            operation, timeout = int(arguments[1], 16), int(arguments[3], 16)
            if timeout or operation & ~_CLOCK_REALTIME not in _PRIVATE_WAITS:
                return None
            with open(f"/proc/{pid}/task/{task}/status", "rb") as file:
                record += [line for line in file if b"ctxt_switches" in line]
    except OSError:  # it has ended, or the system forbids the look
        return None
    return record
