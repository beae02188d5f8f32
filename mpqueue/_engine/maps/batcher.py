"""Cuts a map's items into batches: as they are sent, and again where their outcomes differ."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..channel import Channel
from ..job import CANCELLED, ENDED, HELD
from .batch import Batch, Stretch
from .capture import MapPlan


class Batcher:
    """Sends just enough to keep the workers busy. Call it under the channel's mutex."""

    def __init__(self, plan: MapPlan, channel: Channel) -> None:
        self.open: dict[int, Batch] = {}
        """All that have not ended, by their tickets. A batch is here before the channel has it."""
        self.sent: list[Batch] = []
        self._staged: deque[Batch] = deque()
        self._plan, self._channel = plan, channel

    def stage(self, batch: Batch) -> None:
        """The staged batches stay in order, so that what the reader waits for is never behind what it does not."""
        place = len(self._staged)
        if place and self._staged[-1].start > batch.start:
            place = next(index for index, each in enumerate(self._staged) if each.start > batch.start)
        self._staged.insert(place, batch)

    def next_batch(self, most: float, last_start: float, total: float, ended: int) -> Batch | None:
        """One of at most that many items, if the workers need one. Of the map's `total` items, some have `ended`."""
        staged, plan, workers = self._staged, self._plan, self._plan.settings.workers
        while staged and (staged[0].status or staged[0].position != HELD):
            staged.popleft()
        # Results that wait for the keeper count as sent, or a kill could lose any number of them.
        gone = (HELD,) if plan.keeper else (HELD, ENDED)
        self.sent = [each for each in self.sent if not (each.status or each.position in gone)]
        if not staged or len(self.sent) >= 4 * workers or (batch := staged[0]).start > last_start:
            return None
        if not plan.chunksize:
            # Items that run one at a time keep their order. A batch may be cut short, so none is sent behind it.
            if plan.options.width == 1 and any(each.weight > 1 for each in self.sent):
                return None
            unsent = total - ended - sum([each.weight for each in self.sent])
            most = min(most, batch.pace.size_for(unsent, workers, total))
        size = int(max(1, min(most, batch.weight)))
        batch = self._split(batch, size) if size < batch.weight else staged.popleft()
        self.sent.append(batch)
        return batch

    def divide(
        self, batch: Batch, stretches: Iterable[Stretch], times: list[int] | None, worker: int, keep: int
    ) -> Iterator[tuple[Batch, Any]]:
        """A part for each stretch, with its outcome. The batch keeps `keep` more items, and the rest are staged."""
        batch.attended = True  # What its worker reports from now on is no longer just its own.
        for length, outcome, nbytes in stretches:
            spans = times and times[batch.done : batch.done + length + 1]
            last = length == batch.weight and not keep
            part = batch if last else self._split(batch, length)
            part.nbytes = nbytes
            if part.attempt:
                part.attempt = part.attempt.ran(worker, spans or part.attempt.times)
            yield part, outcome
            if last:
                return
            self.sent.append(part)
        if batch.weight > keep:
            rest = self._split(batch, keep, front=False)
            rest.attempt = rest.attempt and rest.attempt._replace(worker=None, times=())
            self.stage(rest)
        if not keep:
            self._channel.settle(batch, CANCELLED, None)  # It has no items left.

    def _split(self, batch: Batch, count: int, *, front: bool = True) -> Batch:
        """A new batch of the first `count` items, or of all after those. The old one keeps the others."""
        head, tail = (0, count), (count, batch.weight)
        part = batch.part(next(self._channel.tickets), *(head if front else tail))
        self.open[part.ticket] = part
        self._channel.adopt(part, counted=True)
        batch.narrow(*(tail if front else head))
        return part
