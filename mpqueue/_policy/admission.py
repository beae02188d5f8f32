"""Which waiting jobs may start: those within their views' `max_running` whose memory fits the budget."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from .._tuples import NamedTuple
from .weights import pick

Job = TypeVar("Job")


class Cap:
    """The `max_running` of one view. The views derived from it count against it too."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.workers: Sequence[int] = ()
        """The indexes of those that its jobs keep to, if they do."""


class Line(NamedTuple):
    """Jobs that are equal in these start in their order."""

    queue: int
    caps: tuple[Cap, ...]
    needs_memory: bool


class Admission(Generic[Job]):
    """Jobs pass one that waits for its cap, but take no memory ahead of one that waits for it and could starve."""

    def __init__(self, weights: Sequence[int]) -> None:
        self.budget = 0
        self.memory = 0
        """That of the jobs which have been admitted and not released."""
        self._weights, self._credits = weights, [0] * len(weights)
        self._lines: dict[Line, deque[tuple[int, Job, int]]] = {}
        self._arrivals = itertools.count()
        self._admitted: dict[Job, tuple[Line, int]] = {}
        self._running: Counter[Cap] = Counter()
        self._turn: Line | None = None
        self.homes: dict[Job, int] = {}
        """The worker of each admitted job that keeps to some. No two have the same."""

    def add(self, job: Job, line: Line, memory: int) -> None:
        self._lines.setdefault(line, deque()).append((next(self._arrivals), job, memory))

    def release(self, job: Job) -> None:
        """It does nothing for a job that is not admitted."""
        if job in self._admitted:
            line, memory = self._admitted.pop(job)
            self.memory -= memory
            self.homes.pop(job, None)
            if line.caps:
                self._running -= Counter(line.caps)

    def admit(self, is_waiting: Callable[[Job], bool]) -> Iterator[Job]:
        """The jobs that may start now. One above the whole budget may, once no other holds memory."""
        while ready := [line for line in list(self._lines) if self._is_ready(line, is_waiting)]:
            light = [each for each in ready if not each.needs_memory]
            line = min(light, key=self._arrival) if light else self._take_turn(ready)
            _, job, memory = self._lines[line][0]
            if line.needs_memory:
                if self.memory and self.memory + memory > self.budget:
                    return
                self._turn = None
            self._lines[line].popleft()
            self._admitted[job] = line, memory
            self.memory += memory
            self._running.update(line.caps)
            if free := self._free_workers(line):
                self.homes[job] = free[0]
            yield job

    def _is_ready(self, line: Line, is_waiting: Callable[[Job], bool]) -> bool:
        jobs = self._lines[line]
        while jobs and not is_waiting(jobs[0][1]):
            jobs.popleft()
        if not jobs:
            del self._lines[line]
        if line.caps and line.caps[-1].workers and not self._free_workers(line):
            return False
        return bool(jobs) and all(self._running[cap] < cap.most for cap in line.caps)

    def _free_workers(self, line: Line) -> list[int]:
        return [each for cap in line.caps[-1:] for each in cap.workers if each not in self.homes.values()]

    def _arrival(self, line: Line) -> int:
        return self._lines[line][0][0]

    def _take_turn(self, ready: list[Line]) -> Line:
        """The line that gets memory next: the queue by weight, and in it the oldest job."""
        if self._turn is None or self._turn not in ready:
            queue = pick(self._weights, self._credits, sorted({line.queue for line in ready}))
            self._turn = min((line for line in ready if line.queue == queue), key=self._arrival)
        return self._turn
