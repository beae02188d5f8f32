"""The stages of a run. Each makes jobs of the values that wait for it. Only the run's thread calls one."""

from __future__ import annotations

import contextvars
import heapq
import itertools
import math
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from ..._engine.callbacks import OwnThread
from ..._engine.engine import Engine
from ..._engine.job import JobOptions
from ..._engine.maps.reader import Reader
from ..._engine.maps.source import PushedSource
from ..._state.scope import Scope
from ..._tuples import NamedTuple
from ...errors import ErrorWithStack
from .steps import TRACE, Kind, Place, StageFunction, capture

if TYPE_CHECKING:
    from ..._resume.keeper import Entry

OVERHEAD = 400
"""About the bytes of the records that go with a value or an item."""
NOWHERE: Place = (1 << 63,)
"""A place after all others."""

_QUEUED_SECONDS = 0.04  # of work for each worker. More would hold up the later steps' jobs.
_MOST_JOBS = 4096
_LEAST_ROOM = 1 << 20  # or the small values of an item that fills the memory would go one at a time


class Step(NamedTuple):
    kind: Kind
    fn: Callable[..., Any]
    name: str
    options: JobOptions
    threads: int | None = None
    batch: int | None = None
    output: Callable[[Any], Any] | None = None
    alone: bool = False


class SourceItem:
    """A source item, from when it is read until the reader has it."""

    __slots__ = ("entry", "failure", "files", "index", "nbytes", "open", "results", "size", "source")

    def __init__(self, index: int, source: Any, size: int) -> None:
        self.index, self.source, self.size = index, source, size + OVERHEAD
        self.open = self.nbytes = 0
        """How many of its values are on their way, and the bytes of its results."""
        self.results: list[tuple[Place, Any]] = []
        self.files: list[str] = []
        self.failure: tuple[Place, str | None, BaseException] | None = None
        """The first that the nested loops would meet, with the name of its step."""
        self.entry: Entry | None = None


class Value(NamedTuple):
    """A value on its way. No two have the same place, so they sort by that."""

    place: Place
    item: SourceItem
    value: Any
    nbytes: int


Ended = tuple[list[Value], Any, float]
"""A job's values, what `StageFunction` has returned or raised, and the bytes of the results."""


class Stage:
    def __init__(self, steps: Sequence[Step], fn: StageFunction, width: int) -> None:
        """`width` is how many jobs can run at once."""
        self.steps, self.fn, self.width, self.size = steps, fn, width, steps[0].batch or 1
        self.waiting: list[Value] = []
        """A heap."""
        self.halves: list[list[Value]] = []
        """Of the batches that have failed."""
        self.running: dict[Place, list[Value]] = {}
        self.nbytes = 0
        """Of all those values."""
        self.done, self.failed, self.seconds = [0] * len(steps), [0] * len(steps), [0.0] * len(steps)
        self._jobs, self._result_bytes = 0, math.inf

    def put(self, value: Value) -> None:
        value.item.open += 1
        self.nbytes += value.nbytes
        heapq.heappush(self.waiting, value)

    def first_place(self) -> Place:
        waiting = [each[0].place for each in (self.waiting, *self.halves) if each]
        return min([*waiting, *self.running], default=NOWHERE)

    def has_captured_all(self) -> bool:
        """Whether it no longer needs the values that it was given."""
        return False

    def capacity(self, room: float) -> int:
        """How many jobs it should have, if there is room for that many bytes of their results."""
        quick = self.width * _QUEUED_SECONDS * self._jobs / (sum(self.seconds) or 1)
        fitting = max(room, _LEAST_ROOM) / self._result_bytes
        return int(max(self.width, min(max(quick, 2 * self.width), fitting, _MOST_JOBS)))

    def start(self, values: list[Value]) -> None:
        first = values[0]
        self.running[first.place] = values
        if self.fn.batched:
            self._hand(first.place, ([each.value for each in values], [each.place for each in values]))
        elif self.steps[0].output and first.item.entry:
            self._hand(first.place, (first.value, first.place, first.item.entry.errand[1]))
        else:
            self._hand(first.place, (first.value, first.place))

    def tally(self, done: Sequence[int], seconds: Sequence[float], nbytes: float) -> None:
        self._jobs += 1
        self._result_bytes = max(nbytes, OVERHEAD, 0.9 * self._result_bytes if self._jobs > 1 else 0)
        for at, count in enumerate(done):
            self.done[at] += count
            self.seconds[at] += seconds[at]

    def blame(self, error: BaseException, failed: int) -> tuple[int, str]:
        """Which value of a group has failed, and in which step. The work counts if any have `failed` for good."""
        count = len(self.steps)
        if trace := vars(error).pop(TRACE, None):
            mark, done, seconds = trace
        else:  # The job has crashed, or has never run, or its result could not travel.
            last = count - 1 if str(error).startswith("the result") else 0
            mark = error.mark if isinstance(error, ErrorWithStack) else last
            done, seconds = [1] * (mark % count), [0.0] * count
        if failed:
            self.tally(done, seconds, 0)
            self.failed[mark % count] += failed
        return mark // count, self.steps[mark % count].name

    def _hand(self, place: Place, args: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Send the jobs that have been started."""

    def ended(self) -> Iterator[Ended]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class WorkerStage(Stage):
    def open(self, engine: Engine, within: Scope | None) -> None:
        given, self._source = self.steps[0].options, PushedSource(())
        # These are functions of the value, and not of all that its job gets.
        per_value = {
            name: partial(_of_first, fn) for name in ("id", "memory") if callable(fn := given.given.get(name))
        }
        options = JobOptions(engine.settings, per_value, given)
        options.seed = None  # Each step seeds its own calls.
        self._source.length = math.inf
        self.map = engine.new_map(self.fn, self._source, options, None, None, within=within)
        self._reader, self._channel = Reader(engine.channel, self.map, ordered=False), engine.channel
        self._places: dict[int, Place] = {}
        self._indexes = itertools.count()

    def _hand(self, place: Place, args: tuple[Any, ...]) -> None:
        self._places[next(self._indexes)] = place
        self._source.handed.append(args)

    def has_captured_all(self) -> bool:
        return not (self.waiting or self._source.handed)

    def flush(self) -> None:
        if self._source.handed:
            self.map.feed(math.inf)

    def ended(self) -> Iterator[Ended]:
        while taken := self._reader.take():
            batch, (outcomes, errors, _) = taken
            self.map.took(len(outcomes))
            nbytes = max(0, batch.nbytes / len(outcomes) - batch.captured.item_bytes)
            for at, outcome in enumerate(outcomes):
                values = self.running.pop(self._places.pop(batch.start + at))
                yield values, errors[at].error() if at in errors else outcome, nbytes

    def close(self) -> None:
        self.map.seen = True
        self._reader.close()


class ThreadStage(Stage):
    def open(self, name: str, wake: Callable[[], object], *, feeds_workers: bool) -> None:
        """If it `feeds_workers`, its results are copied at once, since a thread may fill its buffer again."""
        self._largest_copy = math.inf if feeds_workers else 0
        self.threads: list[OwnThread] = []
        self._name, self._wake, self._closed = name, wake, threading.Event()
        self._tasks: SimpleQueue[tuple[Place, tuple[Any, ...]] | None] = SimpleQueue()
        self._ended: deque[tuple[Place, Any, int]] = deque()

    def _hand(self, place: Place, args: tuple[Any, ...]) -> None:
        self._tasks.put((place, args))
        if len(self.threads) < min(self.width, len(self.running)):
            (thread := new_thread(f"{self._name}-{self.steps[0].name}", self._serve)).start()
            self.threads.append(thread)

    def ended(self) -> Iterator[Ended]:
        for _ in range(len(self._ended)):
            place, outcome, nbytes = self._ended.popleft()
            yield self.running.pop(place), outcome, nbytes

    def close(self) -> None:
        self._closed.set()
        for _ in self.threads:
            self._tasks.put(None)

    def _serve(self) -> None:
        while (task := self._tasks.get()) and not self._closed.is_set():
            self._ended.append((task[0], *self._attempt(task[1])))
            del task
            self._wake()

    def _attempt(self, args: tuple[Any, ...]) -> tuple[Any, int]:
        retry, attempt = self.steps[0].options.retry, 0
        while attempt := attempt + 1:
            try:
                outcome = self.fn(*args)
                break
            except BaseException as error:
                chance = random.SystemRandom().random()  # The program's own stream stays as it is.
                if not retry.allows(error, attempt) or self._closed.wait(retry.delay(attempt, chance)):
                    return error, 0
        results, nbytes = outcome[0], 0
        for at, (place, result) in enumerate(results):
            value, size = capture(self.fn.codec, result, up_to=self._largest_copy)
            results[at], nbytes = (place, value), nbytes + size
        return outcome, nbytes


def new_thread(name: str, target: Callable[[], None]) -> OwnThread:
    """It has this thread's context variables, such as the precision of decimals."""
    return OwnThread(name, partial(contextvars.copy_context().run, target))


def _of_first(fn: Callable[[Any], Any], args: tuple[Any, ...]) -> Any:
    return fn(args[0])
