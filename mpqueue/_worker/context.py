"""What a job can know of itself, and how it is interrupted."""

from __future__ import annotations

import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._channel.layout import STOPPING
from .._channel.ring import WorkerEnd
from .._channel.scoreboard import ANY_ITEM
from ..errors import Interrupted

INTERRUPT = signal.SIGURG
"""Ignored by default, so it harms no worker that has no handler yet."""


class CurrentJob:
    """The job that is running: its `id`, `name`, `queue`, `attempt` (from 1) and `worker` (an index)."""

    def __init__(self, id: Any, name: str, queue: str, attempt: int, worker: int, seed: int | None) -> None:
        self.id, self.name, self.queue, self.attempt, self.worker = id, name, queue, attempt, worker
        self.seed = seed
        """Under `options(seed=)`, an integer of this job's own, for generators that mpqueue does not seed."""

    def __repr__(self) -> str:
        return f"CurrentJob({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"

    def set_status(self, text: str) -> None:
        """Say what the job is doing, for `Pool.workers()`."""
        if state.ring is not None:
            state.ring.row.status = str(text)


class _ThisWorker:
    """This process as a worker."""

    def __init__(self) -> None:
        self.ring: WorkerEnd | None = None
        self.describe: Callable[[], CurrentJob | None] = lambda: None
        self.loading = False
        """Set while a job is unpickled, which may import the user's modules."""
        self.leaving = False
        """Set once this process must not report or claim any more."""
        self.sections = threading.RLock()


state = _ThisWorker()
inline_job = contextvars.ContextVar[Callable[[], CurrentJob | None] | None]("inline_job", default=None)
"""Describes the job that an inline pool is running in this thread."""
step_seed = contextvars.ContextVar[int | None]("step_seed", default=None)
"""Stands in for the job's own seed while a seeded step of a pipeline runs."""
_inside = contextvars.ContextVar("inside_a_critical_section", default=False)


def enter_worker(ring: WorkerEnd) -> None:
    """Forget what was inherited: the pool may have been made inside a job."""
    state.__init__()  # type: ignore[misc]
    state.ring = ring
    inline_job.set(None)
    step_seed.set(None)
    _inside.set(False)


def generated_id(ticket: int, item: int | None = None) -> str:
    """For a job that was given no ID, or for an item of the map that has this ticket."""
    return f"job-{ticket}" if item is None else f"job-{ticket}.{item}"


def current_job() -> CurrentJob | None:
    """The job that is running in this process, or `None` outside a job."""
    if (job := (inline_job.get() or state.describe)()) and job.seed is None:
        job.seed = step_seed.get()
    return job


def current_worker() -> int | None:
    """The index of this worker, also in its initializer, or `None` in the caller. An inline pool's is 0."""
    if inline_job.get():
        return 0
    return None if state.ring is None else state.ring.row.index


def stopping() -> bool:
    return state.ring is not None and bool(state.ring.words[STOPPING])


def in_critical_section() -> bool:
    return state.ring is not None and state.ring.row.critical > 0


@contextlib.contextmanager
def critical(status: str = "") -> Iterator[None]:
    """A section that a stop does not interrupt until the grace is over. Outside a worker it does nothing.

    Once the pool is stopping, opening or closing an outermost section raises `Interrupted`.
    """
    if state.ring is None:
        yield
        return
    row = state.ring.row
    with state.sections:
        row.critical += 1
    before, outermost, outer = row.status, not _inside.get(), _inside.set(True)
    try:
        if outermost and stopping():
            _interrupt()
        row.status = str(status) or before
        yield
    finally:
        row.status = before
        _inside.reset(outer)
        with state.sections:
            row.critical -= 1
    if not row.critical and stopping():
        _interrupt()


def on_interrupt(signum: int, frame: object) -> None:
    """Obey the caller's order, if it is meant for what is running now.

    This may raise anywhere in the worker, even inside the ring's lock. The worker then exits, which to the
    others is a kill like any other.
    """
    if state.ring is None or state.leaving:
        return
    row = state.ring.row
    meant = row.ticket and row.order == row.ticket and row.order_item in (ANY_ITEM, row.items)
    if meant and not (row.gentle and row.critical):
        _interrupt()


def _interrupt() -> None:
    if threading.current_thread() is threading.main_thread():
        state.leaving = True
    raise Interrupted("the pool is stopping" if stopping() else "the job was killed or ran out of time")
