"""A worker's loop: claim a job, run it, report it."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from .._channel import primitives
from .._channel.layout import DECLARED, REPORT_HEAD
from .._channel.messages import Sender
from .._channel.ring import WorkerEnd
from .._channel.scoreboard import DONE, FIRST_JOB, NOT_YET, STARTED
from .._channel.segment import LINUX
from .._codec.values import Packed
from .._state.shared_objects import Copies
from .._state.worker import WorkerState
from . import footprint, inheritance
from .heap import KeptHeap
from .idling import Idler
from .plan import Plan
from .runner import Runner

_ADAPT_EVERY = 100_000_000  # nanoseconds between looks at the free memory


class UnreadResults:
    """Keeps the blocks of this worker's results until the caller has read their reports."""

    def __init__(self, ring: WorkerEnd) -> None:
        self._ring = ring
        self._unread: deque[tuple[int, list[Packed]]] = deque()

    def keep(self, results: list[Packed]) -> None:
        if sum(packed.size for packed in results) > 1 << 20:
            self._ring.ring_bell()  # the sooner they are read, the fewer there are
        self._unread.append((self._ring.reported, results))

    def reclaim(self) -> None:
        while self._unread and self._unread[0][0] <= self._ring.words[REPORT_HEAD]:
            self._unread.popleft()

    def await_reading(self) -> bool:
        """Wait until a block can be dropped. Returns False if none is kept."""
        kept = len(self._unread)
        while kept and len(self._unread) == kept:
            self._ring.ring_bell()
            time.sleep(0.001)
            self.reclaim()
        return bool(kept)


def serve(
    ring: WorkerEnd,
    runner: Runner,
    results: UnreadResults,
    sender: Sender,
    worker_state: WorkerState,
    plan: Plan,
    writers: list[Any],
    heap: KeptHeap,
) -> None:
    row = primitives.words(ring.row.words)
    arrays, shared, max_memory = worker_state.arrays, worker_state.shared, plan.max_memory
    idler, claim = Idler(ring, partial(_chore, shared, heap), plan.cpus), None
    adapt_at = time.monotonic_ns() + _ADAPT_EVERY
    while claim := claim or idler.await_job():
        began = 0 if row[FIRST_JOB] else time.monotonic_ns()
        kind, payload = runner.run(claim)
        if began:
            row[FIRST_JOB] = time.monotonic_ns() - began
        if arrays.borrowed:
            arrays.borrowed.clear()
        if shared.loaded:
            shared.sweep()
        if writers:  # before the report, so that a later crash cannot lose what a finished job wrote
            inheritance.flush_writers(writers)
        if ring.words[DECLARED]:  # before the report, which lets the next such job start
            heap.give_back()
        if time.monotonic_ns() > adapt_at:
            heap.adapt()
            adapt_at = time.monotonic_ns() + _ADAPT_EVERY
        if sender.pending:  # what a job has logged or printed is out before its result, but is not its time
            started, row[STARTED] = row[STARTED], NOT_YET
            sender.flush()
        else:
            started = 0
        row[DONE] = runner.done
        fit = runner.done < runner.allowance and not (max_memory and _bloated(max_memory))
        claim = ring.exchange(claim[0], kind, payload, fit, started)
        if runner.results:
            results.keep(runner.results)
            runner.results = []
        if not fit:
            return


def _chore(shared: Copies, heap: KeptHeap) -> Callable[[], bool] | None:
    """What a worker that is about to sleep has to do if it stays idle."""

    def tidy() -> bool:
        has_copies = shared.sweep()
        heap.give_back()
        return has_copies

    return tidy if shared.loaded or heap.has_grown() else None


def _bloated(limit: int) -> bool:
    """Whether the last job left so much behind that the next would be killed for it."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (peak > limit or _has_programs()) and footprint.past(os.getpid(), limit) is not None


def _has_programs() -> bool:
    if LINUX:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which neither waits nor reaps
            return True
    return False
