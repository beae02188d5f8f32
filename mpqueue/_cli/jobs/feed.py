"""Pushes the jobs of `map` a few at a time, so that an endless input takes bounded memory and disk."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import click

from ...durable.liveness import may_go_on
from ...durable.store import MAP_QUEUE, STATES, WAITING, NewJob, State, Store, pages
from ...errors import StoreError
from ..invocation import Refusal
from .resuming import Resumption

_STEP = 250
"""Jobs in one push. The next push comes once fewer than this are waiting."""
_READ_AHEAD = 4 << 20
"""Bytes of jobs that may wait in memory. Reading ahead gives the status line its total."""
_POLL = 0.025


class Feed:
    """`batches` is read only when `ready` says that it would not block.

    With no `resumption` the store is a scratch store, and jobs are removed from it once they have ended.
    """

    def __init__(
        self,
        store: Store,
        batches: Iterator[list[NewJob]],
        ready: Callable[[], bool],
        resumption: Resumption | None,
    ) -> None:
        self._store = store
        self._batches = batches
        self._ready = ready
        self._resumption = resumption
        self.ahead: deque[NewJob] = deque()
        """The jobs that have been read, and not yet pushed."""
        self._size = 0
        self._push_failed = False
        self.started = False
        """Until then, the queue may hold jobs that an earlier `map` left."""
        self.at_end = False
        """Whether all of the input has been read."""
        self.error: click.UsageError | OSError | StoreError | None = None
        """The fault that ended the input early. The jobs before it still run."""

    def supply(self, waiting: int, tell: Callable[[str], None]) -> float | None:
        """As `Work.supply`."""
        if not self.started:
            self._take_over()
            self.started = True
            return 0
        if self.ahead and waiting < _STEP:
            self._push_or_give_up(tell)
            return 0
        if self.at_end or self._size >= _READ_AHEAD:
            return math.inf if self.ahead else None
        if not self._ready():
            return _POLL
        self._read()
        return 0

    def _take_over(self) -> None:
        """Remove what an earlier `map` left waiting: this one runs only its own arguments."""
        leases = self._store.leases()
        if sum(map(may_go_on, leases)) > 1:
            raise Refusal(f"another runner is using {self._store}, and map needs a store to itself")
        for lease in leases:
            if not may_go_on(lease):
                self._store.dismiss(lease.runner)
        self._remove(WAITING)

    def _read(self) -> None:
        batch = None
        try:
            batch = next(self._batches, None)
        except (click.UsageError, OSError) as error:
            self.error = error
        self.at_end = batch is None
        self.ahead.extend(batch or ())
        self._size += sum(map(_size, batch or ()))

    def _push_or_give_up(self, tell: Callable[[str], None]) -> None:
        """The runner waits out an outage. A store that serves it and still refuses the push is full."""
        try:
            self._push(tell)
        except StoreError as error:
            if not self._push_failed:
                self._push_failed = True
                raise
            self.error, self.at_end = error, True
            self.ahead.clear()
        else:
            self._push_failed = False

    def _push(self, tell: Callable[[str], None]) -> None:
        step = jobs = list(islice(self.ahead, _STEP))
        if self._resumption is None:
            self._remove(("done", "fail"))
        elif jobs := self._resumption.to_run(step, tell):
            # Pushed anew, they start in the order of the input.
            self._store.move([job.id for job in jobs], STATES, None)
        if jobs:
            self._store.push(jobs)
        for _ in step:  # only now, so that an outage of the store loses none
            self._size -= _size(self.ahead.popleft())

    def _remove(self, states: Sequence[State]) -> None:
        for state in states:
            for page in pages(self._store, state):
                self._store.move([job.id for job in page if job.queue == MAP_QUEUE], [state], None)


def _size(job: NewJob) -> int:
    return 200 + len(job.id) + len(job.payload)  # the objects themselves take about 200 bytes
