"""Which jobs a runner takes, and how many."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from .._policy.batching import BatchSizer
from .._policy.breaker import Verdict
from .._policy.weights import pick
from .settings import Settings
from .store import MAX_DEATHS, Record, Store, Survey

AHEAD = 0.01
"""Seconds of measured work that a runner holds for each worker."""
_MOST_AHEAD = 256
_LAST_CHANCE = MAX_DEATHS - 1


class Claimer:
    """A job whose runner died is a suspect, and no work is claimed ahead while one is held. One death short
    of the limit it runs with nothing beside it, so that it cannot fail for what another job did.
    """

    def __init__(self, store: Store, runner: str, settings: Settings, workers: int) -> None:
        self._store = store
        self._runner = runner
        self._workers = workers
        self._breaker = settings.breaker
        self._chosen = settings.queues
        self._queues = list(settings.queues or ())
        self._weights = list((settings.queues or {}).values())
        self._credits = [0] * len(self._queues)
        self._suspects: dict[str, int] = {}
        self._probes: set[str] = set()
        self.sizer = BatchSizer(AHEAD, _MOST_AHEAD)

    @property
    def capacity(self) -> int:
        """How many jobs the runner may hold."""
        if not self._suspects:
            return self._workers * self.sizer.size
        return 1 if _LAST_CHANCE in self._suspects.values() else self._workers

    def serves(self, queue: str) -> bool:
        return self._chosen is None or queue in self._chosen

    def refuses(self, record: Record) -> bool:
        """Whether the breaker has opened for a job since it was claimed."""
        return record.id not in self._probes and self._verdict(record.name) is not Verdict.PASS

    def claim(self, survey: Survey, names: Collection[str], held: int, most: float) -> Iterator[list[Record]]:
        """Yield the jobs of each claim, in the order to start them, until the runner has its fill."""
        lanes: dict[int, list[str]] = {}
        left: Counter[int] = Counter()
        for (state, queue, name), n in survey.counts.items():
            if state != "todo" or name not in names or not self.serves(queue):
                continue
            verdict = self._verdict(name)
            if verdict is Verdict.PASS:
                lanes.setdefault(self._number(queue), []).append(name)
                left[self._number(queue)] += n
            elif verdict is Verdict.PROBE and held < min(self.capacity, most):
                probe = self._probe(queue, name, held)
                held += len(probe)
                yield probe

        while left and (wanted := int(min(self.capacity, most)) - held) > 0:
            turns = self._plan(left, wanted)
            taken: dict[int, list[Record]] = {}
            for number, share in Counter(turns).items():
                taken[number] = records = self._take(self._queues[number], lanes[number], share, held)
                held += len(records)
                left[number] -= len(records) or left[number]  # if none came, the rest are not ready
                if records and records[0].deaths:
                    break  # a suspect lowers the capacity
            yield _interleave(turns, taken)
            left = +left

    def ended(self, record: Record, succeeded: bool | None) -> None:
        """The runner no longer holds the job. `None`: it did not run to an end."""
        self._suspects.pop(record.id, None)
        if self._breaker is None:
            return
        probe = record.id in self._probes
        self._probes.discard(record.id)
        if succeeded is not None:
            self._breaker.record(record.name, succeeded, time.monotonic(), probe=probe)
        elif probe:
            self._breaker.abandon(record.name, time.monotonic())

    def _plan(self, left: Counter[int], wanted: int) -> list[int]:
        """The queue of each of the next jobs."""
        if len(left) == 1:
            [(number, n)] = left.items()
            return [number] * min(n, wanted)
        remaining = dict(left)
        turns: list[int] = []
        while remaining and len(turns) < wanted:
            turns.append(number := pick(self._weights, self._credits, sorted(remaining)))
            remaining[number] -= 1
            if not remaining[number]:
                del remaining[number]
        return turns

    def _take(self, queue: str, names: Sequence[str], limit: int, held: int) -> list[Record]:
        deaths = _LAST_CHANCE - 1 if held else _LAST_CHANCE
        records = self._store.claim(self._runner, queue, names, limit, deaths)
        if records and records[0].deaths:
            self._suspects[records[0].id] = records[0].deaths
        return records

    def _probe(self, queue: str, name: str, held: int) -> list[Record]:
        records = self._take(queue, [name], 1, held)
        if records and self._breaker:
            self._breaker.admit(name, time.monotonic())
            self._probes.add(records[0].id)
        return records

    def _verdict(self, name: str) -> Verdict:
        return self._breaker.verdict(name, time.monotonic()) if self._breaker else Verdict.PASS

    def _number(self, queue: str) -> int:
        if queue not in self._queues:
            self._queues.append(queue)
            self._weights.append(1)
            self._credits.append(0)
        return self._queues.index(queue)


def _interleave(turns: Sequence[int], taken: dict[int, list[Record]]) -> list[Record]:
    if len(taken) == 1:
        return next(iter(taken.values()))
    streams = {number: iter(records) for number, records in taken.items()}
    return [record for number in turns if number in streams and (record := next(streams[number], None))]
