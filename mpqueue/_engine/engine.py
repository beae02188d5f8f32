"""What front ends call: `Pool`, `Service`, the durable runner and the integrations.

Everything here runs in the thread that calls it. It makes one call on the channel, advances the lifecycle, or queues a
command for the scheduler; and then it may wait. A subclass says where jobs run.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from .._channel.layout import JOB
from .._codec.naming import name_of
from .._codec.values import STORED
from .._mutex import held_here
from .._state import calls
from .._state.caller import CallerState
from .._state.scope import Scope
from .._worker.runner import Identity
from ..errors import DuplicateJob, StillRunning
from ..events import logger
from ..validators import JobInfo
from .announcer import Announcer
from .callbacks import OwnThread, TaskThread
from .channel import Channel, IdTaken
from .future import Future
from .job import CANCELLED, FAILED, Attempt, Job, JobOptions
from .lifecycle import Lifecycle, State
from .maps.batch import Batch, Pace
from .maps.capture import Capturer, MapPlan
from .maps.map import Map
from .maps.source import Source
from .records import Stats, WorkerInfo
from .scheduler import Scheduler
from .settings import Settings
from .stored_error import StoredError
from .wakeup import LOOK_AGAIN, Wakeup

if TYPE_CHECKING:
    from .._resume.keeper import Keeper

_POLL_EVERY = 512
_REMEMBERED_PACES = 64
_KILL_WAIT = 1.0

_pack_job = JOB.pack
_levels: dict[int, bool] = logger._cache  # type: ignore[attr-defined]  # noqa: SLF001
"""What `isEnabledFor` has answered since a level last changed. To look here takes a fifth of the time."""


class Engine:
    def __init__(
        self, settings: Settings, caller_state: CallerState, make_channel: Callable[..., Channel]
    ) -> None:
        self.settings, self.caller_state = settings, caller_state
        self._limit = settings.max_pending
        self.lifecycle = Lifecycle(settings.name)
        self.options = JobOptions(settings, {})
        """The default ones."""
        self.submitted = False
        """Whether there has been a job since the caller last waited for one."""
        self.closed = False
        """Whether all that the pool had has been given back."""
        self.watchers: list[Callable[[None], object]] = []
        """Called whenever jobs may have ended."""
        self.on_close: list[Callable[[], object]] = []
        self._frozen: dict[int, int] = {}
        """For each scope from `freeze`, how many jobs had been accepted before."""
        self._pace_of = lru_cache(_REMEMBERED_PACES)(_new_pace)
        listeners = settings.listeners
        if settings.trace is not None:
            from .trace import Trace

            listeners += (trace := Trace(settings.trace, settings.name),)
            self.on_close.append(trace.close)
        self._events, self._callbacks = TaskThread(), TaskThread()
        self._announcer, self._listened_to = Announcer(settings.name, listeners), bool(listeners)
        self._screened = bool(listeners or settings.validators or settings.breaker)
        self.channel = make_channel(settings, caller_state, self.lifecycle, self._events, self._callbacks)
        threads = self._events, self._callbacks
        self._scheduler = Scheduler(
            settings, caller_state, self.lifecycle, self.channel, self._announcer, threads
        )

    # Jobs.

    def submit(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: JobOptions,
        identity: Identity | None = None,
        scope: Scope | None = None,
        offer: Callable[[Job, Callable[[], bool]], None] | None = None,
    ) -> Future[Any]:
        """The one way in for a single job. One that cannot be pickled is accepted, and fails.

        `identity` names the job, and `scope` comes from `freeze`. A thread that must not wait for room gives
        `offer`, which gets the job and a function that tries to add it.
        """
        channel = self.channel
        if not self.lifecycle.started and self.start():
            with self.caller_state.just_started():
                return self.submit(fn, args, kwargs, options, identity, scope, offer)
        if options.identifies:
            seed = None if options.seed is None else (options.seed, next(options.submits))
            identity = Identity(options.id, seed=seed)
        ticket = next(channel.tickets)
        try:
            scope, mode, payload, pins = calls.encode(self.caller_state, fn, args, kwargs, identity, scope)
            record = _pack_job(ticket, len(payload), mode, 1, scope.key) + payload
            job, then = Job(ticket, options, scope.name or name_of(fn), scope, record, pins), None
        except pickle.PicklingError as error:
            job, then = Job(ticket, options, name_of(fn), None, b"", None), self._scheduler.take_over
            job.refusal = error
        future: Future[Any] = Future(self, job)
        self.submitted = True
        if self.caller_state.warnings:
            self.caller_state.issue_warnings()
        if identity:
            job.id, job.name = identity.shown_id or identity.id, identity.name or job.name
            job.future = None if options.id is None else future
        if (
            self._screened
            or options.limited
            or (_levels.get(options.log_level, True) and self._is_observed(options))
        ):
            self._screen(job, args, kwargs)
            then = self._scheduler.take_over
        try:
            if offer:
                offer(job, partial(self._try_to_add, job, then, self._limit))
            elif held_here(channel.mutex):  # a signal handler has interrupted this very thread
                self._scheduler.command(self._add_late, job, then)
                channel.wake()
            elif not channel.add(job, self._limit, then):
                self._add_when_room(job, then)
        except IdTaken as taken:
            raise self._duplicate(taken.holder, job.id, job.label) from None
        if not ticket % _POLL_EVERY:
            channel.poll()  # or the scheduler would have to, and would first wait for the GIL while workers stall
        if scope is not None and scope.paced:
            for paced in scope.paced:
                paced.end_submit()
        return future

    def _screen(self, job: Job, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Raises what a validator raises."""
        settings, queue = self.settings, job.options.queue
        if settings.validators:
            payload = job.record[JOB.size :]
            nbytes = job.pins[-1].size if job.pins and payload[0] == STORED else len(payload)
            info = JobInfo(job.shown_id, job.name, queue, 1, args, kwargs, nbytes)
            for validator in settings.validators:
                validator(info)
        if self._is_observed(job.options):
            job.attempt = Attempt(job.name, queue, ((job.shown_id, *settings.redact(args, kwargs)),), 1)

    def _is_observed(self, options: JobOptions) -> bool:
        return self._listened_to or logger.isEnabledFor(options.log_level)

    def _try_to_add(self, job: Job, then: Any, limit: int | None) -> bool:
        try:
            return self.channel.add(job, limit, then)
        except IdTaken as taken:
            raise self._duplicate(taken.holder, job.id, job.label) from None

    def _add_when_room(self, job: Job, then: Any) -> None:
        if not job.options.block:
            raise self.channel.full()
        if self._may_wait_for_room():
            self.await_progress(partial(self._try_to_add, job, then, self._limit), None)
        else:
            self._try_to_add(job, then, None)

    def _may_wait_for_room(self) -> bool:
        """Not if that would stall the very jobs that it waits for, or an event loop."""
        asyncio = sys.modules.get("asyncio")
        return not (self.cannot_wait_here() or (asyncio and asyncio._get_running_loop()))  # noqa: SLF001

    def _add_late(self, job: Job, then: Any) -> None:
        try:
            if not job.status:
                self._try_to_add(job, then, None)
        except (DuplicateJob, RuntimeError) as error:
            with self.channel.mutex:
                self.channel.settle(job, FAILED, StoredError.of(error))

    def _duplicate(self, holder: Job, job_id: Any, label: str) -> DuplicateJob:
        with self.channel.mutex:
            if (
                isinstance(holder, Batch)
                and (map := self._scheduler.maps.get(holder.plan.ticket))
                and not holder.status
            ):
                holder = map.stand_in_for(job_id)
                holder.future = holder.future or Future(self, holder)
            future = holder.future or (None if isinstance(holder, Batch) else Future(self, holder))
        return DuplicateJob(f"the ID of {label} is taken by a job that has not ended", future)

    def cancel(self, job: Job) -> bool:
        if job.status or self.lifecycle.inherited:
            return job.status == CANCELLED
        with self.channel.mutex:
            callbacks, job.callbacks = job.callbacks, ()
            try:
                cancelled = self._scheduler.cancel(job)
            finally:
                job.callbacks = () if job.status else callbacks
        if cancelled:
            if job.attempt or self.watchers or job.options.retry.retries:
                self.wake()
            for callback in callbacks:  # here and now, as the standard futures do
                callback()
        return job.status == CANCELLED

    def kill(self, job: Job) -> bool:
        return not self.lifecycle.inherited and self._scheduler.kill(job)

    # Maps.

    def freeze(self, fn: Any) -> Scope:
        """A scope for many calls of the function, which all see the caller's state as it is now. See `thaw`."""
        scope = self._freeze(fn)
        self._frozen[scope.map] = self.channel.accepted()
        return scope

    def _freeze(self, fn: Any) -> Scope:
        with self.caller_state.just_started() if self.start() else contextlib.nullcontext():
            try:
                scope = self.caller_state.freeze(fn)
            except pickle.PicklingError:
                self.lifecycle.refuse_if_closed()  # Another thread may have closed the pool meanwhile.
                raise
        self.caller_state.issue_warnings()
        return scope

    def thaw(self, scope: Scope) -> None:
        """No more jobs will use it."""
        self._frozen.pop(scope.map, None)
        self.caller_state.end_map(scope)

    def new_map(
        self,
        fn: Any,
        source: Source,
        options: JobOptions,
        chunksize: int | None,
        buffersize: int | None,
        keeper: Keeper | None = None,
        within: Scope | None = None,
    ) -> Map:
        """It does nothing until `run_map`.

        Maps that pass values to each other are made `within` a scope that `freeze` has just made of all their
        functions. A restart for that scope then serves them all, and each has all that the others reach.
        """
        self.lifecycle.refuse_if_closed()
        try:
            with (
                self.caller_state.just_started()
                if within and within.is_as_forked
                else contextlib.nullcontext()
            ):
                scope, fn_travels = self._freeze(fn), False
                scope = self.caller_state.widen(scope, within.view.roots) if within else scope
        except pickle.PicklingError:  # Its pickle may load only once, so it is tried with each item.
            scope, fn_travels, chunksize = self._freeze(_apply), True, None
        settings, name, observed = self.settings, name_of(fn), self._is_observed(options)
        attended = bool(observed or keeper or settings.breaker or options.limited)
        ticket, star = next(self.channel.tickets), source.star or fn_travels
        plan = MapPlan(ticket, name, settings, options, chunksize, keeper, star, observed, attended)
        capturer = Capturer(self.caller_state, plan, source, scope, fn, fn_travels=fn_travels)
        pace = self._pace_of(name, id(fn.__code__) if type(fn) is FunctionType else 0)
        return Map(capturer, pace, buffersize, self.channel, self._scheduler, self._duplicate)

    def run_map(self, map: Map, seconds: float | None, *, eager: bool = True) -> None:
        """Feed it for about that long, or not at all. Unless it is `eager`, an inline pool leaves it to its reader."""
        with self.channel.mutex:
            self.lifecycle.refuse_if_closed()
            self._scheduler.maps[map.plan.ticket] = map
        if seconds is None or not map.feed(seconds) or not self.lifecycle.accepting:
            self.channel.wake()

    def run_map_on_thread(self, map: Map) -> OwnThread:
        """Have a new thread read all of its input."""

        def feed() -> None:
            while not (map.exhausted or map.cancelled):
                if self.lifecycle.state >= State.DRAINING and not map.drains:
                    map.drains.append(room)  # The closing waits for unread items too.
                if not map.feed(math.inf):
                    room.wait(LOOK_AGAIN)

        room = map.wake_feeder = Wakeup()
        thread = OwnThread(f"{self.settings.name}-input", feed)
        self.run_map(map, None)
        thread.start()
        return thread

    def _why_busy(self, asking: Scope | None) -> str | None:
        """A map does not count while its first item is `asking`, since that is still the moment of its call."""
        with self.channel.mutex:
            self.channel.poll()
            if self.channel.jobs:
                return "it had unfinished jobs"
            return "it had a map that was still open" if self._has_open_map(asking) else None

    def _has_open_map(self, asking: Scope | None) -> bool:
        me, accepted = threading.get_ident(), self.channel.accepted()
        maps = (map for map in self._maps_of(None) if not (map.cancelled or map.exhausted))
        return any(not (asking and map.source.feeder == me and not map.fed) for map in maps) or any(
            not (asking and frozen == (asking.map, accepted)) for frozen in self._frozen.copy().items()
        )

    def cancel_maps(self, view: JobOptions | None = None) -> None:
        for map in self._maps_of(view):
            map.cancel()

    # Waiting.

    def wait(self, job: Job, timeout: float | None) -> None:
        """Return once the job has ended. Raises `TimeoutError`."""
        self.channel.spin_for(job, timeout != 0)
        if not job.status and (timeout is None or timeout > 0):
            self.refuse_to_deadlock()
            if self.on_end(job, ended := Wakeup()) and not ended.wait(timeout):
                with self.channel.mutex:
                    job.sinks = tuple(sink for sink in job.sinks if sink is not ended)
        if not job.status:
            raise StillRunning(f"{job.label} has not ended within {timeout} s")

    def on_end(self, job: Job, sink: Callable[[Any], object]) -> bool:
        """Have a quick function called as the job ends. Returns False if it has ended already."""
        with self.channel.mutex:
            if not job.status:
                job.sinks += (sink,)
                self.channel.attend(job)
            return not job.status

    def await_progress(self, reached: Callable[[], bool], timeout: float | None) -> bool:
        """Call `reached` whenever jobs have ended, until it says yes or the time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self.watchers.append(progress := Wakeup())
        try:
            self.wake()
            while not reached():
                if self.work_here():
                    continue
                pause = LOOK_AGAIN if deadline is None else min(LOOK_AGAIN, deadline - time.monotonic())
                if pause <= 0:
                    return False
                progress.wait(pause)
            return True
        finally:
            self.watchers.remove(progress)

    def note_wait(self) -> None:
        """The caller waits for results, after which it may edit what jobs read."""
        self.submitted = False
        self.caller_state.pacer.note_wait()
        if self.caller_state.warnings:
            self.caller_state.issue_warnings()

    def end_burst(self) -> None:
        """The caller has learnt of a job's end in another way than by a wait."""
        self.caller_state.pacer.epoch += 1

    def cannot_wait_here(self) -> str | None:
        """Why this thread would wait for ever, if it would."""
        if self.lifecycle.inherited:
            return "a forked child of the pool's process"
        if threading.get_ident() == self._events.ident:
            return "a listener"
        if held_here(self.channel.mutex) or self.caller_state.in_use_here():
            return "a signal handler that has interrupted the pool itself"
        return None

    def refuse_to_deadlock(self) -> None:
        if place := self.cannot_wait_here():
            raise RuntimeError(f"cannot wait for jobs of pool {self.settings.name!r} in {place}")

    # Draining and closing.

    @contextlib.contextmanager
    def draining(self, view: JobOptions | None = None) -> Iterator[Callable[[float], bool]]:
        """Gives a function that feeds maps for about so many seconds, and says whether all jobs have ended.

        While this lasts, maps run past their readers, and this thread may submit although the pool is closing. With a
        `view`, only its jobs count, and those of the views derived from it.
        """
        drained: set[Map] = set()
        left: list[Job] = []

        def step(seconds: float) -> bool:
            for map in (maps := self._maps_of(view)):
                if map not in drained:
                    drained.add(map)
                    map.drains.append(step)
                    self.channel.wake()
                if map.source.is_due_here():
                    map.feed(seconds)
            if view is None:
                return self._scheduler.is_idle(in_callback=threading.get_ident() == self._callbacks.ident)
            while left and left[-1].status:
                left.pop()
            left[:] = left or self._jobs_of(view)
            return not (maps or left)

        self.lifecycle.insiders.append(me := threading.get_ident())
        try:
            yield step
        finally:
            self.lifecycle.insiders.remove(me)
            for map in drained:
                map.drains = [drain for drain in map.drains if drain is not step]
        self.note_wait()

    def drain(self, timeout: float | None, view: JobOptions | None = None) -> None:
        self.refuse_to_deadlock()
        if self._is_feeding():
            raise RuntimeError("cannot drain a pool from the input of one of its maps")
        for map in self._maps_of(view):
            if map.source.loop_thread == threading.get_ident():  # this wait keeps its input from coming
                map.cancel()
        with self.draining(view) as step:
            if not self.await_progress(lambda: step(0.02), timeout):
                raise StillRunning(f"pool {self.settings.name!r} has not drained within {timeout} s")

    def cancel_view(self, view: JobOptions) -> None:
        self.cancel_maps(view)
        for job in reversed(self._jobs_of(view)):
            if not isinstance(job, Batch):
                self.cancel(job)

    def advance(self, state: State, grace: float | None = None) -> None:
        """Begin to close, without waiting. It takes no lock, since the garbage collector may call it anywhere."""
        if not self.lifecycle.inherited:
            self.lifecycle.advance(state, grace)
            self.wake()

    def shutdown(self, *, wait: bool, cancel: bool) -> None:
        self.advance(State.STOPPING if cancel else State.DRAINING)
        if cancel and not self.cannot_wait_here():
            self.await_progress(lambda: self._scheduler.cancelled_all or self.closed, None)
        if wait and self.may_await_closing():
            try:
                self.drain(None)
            except Warning:  # of an edit that was found late, which a filter has made an exception
                self.await_closed(None)
                raise
            self.await_closed(None)

    def stop(self, grace: float) -> None:
        try:
            self.advance(State.STOPPING, grace)
            if self.may_await_closing(feeding=True):
                self.await_closed(None)
        except KeyboardInterrupt:  # a second Ctrl-C does not wait for critical sections
            self.advance(State.STOPPING, 0)
            self.await_closed(_KILL_WAIT)
            raise

    def leave(self, error: BaseException | None, *, close: bool = True) -> None:
        """The `with` block, or the program, is ending; because of `error`, if there is one."""
        settings = self.settings
        if isinstance(error, KeyboardInterrupt) or (settings.endless and close):
            return self.stop(settings.grace)
        try:
            if error is not None:
                self.cancel_maps()
            if close:
                self.shutdown(wait=True, cancel=False)
            elif not settings.endless:
                self.drain(None)
        except KeyboardInterrupt:
            self.stop(settings.grace)
            raise

    def may_await_closing(self, *, feeding: bool = False) -> bool:
        """A callback, listener or signal handler may close the pool, but the closing waits for it to return."""
        in_callback = threading.get_ident() == self._callbacks.ident
        return not (self.cannot_wait_here() or in_callback or (self._is_feeding() and not feeding))

    def await_closed(self, timeout: float | None) -> bool:
        return self.lifecycle.inherited or self.await_progress(lambda: self.closed, timeout)

    def stats(self) -> Stats:
        return self.channel.stats(self._scheduler.retried, self._scheduler.workers.restarts)

    def _jobs_of(self, view: JobOptions) -> list[Job]:
        return [job for job in list(self.channel.jobs.values()) if job.options.derives_from(view)]

    def _maps_of(self, view: JobOptions | None) -> list[Map]:
        maps = list(self._scheduler.maps.values())
        return [map for map in maps if view is None or map.plan.options.derives_from(view)]

    def _is_feeding(self) -> bool:
        return any(map.source.feeder == threading.get_ident() for map in self._maps_of(None))

    def _tell_watchers(self) -> None:
        for tell in list(self.watchers):
            tell(None)

    # What depends on where jobs run.

    def start(self) -> bool:
        """Start the workers, unless that has been done or the pool is closing. Returns whether this call did."""
        return False

    def restart(self) -> None:
        """Drain, and have new workers made from the program as it is then."""
        self.lifecycle.refuse_if_closed()
        self.drain(None)

    def wake(self) -> None:
        """Have the scheduler take a step."""
        raise NotImplementedError

    def work_here(self) -> bool:
        """Take one step in this thread, if no other would. Returns whether there was one."""
        return False

    def workers(self) -> list[WorkerInfo]:
        return []

    def stack(self, index: int) -> str:
        """The Python stack of that worker now."""
        return ""

    def end_workers(self, signum: int) -> None:
        """Send every worker that signal, and close."""
        self.advance(State.STOPPING, 0)

    def disown(self) -> None:
        """Called in a forked child."""
        self.lifecycle.advance(State.CLOSED)
        self.channel.disown()


def _new_pace(name: str, code: int) -> Pace:
    return Pace()


def _apply(fn: Any, *args: Any) -> Any:
    return fn(*args)
