"""One run of a pipeline: its maps, its threads, and its end."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from ..._codec.exceptions import add_note
from ..._codec.values import ATOMS
from ..._engine.engine import Engine
from ..._engine.job import JobOptions
from ..._engine.lifecycle import State
from ..._engine.maps.source import PushedSource, Source
from ..._engine.process_engine import ProcessEngine
from ..._engine.records import Failure, StepStats
from ..._engine.wakeup import LOOK_AGAIN, Wakeup
from ..._resume.stamps import stamps_of_job, working_folder
from ..._state.scope import Scope
from ...errors import StillRunning
from ...events import logger
from ..progress import Progress
from ..results import Chainable, MapOptions, open_checkpoint
from .flow import Flow
from .stages import OVERHEAD, SourceItem, Stage, Step, ThreadStage, Value, WorkerStage, new_thread
from .steps import Call, StageFunction, capture

if TYPE_CHECKING:
    from ..._resume.keeper import Keeper

_GRACE = 0.25  # seconds in which the jobs of a closed run may end by themselves, and so spare their workers
_READ_SECONDS = 0.005
_LARGEST_COPY = 1 << 18  # The source waits until a larger value has been sent, where that saves a copy.


class _Anchor(PushedSource):
    """The input of a map that has no items, and is open while the run is. Through it, the pool drains or cancels it."""

    on_feed: Callable[[], object] = tuple

    def has_more(self) -> bool:
        self.on_feed()
        return super().has_more()


class Run:
    """It does nothing until `start`. One thread at a time reads its `items`."""

    def __init__(
        self,
        engine: Engine,
        view: JobOptions,
        source: Iterable[Any],
        steps: Sequence[Step],
        options: MapOptions,
        within: Scope | None,
    ) -> None:
        """`within` comes from `frozen`."""
        self.engine, self.options, self._unwanted = engine, options, False
        self._steps, self._source, self._folder = steps, Source((source,)), working_folder()
        self._passes_failures = isinstance(source, Chainable) and options.errors == "return"
        self._is_folding = bool(steps) and steps[-1].kind == "reduce"
        self._deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        self._news, self._room, self._results = Wakeup(), Wakeup(), Wakeup()
        self._exhausted = self._complete = self._over = False
        self._error: BaseException | None = None
        self._progress: Progress | None = None
        self._count, self._reading = 0, threading.Lock()
        self._stages = _stages_of(engine, steps, kept=options.checkpoint is not None)
        is_sent_at_once = steps and not (steps[0].threads or steps[0].batch)
        self._largest_copy = _LARGEST_COPY if is_sent_at_once else math.inf
        self._flow = Flow(self._stages, engine.settings.workers, options.ordered, self._on_end)
        self._thread = new_thread(f"{engine.settings.name}-pipeline", self._serve)
        self._threads = [self._thread]
        self._keeper = self._open_keeper()
        try:
            if self._keeper:
                self._keeper.preview(self._source.known_items())
            self._open_maps(view, within)
        except BaseException:
            self._close_keeper()
            raise

    def _open_keeper(self) -> Keeper | None:
        steps, output = self._steps, self._steps[-1].output if self._steps else None
        if self.options.checkpoint is None and output is None:
            return None
        from ..._resume.keeper import Keeper  # Most programs never need it.

        parts = {f"step {number}": (step.kind, step.fn) for number, step in enumerate(steps, 1)}
        seeds = [call.seed for stage in self._stages for call in stage.fn.calls]
        seed = seeds if any(each is not None for each in seeds) else None
        is_local = any(step.threads for step in steps)
        checkpoint = open_checkpoint(self.engine, seed, parts, self._source, self.options, local=is_local)
        if checkpoint:
            checkpoint.on_error, checkpoint.is_abandoned = self.close, lambda: self._anchor.cancelled
            checkpoint.read_before = time.time_ns()  # Values between steps may name inputs that items share.
        return Keeper(checkpoint, output)

    def _open_maps(self, view: JobOptions, within: Scope | None) -> None:
        stages, self._input = [each for each in self._stages if isinstance(each, WorkerStage)], _Anchor(())
        for stage in stages:
            stage.open(self.engine, within)
        self._anchor = self.engine.new_map(id, self._input, view, None, None, within=within)
        self._maps = [*(each.map for each in stages), self._anchor]

    def start(self, *, read_ahead: bool) -> None:
        name = self.engine.settings.name
        for stage, later in itertools.pairwise([*self._stages, None]):
            if isinstance(stage, ThreadStage):
                stage.open(name, self._news, feeds_workers=isinstance(later, WorkerStage))
        if self.options.progress:
            label = self.options.progress if isinstance(self.options.progress, str) else "pipeline"
            length = self._source.length if self.options.total is None else self.options.total
            self._progress = Progress(label, None if length == math.inf else int(length), steps=self._lines)
        if read_ahead:
            self._threads.append(new_thread(f"{name}-source", self._read_ahead))
        else:
            self._input.on_feed = self._read
        try:
            for map in self._maps:
                map.wake_reader = self._news
                self.engine.run_map(map, None, eager=False)
            for thread in self._threads:
                thread.start()
            self._anchor.callback = self._thread.join  # So a drain waits until the checkpoint is closed.
        except BaseException:
            self.close()
            if not self._thread.ident:
                self._end()
            raise

    def close(self, *, kill: bool = False) -> None:
        """Any thread may call this, and so may the garbage collector."""
        for map in self._maps:
            map.killing |= kill
            map.cancel()
        self._news()

    def abandon(self) -> None:
        """Nobody will read it. It runs on, and its failures are logged."""
        self._unwanted = True
        self._drop_if_unwanted()

    def steps(self) -> list[StepStats]:
        return [
            StepStats(step.name, stage.done[at], stage.failed[at], stage.seconds[at])
            for stage in self._stages
            for at, step in enumerate(stage.steps)
        ]

    def _lines(self) -> list[tuple[StepStats, float]]:
        """Each step, with the seconds that it would have taken alone."""
        widths = [stage.width for stage in self._stages for _ in stage.steps]
        return [(step, step.seconds / width) for step, width in zip(self.steps(), widths, strict=True)]

    # The source's thread, or the reader's.

    def _read_ahead(self) -> None:
        while not (self._exhausted or self._anchor.cancelled):
            if not self._read():
                self._room.wait(LOOK_AGAIN)
        self._source.let_go()
        if (error := self._source.error) and "thread" in str(error).lower():
            add_note(
                error, "a pipeline reads its source on a thread of its own, unless it has read_ahead=False"
            )

    def _read(self) -> bool:
        """Read the source for a moment. Returns whether there was room."""
        flow, source = self._flow, self._source
        if self._exhausted or not flow.may_read() or not self._reading.acquire(blocking=False):
            return False
        try:
            until = time.monotonic() + _READ_SECONDS
            self._input.feeder = threading.get_ident()
            for value in source.read(self._count, 256):
                self._arrive(value)
                self._count += 1
                if len(flow.arrivals) == 1:
                    self._news()
                if not flow.may_read() or self._anchor.cancelled or time.monotonic() > until:
                    break
            self._exhausted = source.ended_at(self._count)
        except BaseException as error:  # An item may have been taken and lost, so the run cannot go on.
            self._error = error
            self.close()
            if len(self._threads) == 1:  # This is the user's own thread, so it may be Ctrl-C.
                raise
        finally:
            self._input.feeder, self._input.read_at = None, time.monotonic()
            self._reading.release()
        self._news()
        return True

    def _arrive(self, source: Any) -> None:
        value, size, index = source, 0, self._count
        if self._passes_failures and type(source) is Failure:
            (item := SourceItem(index, source, size)).results.append(((index,), source))
            return self._flow.arrive(item, None, lent=False)
        if self._is_folding:
            value, size = source.values, source.nbytes
        elif not self._source.is_sequence:
            value, size = capture(self.engine.caller_state.key, source, up_to=self._largest_copy)
        item = SourceItem(index, source, size)
        try:
            item.entry = self._keeper.look_up(index, source) if self._keeper else None
        except Exception as error:
            item.failure = (index,), self._steps[-1].name, error
        if kept := item.entry and item.entry.kept:
            item.results, item.size = [((index,), each) for each in kept.value], item.size + kept.nbytes
        first = Value((index,), item, value, OVERHEAD + (0 if value is source else size))
        lent = value is source and size > self._largest_copy and type(value) not in ATOMS
        self._flow.arrive(item, None if kept or item.failure else first, lent=lent)

    # The run's thread.

    def _serve(self) -> None:
        flow = self._flow
        try:
            while not any(each.cancelled or each.over for each in self._maps):
                draining = bool(self._anchor.drains) or self.engine.lifecycle.state >= State.DRAINING
                self._complete = flow.advance(exhausted=self._exhausted, unbounded=draining)
                self._drop_if_unwanted()
                if self._complete:
                    break
                if self._progress:
                    self._progress.watch({})
                if flow.may_read():
                    self._room()
                self._results()
                self._news.wait(0 if flow.arrivals else LOOK_AGAIN)
        except BaseException as error:
            self._error = error
        finally:
            self._end()

    def _on_end(self, item: SourceItem) -> None:
        entry = item.entry
        if self._keeper and entry and entry.pending and not item.failure:
            stamps = stamps_of_job(entry.errand[0], item.files, self._folder)
            self._keeper.keep(item.index, [entry], [([value for _, value in item.results], *stamps)], ())
        if self._progress:
            count = len(item.source.values) if self._is_folding else 1
            self._progress.advance(count, bool(item.failure), bool(entry and entry.kept))

    def _drop_if_unwanted(self) -> None:
        with contextlib.suppress(IndexError):  # The garbage collector may be at it too.
            while self._unwanted and self._flow.ready:
                if (item := self._flow.take()).failure:
                    _, step, error = item.failure
                    text = "step %r failed on item %d, and nobody looked: %r"
                    logger.error(text, step, item.index, error, exc_info=error)

    def _end(self) -> None:
        try:
            self._close_keeper()
            if self._progress:
                self._progress.close()
        finally:
            for stage in self._stages:
                stage.close()
            self.close()
            self._over = True
            self._room()
            self._results()
        deadline, maps = time.monotonic() + _GRACE, self._maps
        while any(each.batcher.open for each in maps) and self._news.wait(deadline - time.monotonic()):
            pass
        self.close(kill=True)
        if self._complete:
            for stage in self._stages:
                for thread in stage.threads if isinstance(stage, ThreadStage) else ():
                    thread.join()

    def _close_keeper(self) -> None:
        if self._keeper:
            # No items is more often a slip, such as a drive that is not mounted, and must not cost results.
            self._keeper.close(complete=self._complete and self._count > 0 and self._source.error is None)
            self._error = self._error or self._keeper.take_error()

    # The reader's thread.

    def items(self) -> Generator[SourceItem, None, None]:
        flow, engine = self._flow, self.engine
        self._input.owner = threading.current_thread()
        try:
            while True:
                over, has_read = self._over, self._input.on_feed()
                if flow.ready:
                    engine.note_wait()
                    for _ in range(min(len(flow.ready), 64)):
                        yield self._take()
                elif over:
                    break
                elif time.monotonic() >= self._deadline:
                    raise StillRunning(f"a pipeline has not ended within {self.options.timeout} s")
                elif not (engine.work_here() or has_read):
                    engine.refuse_to_deadlock()
                    self._results.wait(min(LOOK_AGAIN, self._deadline - time.monotonic()))
            for thread in self._threads if self._complete else ():
                thread.join()
            if error := self._error or (self._source.error if self._complete else None):
                raise error
            if not self._complete:
                raise CancelledError("a pipeline was cancelled")
        except KeyboardInterrupt:  # In a notebook the pool lives on, and must be free for the next cell.
            self.close(kill=True)
            raise
        finally:
            self.close()
            if len(self._threads) == 1:  # A generator's `finally` must run in the thread that it is bound to.
                self._source.let_go()

    def _take(self) -> SourceItem:
        item = self._flow.take()
        if self._flow.is_pressed:
            self._news()
        return item


@contextlib.contextmanager
def frozen(engine: Engine, steps: Sequence[Step]) -> Iterator[Scope | None]:
    """Make runs of these steps in here, and start them afterwards. Any fork then comes before their threads."""
    engine.lifecycle.refuse_if_closed()
    within = None
    with contextlib.suppress(pickle.PicklingError):  # The items fail with it, as those of a map do.
        within = engine.freeze([step.fn for step in steps if not step.threads])
    try:
        yield within
    finally:
        if within:
            engine.thaw(within)


def _stages_of(engine: Engine, steps: Sequence[Step], *, kept: bool) -> list[Stage]:
    stages: list[Stage] = []
    workers, key, homes = engine.settings.workers, engine.caller_state.key, itertools.count()
    inline = not isinstance(engine, ProcessEngine)
    for _, numbered in itertools.groupby(enumerate(steps), lambda each: each[0] if each[1].alone else None):
        positions, group = zip(*numbered, strict=True)
        threads, options = group[0].threads, group[0].options
        is_seeded = not threads and group[-1].kind != "reduce"  # Threads would share their generators.
        seed = options.seed if is_seeded else None
        calls = [Call(step.kind, step.fn, at, seed) for at, step in zip(positions, group, strict=True)]
        name, batched = "+".join(step.name for step in group), bool(group[0].batch)
        fn = StageFunction(name, calls, key, batched=batched, kept=kept, local=inline or bool(threads))
        if options.parent and options.caps != options.parent.caps and options.width < workers:
            options.caps[-1].workers = [next(homes) % workers for _ in range(options.width)]
        stages.append(ThreadStage(group, fn, threads) if threads else WorkerStage(group, fn, options.width))
    return stages
