"""What `map` takes and what it returns."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._codec.exceptions import add_note
from .._engine.engine import Engine
from .._engine.job import JobOptions
from .._engine.maps.batch import Batch, Loaded
from .._engine.maps.map import Map
from .._engine.maps.reader import Reader
from .._engine.maps.source import PushedSource, Source
from .._engine.process_engine import ProcessEngine
from .._engine.records import Failure
from .._engine.wakeup import LOOK_AGAIN, Wakeup
from .._policy import checks
from .._policy.brief import brief
from .._tuples import NamedTuple
from ..errors import StillRunning
from .progress import Progress

if TYPE_CHECKING:
    from .._resume.checkpoint import Checkpoint

T = TypeVar("T")


class MapOptions(NamedTuple):
    timeout: float | None = None
    chunksize: int | None = None
    buffersize: int | None = None
    ordered: bool = True
    errors: str = "raise"
    with_input: bool = False
    progress: bool | str = False
    total: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    version: object = None
    output: Callable[[Any], str | os.PathLike[str]] | None = None
    outputs_count: bool = True


class Chainable:
    """What a map or a pipeline returns. As the input of another, its failures can pass through that."""


class Presenter(Reader):
    """Makes a map, feeds it, and turns its finished batches into iterators of what is yielded."""

    def __init__(
        self,
        engine: Engine,
        job: JobOptions,
        fn: Any,
        iterables: tuple[Any, ...],
        options: MapOptions,
        make_source: type[Source] = Source,
    ) -> None:
        check_map(job, fn, iterables, options, make_source is PushedSource)
        self.engine, self.options = engine, options
        stages = [
            at
            for at, each in enumerate(iterables)
            if isinstance(each, Chainable) and options.errors == "return"
        ]
        source = make_source(iterables, stages)
        self.total = options.total
        if self.total is None and source.length < math.inf:
            self.total = int(source.length)
        if options.checkpoint is None and options.output is None:
            map = engine.new_map(fn, source, job, options.chunksize, options.buffersize)
        else:
            map = _map_with_keeper(engine, job, fn, source, options)
        super().__init__(engine.channel, map, ordered=options.ordered)
        self.deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        if options.progress:
            label = options.progress if isinstance(options.progress, str) else map.plan.name
            map.progress = Progress(label, self.total, engine.settings.workers)

    def start(self, seconds: float) -> None:
        """Hand the map to the engine, and feed it for about that long."""
        try:
            self.engine.run_map(self.map, seconds, eager=self.options.timeout is None)
        except BaseException:
            self.close()
            raise

    def parts(self) -> Iterator[Iterator[Any] | None]:
        """Yields `None` where the reader has to wait for the map's `wake_reader`."""
        map = self.map
        map.source.owner = threading.current_thread()
        while True:
            over = map.over
            if taken := self.take():
                yield from self._present(*taken)
                del taken
            elif over:
                break
            elif not (self._work_here() or map.feed(0) or self.linger()):
                yield None
        if map.plan.keeper and (error := map.plan.keeper.take_error()):
            raise error
        if not self.complete:
            raise CancelledError(f"a map of {map.plan.name!r} was cancelled")
        if map.source.error is not None:
            raise map.source.error

    def _work_here(self) -> bool:
        """An inline pool runs items now. One that ends past the timeout is too late, as it would be in a worker."""
        worked = time.monotonic() < self.deadline and self.engine.work_here()
        if time.monotonic() >= self.deadline:
            raise StillRunning(
                f"a map of {self.map.plan.name!r} has not ended within {self.options.timeout} s"
            )
        return worked or bool(self.map.finished) or self.map.over

    def _present(self, batch: Batch, loaded: Loaded) -> Iterator[Iterator[Any]]:
        options, (values, errors, plain), error = self.options, loaded, None
        self.engine.note_wait()
        items = batch.values if errors or options.with_input else ()
        for index in sorted(errors):
            if error is not None:
                errors[index].dismiss()
            elif options.errors == "return":
                values[index] = Failure(batch.start + index, items[index], raisable(errors[index].error()))
            else:
                error = raisable(errors[index].error())
                add_note(error, f"raised by item {batch.start + index} of a map: {brief(items[index])}")
                del values[index:]
                self.map.cancel()
        if options.with_input:
            values[:] = zip(items, values, strict=False)
        # Under a `buffersize`, the reader's pace must show before it has been through the whole batch.
        step = max(1, self.map.ahead // 8 if options.buffersize else len(values))
        left = iter(values) if plain and not (errors or options.with_input) else _consuming(values)
        for first in range(0, total := len(values), step):
            count = min(step, total - first)
            self.map.took(1)
            self.map.feed(0.002)
            yield left if count == total else itertools.islice(left, count)
            self.map.took(count - 1)
        if error is not None:
            raise error


def _map_with_keeper(engine: Engine, job: JobOptions, fn: Any, source: Source, options: MapOptions) -> Map:
    from .._resume.keeper import Keeper  # Most programs never need it.

    engine.lifecycle.refuse_if_closed()
    checkpoint = open_checkpoint(engine, job.seed, fn, source, options)
    keeper = Keeper(checkpoint, options.output)
    # A chunk's results would be kept only at its end, so the items go in batches all the same.
    ahead = options.buffersize and options.buffersize * (options.chunksize or 1)
    try:
        keeper.preview(source.known_items())
        map = engine.new_map(fn, source, job, None, ahead, keeper)
        engine.lifecycle.refuse_if_closed()
    except BaseException:
        keeper.close(complete=False)
        raise

    def is_abandoned() -> bool:
        engine.wake()  # An inline pool has no thread that would end the map.
        return map.cancelled

    if checkpoint:
        checkpoint.on_error, checkpoint.is_abandoned = map.cancel, is_abandoned
    return map


def open_checkpoint(
    engine: Engine, seed: object, fn: Any, source: Source, options: MapOptions, *, local: bool = False
) -> Checkpoint | None:
    """It is `local` if any of `fn` runs in the caller."""
    from .._resume.checkpoint import Checkpoint
    from .._resume.freshness import Program

    if options.checkpoint is None:
        return None
    setup = engine.settings.setup
    settings = {
        "the seed": seed,
        "the initializer": setup.initializer,
        "initargs": setup.initargs or None,
        "the middleware": setup.middleware or None,
        "the number of iterables": source.star or None,
    }
    return Checkpoint(
        os.fsdecode(options.checkpoint),
        Program(fn, options.version, settings),
        outputs_count=options.outputs_count,
        by_index=seed is not None,
        inline=local or not isinstance(engine, ProcessEngine),
        lazy=not source.is_sequence,
    )


def _consuming(values: list[Any]) -> Iterator[Any]:
    """Lets go of each value as it yields it."""
    values.reverse()
    return map(list.pop, itertools.repeat(values, len(values)))


if TYPE_CHECKING:
    _Chain = itertools.chain
else:

    class _Chain(itertools.chain, Generic[T]):
        pass


class Results(_Chain[T], Chainable):
    """The iterator that `map` returns. As a `chain`, it runs no Python code for most items."""

    _reader: Presenter | None = None
    _parts: Any
    _current: list[Iterator[Any]]

    if TYPE_CHECKING:

        def __len__(self) -> int:
            """How many results there are in all. Raises `TypeError` if that is not known."""

    @staticmethod
    def of(reader: Presenter) -> Results[Any]:
        current: list[Iterator[Any]] = [iter(())]
        parts = _blocking(reader, current)
        results: Any = (Results if reader.total is None else _SizedResults).from_iterable(parts)
        vars(results).update(_reader=reader, _parts=parts, _current=current)
        reader.start(0.02)
        return results  # type: ignore[no-any-return]

    def close(self) -> None:
        """Cancel the items that have not started."""
        if not self._parts.gi_running:  # else another thread is reading, and finds the map cancelled
            self._parts.close()
        deque(self._current[0], maxlen=0)
        if self._reader:
            self._reader.close()

    def __del__(self) -> None:
        if self._reader and not self._reader.map.seen:
            self._reader.abandon()  # it runs on; one that was read is cancelled by its generator's end


class Counted:
    """Only results with a known total get this, since libraries take any object with a `__len__` to have one."""

    _reader: Any

    def __len__(self) -> int:
        return int(self._reader.total)

    def __bool__(self) -> bool:
        return True  # as any iterator is


class _SizedResults(Counted, Results[T]):
    pass


def _blocking(reader: Presenter, current: list[Iterator[Any]]) -> Iterator[Iterator[Any]]:
    reader.map.wake_reader = news = Wakeup()
    try:
        for part in reader.parts():
            if part is not None:
                current[0] = part
                yield part
            else:
                reader.engine.refuse_to_deadlock()
                news.wait(min(LOOK_AGAIN, reader.deadline - time.monotonic()))
    except KeyboardInterrupt:  # in a notebook the pool lives on, and must be free for the next cell
        reader.map.killing = True
        raise
    finally:
        reader.close()


def raisable(error: BaseException) -> BaseException:
    """Raised as it is, a `StopIteration` would end the reader's loop in silence."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapper = RuntimeError(f"the job raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def check_map(
    job: JobOptions, fn: Any, iterables: tuple[Any, ...], options: MapOptions, awaited: bool = False
) -> None:
    checks.function("fn", fn)
    checks.choice("errors", options.errors, ("raise", "return"))
    if job.id is not None and not callable(job.id):
        raise TypeError(f"with map, id must be a function of the item, got {job.id!r}")
    if options.timeout is not None and not isinstance(options.timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, got {options.timeout!r}")
    if options.chunksize is not None and checks.count("chunksize", options.chunksize, least=-(1 << 63)) < 1:
        raise ValueError(f"chunksize must be >= 1, got {options.chunksize!r}")
    if options.buffersize is not None:
        checks.count("buffersize", options.buffersize)
    if options.total is not None:
        checks.count("total", options.total, least=0)
    if not isinstance(options.progress, int | str | None):
        raise TypeError(f"progress must be True, False or a label, got {options.progress!r}")
    if not isinstance(options.checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, got {options.checkpoint!r}")
    if options.checkpoint == "":
        raise ValueError("checkpoint must be the path of a file, got ''")
    if options.version is not None and options.checkpoint is None:
        raise ValueError("version says which results of a checkpoint are up to date, so it needs checkpoint=")
    if options.output is not None and not callable(options.output):
        raise TypeError(f"output must be a function that gives an item's path, got {options.output!r}")
    for each in iterables:
        if not any(hasattr(each, name) for name in ("__iter__", "__getitem__", *["__aiter__"] * awaited)):
            raise TypeError(f"map takes iterables, got {type(each).__name__!r}, which is not iterable")
