"""Which jobs a runner takes, and how many."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..._policy.attempts import Attempts, Verdict
from ..._policy.batching import BatchSizer
from ..._policy.weights import pick
from ..store import MAX_DEATHS, Record, Store, Survey, is_served

_MOST_AHEAD = 256
_LAST_CHANCE = MAX_DEATHS - 1


class Claimer:
    """Claims by the queues' weights, as many jobs as the workers finish in about `ahead` seconds.

    A *suspect* is a job whose runner has died. Nothing is claimed ahead while one is held. A suspect that is one
    death short of the limit runs alone, so that it cannot fail for what another job did.
    """

    def __init__(
        self,
        store: Store,
        runner: str,
        queues: Mapping[str, int] | None,
        workers: int,
        attempts: Attempts,
        ahead: float,
    ) -> None:
        self._store = store
        self._runner = runner
        self._workers = workers
        self._attempts = attempts
        self._served = queues
        self._queues = list(queues or ())
        self._weights = list((queues or {}).values())
        self._credits = [0] * len(self._queues)
        self._suspects: dict[str, int] = {}
        """The deaths of each suspect that is held."""
        self.sizer = BatchSizer(ahead, _MOST_AHEAD)
        """Its size is the number of jobs to hold for each worker."""

    @property
    def capacity(self) -> int:
        """How many jobs the runner may hold."""
        if not self._suspects:
            return self._workers * self.sizer.size
        return 1 if _LAST_CHANCE in self._suspects.values() else self._workers

    def refuses(self, record: Record) -> bool:
        """Whether the breaker has opened for a job since it was claimed."""
        is_probe = self._attempts.probes.get(record.name) == record
        return not is_probe and self._verdict(record.name) is not Verdict.PASS

    def claim(self, survey: Survey, names: Collection[str], held: int, most: float) -> Iterator[list[Record]]:
        """Yield the jobs of each claim, in the order to start them, until the runner holds enough."""
        names_by_queue: dict[int, list[str]] = {}
        left: Counter[int] = Counter()
        for (state, queue, name), n in survey.counts.items():
            if state != "todo" or name not in names or not is_served(queue, self._served):
                continue
            verdict = self._verdict(name)
            if verdict is Verdict.PASS:
                names_by_queue.setdefault(self._number(queue), []).append(name)
                left[self._number(queue)] += n
            elif verdict is Verdict.PROBE and held < min(self.capacity, most):
                if probe := self._take(queue, [name], 1, held):
                    self._attempts.admit(name, probe[0], time.monotonic())
                held += len(probe)
                yield probe

        while left and (wanted := int(min(self.capacity, most)) - held) > 0:
            turns = self._plan(left, wanted)
            taken: dict[int, list[Record]] = {}
            for number, share in Counter(turns).items():
                taken[number] = records = self._take(
                    self._queues[number], names_by_queue[number], share, held
                )
                held += len(records)
                left[number] -= len(records) or left[number]  # if none came, the rest are not ready
                if records and records[0].deaths:
                    break  # a suspect lowers the capacity
            yield _interleave(turns, taken)
            left = +left

    def release(self, record: Record) -> None:
        """Note that the runner no longer holds the job."""
        self._suspects.pop(record.id, None)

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

    def _verdict(self, name: str) -> Verdict:
        return self._attempts.verdict(name, time.monotonic())

    def _number(self, queue: str) -> int:
        """The queue's index. A runner that serves every queue gives each new one a weight of 1."""
        if queue not in self._queues:
            self._queues.append(queue)
            self._weights.append(1)
            self._credits.append(0)
        return self._queues.index(queue)


def _interleave(turns: Sequence[int], taken: dict[int, list[Record]]) -> list[Record]:
    streams = {number: iter(records) for number, records in taken.items()}
    return [record for number in turns if number in streams and (record := next(streams[number], None))]
