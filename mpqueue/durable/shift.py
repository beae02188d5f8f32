"""A runner's jobs from claim to recorded outcome: what moves between its store and its pool.

    store ── claim ──▶ held ── submit ──▶ pool ── collect ──▶ outcome ── finish ──▶ store

Each call deals with all the jobs that are ready, so short jobs share their trips to the store.
"""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Collection
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from .._pool.future import Future
from .._pool.pool import Pool
from ..errors import JobKilled, JobTimeout, WorkerCrashed
from ..events import Event, Kind
from .claims import Claimer
from .execution import execute
from .reporter import Reporter
from .settings import Settings
from .store import Outcome, Record, Store, Survey
from .work import Attempt, Handler, Work

UNSTARTED = 0.1
"""Seconds after which a job that was claimed ahead and has not started goes back to the store."""


class _Claim:
    __slots__ = ("future", "handler", "record", "since", "watched", "worker")
    future: Future[tuple[Any, float]]

    def __init__(self, record: Record, handler: Handler, since: float) -> None:
        self.record = record
        self.handler = handler
        self.since = since
        self.watched = False
        self.worker: int | None = None


class _Ending(NamedTuple):
    outcome: Outcome
    claim: _Claim | None = None
    attempt: Attempt | None = None
    seconds: float | None = None


_jitter = random.SystemRandom()  # the functions of the module would disturb a stream that the user has seeded
_KINDS: dict[str, Kind] = {"done": "succeeded", "retry": "retrying", "fail": "failed"}


class Shift:
    pool: Pool

    def __init__(
        self, store: Store, runner: str, settings: Settings, work: Work, wake: Callable[[], object]
    ) -> None:
        self._store = store
        self._runner = runner
        self._settings = settings
        self._work = work
        self._wake = wake
        self.reporter = Reporter(str(store), settings)
        self.inherited = dict(work.handlers())
        self.held: dict[str, _Claim] = {}
        self._by_seq: dict[int, _Claim] = {}
        self._endings: list[_Ending] = []
        self.attempts = 0
        self.stopping = False
        self.breakdown: BaseException | None = None
        """Why the pool can run no job at all."""

    def begin(self, pool: Pool, workers: int) -> None:
        self.pool = pool
        self._workers = workers
        self._limited = cache(lambda time_limit: pool.options(time_limit=time_limit))
        self.claimer = Claimer(self._store, self._runner, self._settings, workers)

    @property
    def interrupting(self) -> bool:
        """Whether the pool has been stopped: by the runner, or by a Ctrl-C that ended the program."""
        return self.pool._ledger.cancelling

    @property
    def settled(self) -> bool:
        return not self.held and not self._endings

    @property
    def full(self) -> bool:
        """Whether only the end of a job can change anything: each worker has one, and none is ahead."""
        return len(self.held) == self._workers

    def claim(self, survey: Survey, most: float) -> None:
        handlers = self._work.handlers()
        for records in self.claimer.claim(survey, handlers, len(self.held), most):
            now = time.monotonic()
            for record in records:
                self._submit(_Claim(record, handlers[record.name], now))

    def _submit(self, claim: _Claim) -> None:
        record, handler = claim.record, claim.handler
        if record.id in self.held:  # taken from this runner and now claimed anew, before it had noticed
            self._abandon(self.held[record.id])
        late = None if self.inherited.get(record.name) is handler else handler.call
        self._by_seq[record.seq] = claim
        job = record.seq, record.id, record.name, record.queue, record.attempts, record.payload
        try:
            claim.future = self._limited(handler.time_limit).submit(execute, *job, late)
        except RuntimeError:
            if self.interrupting:
                return  # `reconcile` gives it back
            raise
        self.held[record.id] = claim
        self._work.claimed(record)

    def needs_attention(self) -> bool:
        """Say whether half of the work in hand is done; if not, ask to be woken when it is.

        Jobs start in order, so it is enough to watch one for each worker. A callback for every job would cost
        a fifth of the speed on short ones.
        """
        half = max(0, len(self.held) - max(self._workers, self.claimer.capacity // 2))
        for claim in islice(self.held.values(), half, half + self._workers):
            if claim.future.done():
                return True
            if not claim.watched:
                claim.watched = True
                claim.future.add_done_callback(lambda future: self._wake())
        return False

    def on_pool_event(self, event: Event) -> None:
        """Runs in one of the pool's threads."""
        if event.kind.startswith("worker_"):
            self.reporter.send(event)
        elif event.kind == "started" and (claim := self._by_seq.get(event.args[0])):
            claim.worker = event.worker
            self.reporter.job("started", claim.record, worker=event.worker)

    def give_back_stale(self) -> None:
        """Let other runners have what was claimed ahead, if it has turned out to wait behind long jobs."""
        if len(self.held) > self._workers:
            stale, oldest = time.monotonic() - UNSTARTED, next(iter(self.held.values()))
            if oldest.since < stale and self.give_back(lambda claim: claim.since < stale):
                self.give_back()
                self.claimer.sizer.size = 1

    def give_back(self, chosen: Callable[[_Claim], bool] = lambda claim: True) -> bool:
        """Cancel jobs that have not started, the newest first so that none overtakes another."""
        cancelled = [
            claim.future.cancel()
            for claim in reversed(self.held.values())
            if chosen(claim) and not claim.future.done()
        ]
        return any(cancelled)

    def reconcile(self, stored: Collection[str]) -> None:
        """Agree with the store on which jobs this runner holds."""
        for claim in [claim for job_id, claim in self.held.items() if job_id not in stored]:
            self._abandon(claim)
        known = self.held.keys() | {ending.outcome.id for ending in self._endings}
        self._endings += [_Ending(Outcome(job_id, "todo")) for job_id in stored if job_id not in known]

    def _abandon(self, claim: _Claim) -> None:
        claim.future.kill()
        claim.future.add_done_callback(
            lambda future: future.cancelled() or future.exception()
        )  # or it is logged
        self._release(claim)
        self.claimer.ended(claim.record, None)
        self._work.dropped(claim.record)

    def _release(self, claim: _Claim) -> None:
        del self.held[claim.record.id]
        self._by_seq.pop(claim.record.seq, None)

    def collect(self) -> None:
        """Decide the outcome of each job that has ended."""
        measured, spent, failed = 0, 0.0, False
        for claim in [claim for claim in self.held.values() if claim.future.done()]:
            cancelled = claim.future.cancelled()
            error = None if cancelled else claim.future.exception()
            self._release(claim)
            attempt = None
            if not cancelled and (error is None or self._is_the_jobs_own(error)):
                value, seconds = (None, time.monotonic() - claim.since) if error else claim.future.result()
                attempt = self._work.conclude(claim.record, value, error)
            if attempt is None:
                self.claimer.ended(claim.record, None)
                self._work.dropped(claim.record)
                self._endings.append(_Ending(Outcome(claim.record.id, "todo")))
                continue
            measured += 1
            spent += seconds
            failed |= attempt.error is not None
            self.claimer.ended(claim.record, attempt.error is None)
            self._endings.append(_Ending(self._outcome(claim, attempt), claim, attempt, seconds))
        self.attempts += measured
        if failed and self._settings.breaker:  # work in hand would run although the circuit has opened
            self.claimer.sizer.size = 1
            self.give_back(lambda claim: self.claimer.refuses(claim.record))
        elif measured:
            self.claimer.sizer.observe(measured, spent)

    def _is_the_jobs_own(self, error: BaseException) -> bool:
        if isinstance(error, WorkerCrashed | JobTimeout):  # to the pool, every job is a call of `execute`
            error.args = (re.sub(r"^job 'execute' \(.*?\)", "the job", str(error)),)
        if isinstance(error, WorkerCrashed) and self.pool._ledger.broken:
            self.breakdown = error
            return False
        return not (isinstance(error, JobKilled) and self.interrupting)

    def _outcome(self, claim: _Claim, attempt: Attempt) -> Outcome:
        record, retry = claim.record, claim.handler.retry
        if attempt.error is None:
            return Outcome(record.id, "done", attempt.result, None, self._settings.keep)
        summary = (attempt.summary or str(attempt.error)).encode(errors="backslashreplace").decode()
        if attempt.hopeless or not retry.allows(attempt.error, record.failures + 1):
            return Outcome(record.id, "fail", attempt.result, summary)
        delay = retry.delay(record.failures + 1, _jitter.random())
        return Outcome(record.id, "retry", attempt.result, summary, delay)

    def record(self) -> None:
        """Write the outcomes. If the store fails, they are kept for the next call."""
        if not self._endings:
            return
        refused = self._store.finish(self._runner, [ending.outcome for ending in self._endings])
        endings, self._endings = self._endings, []
        wanted = {state: kind for state, kind in _KINDS.items() if self.reporter.wants(kind)}
        for outcome, claim, attempt, seconds in endings:
            if claim and outcome.id in refused:
                self._work.dropped(claim.record)
            elif claim and attempt:
                self._work.recorded(claim.record, outcome.state, attempt)
                if kind := wanted.get(outcome.state):
                    self.reporter.job(
                        kind, claim.record, worker=claim.worker, duration=seconds, error=attempt.error
                    )
