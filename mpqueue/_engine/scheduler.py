"""Decides what happens to jobs and to the pool. It alone changes policy state, and all that it does is `step`.

                 ┌────────────── retry ◀──────────────┐
    commands ─▶ place ─▶ channel ─▶ report ─▶ finish ─▶ review ─▶ decide ─▶ settle
    maps ───────┘        workers ─▶ exit ─────┘   └──── no policy has a say ──▶┘

It never runs users' code, which could hold up deadlines: `_review` and the other tasks that it posts run on the events
thread, and reach back only by queueing a command.
"""

from __future__ import annotations

import heapq
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._channel.layout import ERROR, START_FAILED
from .._channel.scoreboard import Row
from .._codec.caller import CallerCodec
from .._codec.exceptions import add_note
from .._policy.admission import Admission, Line
from .._policy.attempts import Attempts, Verdict
from ..errors import CircuitOpen, JobKilled
from ..events import Kind, logger
from .announcer import Announcer
from .callbacks import TaskThread
from .channel import Channel, Report
from .job import CANCELLED, ENDED, FAILED, HELD, IN_BACKLOG, PACKED, SUCCEEDED, Job
from .lifecycle import Lifecycle, State
from .maps.batch import Batch, Stretch
from .maps.map import Map
from .processes.workers import Broken, Exited, Notice, Started, WorkerEvent, Workers
from .settings import Settings
from .stored_error import StoredError

_PARK_AFTER = 1.0
_BUDGET_SECONDS = 1.0  # between two looks at the free memory, which are taken only while no job holds any
_WATCH_SECONDS = 0.25  # between two looks at the running items, for progress bars


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        codec: CallerCodec,
        lifecycle: Lifecycle,
        channel: Channel,
        announcer: Announcer,
        threads: tuple[TaskThread, TaskThread],
    ) -> None:
        self.workers = Workers()
        self.maps: dict[int, Map] = {}
        """By their tickets. Any thread may add one, under the channel's mutex."""
        self.retried = 0
        self.cancelled_all = False
        self._settings, self._codec, self._lifecycle, self._channel = settings, codec, lifecycle, channel
        self._announcer, (self.events, self.callbacks) = announcer, threads
        self._attempts = Attempts(settings.breaker)
        self._admission = Admission[Job](list(settings.queues.values()))
        self._budget_at = -math.inf
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._retries: list[tuple[float, int, Job, BaseException]] = []
        self._passed: deque[tuple[Job, Any, int]] = deque()
        self._broken: Broken | None = None
        self._logged_breakdown = self._woken = False
        self._busy_at = self._looked_at = self._look_at = self._watched_at = 0.0

    # Any thread may call these.

    def command(self, step: Callable[..., object], *args: Any) -> None:
        """Have a step taken on the scheduler's thread, the next time that it is awake."""
        self._commands.append((step, args))

    def take_over(self, job: Job) -> None:
        """For an accepted job that cannot simply be sent. Call it under the channel's mutex."""
        if job.attempt or self._settings.breaker:
            self._channel.attend(job)
            self.announce("submitted", job)
        if job.refusal is None and not (self._settings.breaker or job.options.limited):
            return self._channel.send(job)
        self.command(self.place, job)
        if not self._woken:
            self._woken = True
            self._channel.wake()

    def announce(self, kind: Kind, job: Job) -> None:
        if job.attempt:
            self.events.post(self._announcer.job, kind, job.attempt, time.monotonic_ns())

    def cancel(self, job: Job) -> bool:
        with self._channel.mutex:  # so that the pool cannot close between the job's end and its event
            if cancelled := self._channel.cancel(job):
                self.announce("cancelled", job)
        return cancelled

    def kill(self, job: Job) -> bool:
        with self._channel.mutex:
            if job.ticket not in self._channel.jobs:
                return False
            if job.refusal is None:
                job.refusal = JobKilled(f"{job.label} was killed")
                self._channel.attend(job)
                self._look_at = 0
        self._channel.wake()
        return True

    def is_idle(self, *, in_callback: bool = False) -> bool:
        with self._channel.mutex:
            calling_back = self.callbacks.tasks and not in_callback
            return not (self._channel.jobs or self.maps or self.events.tasks or calling_back)

    # The step.

    def step(self, now: float, *, news: bool, eager: bool) -> float:
        """Do what is due, and return the seconds until more is. `eager` says that someone waits for progress."""
        lifecycle, channel = self._lifecycle, self._channel
        state, self._woken = lifecycle.state, False
        for event in self.workers.events(news):
            self._on_worker(event)
        self._collect()
        while self._commands:
            step, args = self._commands.popleft()
            step(*args)
        if state >= State.STOPPING and not self.cancelled_all:
            self._cancel_all()
        self._release_retries(now)
        if now >= min(self._look_at, self._looked_at + channel.tick) or state >= State.DRAINING:
            self._supervise(now)
        for map in list(self.maps.values()):
            self._advance(map, now)
        if self._broken:
            self._fail_all(self._broken)
        self._flush(now)
        with channel.mutex:
            if closes := State.DRAINING <= state < State.CLOSED and self.is_idle():
                lifecycle.advance(State.CLOSED)
        if closes:
            self.workers.dismiss()
            self._look_at = 0  # a parked pool has no tick, and a worker that does not leave has to be killed
        sleep = channel.listen(eager or bool(self.maps) or state >= State.DRAINING)
        if self._commands or self._look_at == 0:
            return 0
        if state >= State.DRAINING or channel.jobs:  # a map that waits for its reader keeps nobody awake
            self._busy_at = now
        elif now - self._busy_at > _PARK_AFTER and self._park():
            # Nothing announces that another process has let go of shared memory.
            self._codec.arrays.heap.trim()
            return math.inf if self._codec.arrays.heap.is_empty() else _PARK_AFTER
        wake_at = min(
            self._look_at, self._looked_at + channel.tick, self._retries[0][0] if self._retries else math.inf
        )
        return min(sleep, max(0, wake_at - now))

    def break_down(self, broken: Broken) -> None:
        self._collect()
        self._broken = self._broken or broken
        self._lifecycle.advance(State.BROKEN)

    def give_up(self, explain: Callable[[str], BaseException]) -> None:
        """A step has been cut short. End all that anyone may be waiting for, with an error made from its label."""
        with self._channel.mutex:
            for job in list(self._channel.jobs.values()):
                error = explain(job.label)
                self._admission.release(job)
                if job.attempt:
                    self.events.post(self._announcer.job, "failed", job.attempt, time.monotonic_ns(), error)
                self._channel.settle(job, FAILED, StoredError.of(error, quiet=True))
        while self.maps:
            self.maps.popitem()[1].end()

    def awaits_retry(self) -> bool:
        return bool(self._retries)

    def _park(self) -> bool:
        """An idle pool gives its memory back, and takes no CPU."""
        was_awake = self._channel.tick < math.inf
        with self._channel.mutex:
            if (parked := self._channel.park()) and was_awake:
                self._codec.arena.trim_workers()  # under the mutex, since no job may start meanwhile
        if parked and was_awake:
            self.events.post(self._codec.trim)
        return parked

    # Sending.

    def place(self, job: Job, earlier: BaseException | None = None) -> None:
        """`earlier` is the error of the attempt before. For a job that is not attended, any thread may call this."""
        if job.refusal is not None:
            return self._finish(job, StoredError.of(job.refusal), ran=False)
        if self._attempts.verdict(job.name, time.monotonic()) is Verdict.REFUSE:
            return self._refuse(job, earlier)
        try:
            if not job.status and (job.number > 1 or not job.record):
                job.encode(self._codec)
        except Exception as error:  # there is no room for it, or an ID cannot be pickled
            return self._finish(job, StoredError.of(error), ran=False)
        if job.options.limited:
            self._await_admission(job)
        else:
            self._channel.send(job)

    def _await_admission(self, job: Job) -> None:
        options, admission, now = job.options, self._admission, time.monotonic()
        if options.memory is not None and not admission.memory and now - self._budget_at > _BUDGET_SECONDS:
            from .memory import free_memory

            admission.budget, self._budget_at = self._settings.memory_budget or free_memory(), now
        with self._channel.mutex:
            if self._channel.set_aside(job):
                job.sinks += () if self._on_limited_end in job.sinks else (self._on_limited_end,)
                admission.add(job, Line(options.lane, options.caps, options.memory is not None), job.memory)

    def _on_limited_end(self, job: Job) -> None:
        """Any other end passes through `_finish`."""
        if job.status == CANCELLED:
            self.command(self._admission.release, job)
            self._channel.wake()

    def _flush(self, now: float) -> None:
        admitted = list(self._admission.admit(_is_set_aside))
        self.workers.tell_declared(self._admission.memory)
        attempts = self._attempts
        for job in admitted:
            if (home := self._admission.homes.get(job)) is None:
                self._channel.send(job)
            elif not self._settings.breaker or attempts.admit(job.name, job.ticket, now):
                self._channel.mail(job, home)
            else:
                self._refuse(job)
                self._look_at = 0
        for name, ticket in list(attempts.probes.items()):
            # The probe was cancelled, or its worker never came.
            if ticket not in self._channel.jobs and not self._commands:
                attempts.abandon(name, ticket)
        admit = (lambda job: attempts.admit(job.name, job.ticket, now)) if self._settings.breaker else None
        for job in self._channel.flush(admit):
            self._refuse(job)
            self._look_at = 0  # it may have made room for a job that waits for admission

    def _refuse(self, job: Job, earlier: BaseException | None = None) -> None:
        assert self._settings.breaker
        refusal = CircuitOpen(
            f"{job.label} was not run: {self._settings.breaker.failures} jobs of that name failed in a row"
        )
        refusal.__cause__ = earlier
        self._finish(job, StoredError.of(refusal), ran=False)

    def _release_retries(self, now: float) -> None:
        while self._retries and (self._retries[0][0] <= now or self._retries[0][2].status):
            _, _, job, earlier = heapq.heappop(self._retries)
            if not job.status and job.position == HELD:
                self.place(job, earlier)

    def _advance(self, map: Map, now: float) -> None:
        for batch in list(map.batcher.open.values()) if map.cancelled else ():
            if not self.cancel(batch) and map.killing:
                self.kill(batch)
        with self._channel.mutex:
            map.accept()
        map.send(1 if self._attempts.verdict(map.plan.name, now) is Verdict.PROBE else math.inf)
        map.refill_if_due()
        if map.unwanted and map.finished:
            self.events.post(map.abandon)
        map.end_if_done()

    # Hearing back.

    def _collect(self) -> None:
        ended: list[tuple[Job, Any]] = []
        for report in self._channel.collect():
            job = report.job
            if report.kind == START_FAILED:
                self.workers.start_errors[report.worker] = StoredError.packed(
                    self._codec, self._codec.detach(report.packet), None
                )
            elif job is None or job.position < 0:
                pass
            elif job.status:  # Ctrl-C may have kept the thread that polled from settling it to the end.
                with self._channel.mutex:
                    if job.ticket in self._channel.jobs:
                        self._channel.settle(job, job.status, None)
            elif isinstance(job, Batch) and report.kind != ERROR:
                self._take_items(job, report)
            else:
                job.attempt = job.attempt and job.attempt.ran(report.worker, (report.started, report.ended))
                ended.append((job, job.outcome_of(self._codec, report.kind == ERROR, report.packet)))
        # Once for all: to take turns at it with a submitting thread doubles a job's cost.
        with self._channel.mutex:
            for job, outcome in ended:
                self._finish(job, outcome)

    def _take_items(self, batch: Batch, report: Report) -> None:
        try:
            stretches, times = batch.stretches_in(self._codec, report.packet)
        except (MemoryError, OSError) as error:
            stretches, times = [Stretch(batch.weight, StoredError.unloadable(batch.name, error), 0)], None
        self._divide(batch, stretches, times, report.worker)

    def _divide(
        self, batch: Batch, stretches: Iterable[Stretch], times: Any, worker: int, keep: int = 0
    ) -> None:
        with self._channel.mutex:
            for part, outcome in self.maps[batch.plan.ticket].batcher.divide(
                batch, stretches, times, worker, keep
            ):
                self._finish(part, outcome)

    def _supervise(self, now: float) -> None:
        for row, job in self._channel.running():
            if isinstance(job, Batch) and job.weight > 1:
                self._divide_if_overrun(row, job)
            self._tell_start(row, job, now)
        if now - self._watched_at > _WATCH_SECONDS:
            self._watched_at = now
            self._show_running()
        self._looked_at, self._look_at = now, math.inf
        due = now + self.workers.supervise(self._channel.jobs, self._lifecycle.stop_at)
        self._look_at = min(self._look_at, due)  # another thread may have killed a job meanwhile

    def _divide_if_overrun(self, row: Row, batch: Batch) -> None:
        """Take the outcomes before the slow item, and give the items behind it to other workers."""
        with self._channel.mutex:  # so that no thread that polls settles the batch meanwhile
            if seen := self._channel.overrun(row, batch):
                (forms, tray, times), batch.pace.size = seen, 1
                self._divide(
                    batch, list(batch.stretches_on(self._codec, forms, tray)), times, row.index, keep=1
                )

    def _show_running(self) -> None:
        for map in list(self.maps.values()):
            if map.progress:
                own = [(row, map.batcher.open.get(job.ticket)) for row, job in self._channel.running()]
                self.events.post(map.progress.watch, dict(batch.item_at(row) for row, batch in own if batch))

    def _tell_start(self, row: Row, job: Job, now: float) -> None:
        """A short job's start is told with its end. This is for the others."""
        attempt, started = job.attempt, row.started
        if not attempt or attempt.start_told or started >= now * 1e9 or job.position < 0:
            return
        first = row.items == (job.done if isinstance(job, Batch) else 0)
        if first and self._channel.has_started(job) and row.ticket == job.ticket:
            job.attempt = attempt.ran(row.index, (started,))
            self.announce("started", job)
            job.attempt = job.attempt._replace(start_told=True)

    def _on_worker(self, event: WorkerEvent) -> None:
        if isinstance(event, Broken):
            return self.break_down(event)
        if isinstance(event, Notice):
            level, text, cause = event
            return self.events.post(
                lambda: logger.log(level, "%s", text, exc_info=cause.peek() if cause else None)
            )
        if isinstance(event, Exited):
            self._recover(event.row, event.explain)
        if self._announcer.wants(logging.INFO):
            kind, crash = (
                ("worker_started", None) if isinstance(event, Started) else ("worker_exited", event.crash)
            )
            self.events.post(self._announcer.worker, kind, event.row.index, time.time(), crash)

    def _recover(self, row: Row, explain: Callable[[Job], BaseException]) -> None:
        """Fail the job that died with the row's worker, if one did."""
        job = self._channel.vacate(row)
        position = job and job.position
        self._collect()
        if job is None or job.status or job.position != position:
            return
        if isinstance(job, Batch) and not job.plan.chunksize:
            forms, tray, times = row.outcomes(row.items)
            keep = int(row.items - job.done < job.weight)
            self._divide(job, list(job.stretches_on(self._codec, forms, tray)), times, row.index, keep)
            if not keep:
                return
        if attempt := job.attempt:
            job.attempt = attempt.ran(row.index, (min(row.started, time.monotonic_ns()),))
        self._finish(job, StoredError.of(explain(job)))

    # Ending.

    def _finish(self, job: Job, outcome: Any, *, ran: bool = True) -> None:
        """An attempt has ended, or will never start. The outcome is a `StoredError`, or what `job.load` takes."""
        channel = self._channel
        if job.options.limited:
            self._admission.release(job)
        with channel.mutex:
            if not channel.end_attempt(job):
                return
            if job.refusal is not None:
                outcome = StoredError.of(job.refusal)
            failed = isinstance(outcome, StoredError)
            to_keep = isinstance(job, Batch) and job.plan.keeper
            if job.attempt or self._settings.breaker or (job.options.retry.retries if failed else to_keep):
                self.events.post(self._review, job, outcome, ran)
            else:
                channel.settle(job, FAILED if failed else PACKED, outcome)

    def _review(self, job: Job, outcome: Any, ran: bool) -> None:
        """On the events thread: unpickle the outcome, which policies, listeners and checkpoints need to see."""
        if not isinstance(outcome, StoredError):
            try:
                value, errors = job.load(self._codec, outcome)
                if isinstance(job, Batch) and job.plan.keeper:
                    job.plan.keeper.keep(job.start, job.lookups, value.values, errors)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and self.events.ident is None:
                    raise  # an inline pool does this in the user's thread
                outcome = StoredError.unloadable(job.name, error)
            else:
                return self._pass(
                    job, value, {at: error.peek() for at, error in errors.items()} if errors else {}
                )
        self.command(self._decide, job, outcome, outcome.peek(), ran)
        self._channel.wake()

    def _pass(self, job: Job, value: Any, unloadable: dict[int, BaseException]) -> None:
        if self._settings.breaker:
            self.command(
                self._attempts.conclude, job.name, job.ticket, None, job.number, job.options.retry, 0
            )
        if job.attempt:
            self._announcer.job("succeeded", job.attempt, time.monotonic_ns(), None, unloadable)
        self._passed.append((job, value, len(unloadable)))
        # Several threads may run an inline pool's tasks at once, so there it cannot count on an earlier one.
        if len(self._passed) == 1 or self.events.ident is None:
            self.events.post(self._settle_passed)

    def _settle_passed(self) -> None:
        """All in one hold of the mutex, as in `_collect`."""
        with self._channel.mutex:
            self._settle_each_passed()

    def _settle_each_passed(self) -> None:
        while self._passed:
            job, value, failures = self._passed.popleft()
            self._channel.settle(job, SUCCEEDED, value)
            if failures:
                self._channel.recount_as_failed(failures)

    def _decide(self, job: Job, stored: StoredError, error: BaseException, ran: bool) -> None:
        now, retry, kind, delay = time.monotonic(), job.options.retry, "failed", 0.0
        if ran:
            was = self._attempts.verdict(job.name, now)
            kind, delay = self._attempts.conclude(job.name, job.ticket, error, job.number, retry, now)
            if was is not Verdict.REFUSE and self._attempts.verdict(job.name, now) is Verdict.REFUSE:
                for other in self._channel.backlog():
                    if other.name == job.name:
                        self._refuse(other)
        if kind == "failed" or job.refusal is not None or self._lifecycle.state >= State.STOPPING:
            return self.events.post(self._fail, job, stored, ran)
        with self._channel.mutex:  # so that whoever learns of the retry can cancel it
            job.number += 1
            if attempt := job.attempt:
                self.events.post(self._announcer.job, kind, attempt, time.monotonic_ns(), error)
                job.attempt = attempt._replace(number=job.number, worker=None, times=(), start_told=False)
            self.retried += job.weight
            self._channel.hold(job)
        heapq.heappush(self._retries, (now + delay, job.ticket, job, error))

    def _fail(self, job: Job, stored: StoredError, ran: bool) -> None:
        """On the events thread, so that listeners hear of it before the future is done."""
        if job.options.retry.retries and ran:
            add_note(stored.peek(), f"{job.label} failed after {job.number} attempt{'s' * (job.number > 1)}")
        if job.attempt:
            self._announcer.job("failed", job.attempt, time.monotonic_ns(), stored.peek())
        with self._channel.mutex:
            self._channel.settle(job, FAILED, stored)

    def _cancel_all(self) -> None:
        for map in list(self.maps.values()):
            map.cancelled = True
        for job in list(self._channel.jobs.values()):
            self.cancel(job)
        self.cancelled_all = True

    def _fail_all(self, broken: Broken) -> None:
        """Only the first of these errors is logged if nobody looks."""
        for job in [job for job in list(self._channel.jobs.values()) if job.position != ENDED]:
            quiet, self._logged_breakdown = self._logged_breakdown, True
            self._finish(job, StoredError(partial(broken.error, job.label), quiet=quiet), ran=False)
            self._look_at = 0


def _is_set_aside(job: Job) -> bool:
    return not job.status and job.position == IN_BACKLOG
