"""Moves a runner's jobs from its store to its workers, and their outcomes back.

    store ── claim ──▶ held ── submit ──▶ workers ── collect ──▶ outcome ── record ──▶ store

Each call deals with all the jobs that are ready, so short jobs share their trips to the store.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from ..._policy.attempts import Attempts, Decision
from ..._policy.retry import Retry
from ...errors import JobFailed, JobKilled, WorkerCrashed
from ..job_events import JobEvents
from ..settings import QueueSettings
from ..store import DIED, Outcome, Record, Store, Survey
from .claims import Claimer
from .work import AttemptResult, Work
from .workers import Crews, Submission

START_WITHIN = 0.1
"""Seconds after which a job that was claimed ahead and has not started goes back to the store."""

_NO_RETRY = Retry(0)
_STATES: dict[str, Literal["done", "retry", "fail"]] = {
    "succeeded": "done",
    "retrying": "retry",
    "failed": "fail",
}


class _Ended(NamedTuple):
    """An attempt whose outcome has yet to be recorded and reported."""

    record: Record
    worker: int | None
    attempt: AttemptResult
    decision: Decision
    seconds: float


class Dispatcher:
    """The owner of the jobs that one runner has claimed. Only the runner's loop calls it."""

    def __init__(
        self,
        store: Store,
        runner: str,
        settings: QueueSettings,
        work: Work,
        workers: Crews,
        events: JobEvents,
        wake: Callable[[], object],
    ) -> None:
        self._store = store
        self._runner = runner
        self._settings = settings
        self._work = work
        self._workers = workers
        self._events = events
        self._wake = wake
        self._attempts = Attempts(settings.breaker)
        self._claimer = Claimer(store, runner, settings.queues, workers.count, self._attempts, work.ahead)
        self._held: dict[str, Submission] = {}
        self._unrecorded: list[tuple[Outcome, _Ended | None]] = []
        self._withheld: dict[Record, _Ended] = {}
        """Attempts that may not be recorded until the work releases them."""
        self._watched: Collection[object] = ()
        """The futures of the jobs whose end wakes the runner."""
        self._lost: set[str] = set()
        """Jobs that were running when the pool broke. The end of the lease counts a death for each."""
        self.attempts_ended = 0
        self.breakdown: BaseException | None = None
        """Why the pool can run no job at all."""

    @property
    def held(self) -> int:
        """How many jobs are with the workers, whether they have started or not."""
        return len(self._held)

    @property
    def settled(self) -> bool:
        """Whether no job is held and every outcome is in the store, other than those that are withheld."""
        return not self._held and not self._unrecorded

    @property
    def full(self) -> bool:
        """Whether only the end of a job can change anything: each worker has one, and no other is held."""
        return len(self._held) == self._workers.count

    def claim(self, survey: Survey, most: float) -> None:
        """Claim jobs and submit them, until the runner holds enough or `most`."""
        handlers = self._work.handlers()
        for records in self._claimer.claim(survey, handlers, len(self._held), most):
            for record in records:
                if record.id in self._held:  # the store took it from this runner, which had not yet noticed
                    self._abandon(self._held[record.id])
            # A job that the workers refuse goes back to the store at the next `reconcile`.
            for submission in self._workers.submit(records, handlers):
                self._held[submission.record.id] = submission
                self._work.claimed(submission.record)

    def needs_attention(self) -> bool:
        """Say whether half of the held jobs have ended; if not, ask to be woken when they have.

        Jobs start in order, so it is enough to watch one for each worker. A callback for every job would cost
        a fifth of the speed on short ones.
        """
        workers = self._workers.count
        half = max(0, len(self._held) - max(workers, self._claimer.capacity // 2))
        chosen = list(islice(self._held.values(), half, half + workers))
        self._watched = {submission.future for submission in chosen}
        for submission in chosen:
            if submission.future.done():
                return True
            if not submission.has_callback:
                submission.has_callback = True
                submission.future.add_done_callback(self._wake_if_watched)
        return False

    def _wake_if_watched(self, future: object) -> None:
        """Runs in one of the pool's threads. Waking for a job that was watched earlier would double the trips."""
        if future in self._watched:
            self._wake()

    def give_back_stale(self) -> None:
        """Let other runners have the jobs that were claimed ahead, if they wait behind long ones."""
        if len(self._held) > self._workers.count:
            stale = time.monotonic() - START_WITHIN
            oldest = takewhile(lambda submission: submission.since < stale, self._held.values())
            # The newer ones go back too, or they would overtake these.
            if not all(each.future.running() or each.future.done() for each in oldest) and self.give_back():
                self._claimer.sizer.size = 1

    def give_back(self, chosen: Callable[[Submission], bool] = lambda submission: True) -> bool:
        """Cancel jobs that have not started, and say whether there were any.

        The newest is cancelled first, so that no job overtakes another.
        """
        cancelled = [
            submission.future.cancel()
            for submission in reversed(self._held.values())
            if chosen(submission) and not submission.future.done()
        ]
        return any(cancelled)

    def reconcile(self, stored: Collection[str]) -> None:
        """Stop the jobs that the store has taken from this runner, and give back those it never received."""
        for submission in [each for job_id, each in self._held.items() if job_id not in stored]:
            self._abandon(submission)
        known = self._held.keys() | self._lost | {outcome.id for outcome, _ in self._unrecorded}
        known.update(record.id for record in self._withheld)
        self._unrecorded += [(Outcome(job_id, "todo"), None) for job_id in stored if job_id not in known]

    def collect(self) -> None:
        """Decide the outcome of each job that has ended."""
        count, spent, failed, now = 0, 0.0, False, time.monotonic()
        # The newest is looked at first, so that a job which ends meanwhile is not collected after a later one.
        for submission in reversed([each for each in reversed(self._held.values()) if each.future.done()]):
            self._release(submission)
            if (ended := self._conclude(submission, now)) is not None:
                if attempt := self._work.decided(ended.record, _STATES[ended.decision.kind], ended.attempt):
                    self._queue_outcome(ended, attempt)
                else:
                    self._withheld[ended.record] = ended
                count += 1
                spent += ended.seconds
                failed |= ended.attempt.error is not None
            else:
                self._drop(submission.record)
                if submission.record.id not in self._lost:
                    self._unrecorded.append((Outcome(submission.record.id, "todo"), None))
        self.attempts_ended += count
        if failed and self._settings.breaker is not None:  # held jobs must not start once a circuit is open
            self._claimer.sizer.size = 1
            self.give_back(lambda submission: self._claimer.refuses(submission.record))
        elif count:
            self._claimer.sizer.observe(count, spent)

    def record(self) -> None:
        """Write the outcomes and report them. If the store fails, they are kept for the next call."""
        while True:
            for record, attempt in self._work.release():
                self._queue_outcome(self._withheld.pop(record), attempt)
            if not self._unrecorded:
                return
            self._write_outcomes()

    def _write_outcomes(self) -> None:
        refused = self._store.finish(self._runner, [outcome for outcome, _ in self._unrecorded])
        recorded, self._unrecorded = self._unrecorded, []
        for outcome, ended in recorded:
            if ended is None:
                continue
            record, worker, attempt, decision, seconds = ended
            if outcome.id in refused:
                self._work.dropped(record)
                continue
            self._work.recorded(record, outcome.state, attempt)
            self._events.send(decision.kind, record, worker=worker, duration=seconds, error=attempt.error)

    def dismiss(self, runner: str) -> None:
        """End a runner's lease, and report the jobs that this brings to their limit of deaths."""
        if failed := sorted(self._store.dismiss(runner)):
            for record in self._store.get(failed).values():
                self._events.send("failed", record, error=JobFailed(DIED))
                if record.name in self._work.handlers():
                    self._work.recorded(record, "fail", AttemptResult(None, JobFailed(DIED), DIED))

    def _conclude(self, submission: Submission, now: float) -> _Ended | None:
        """Return `None` unless the job's end counts as an attempt."""
        record, future = submission.record, submission.future
        if future.cancelled():
            return None
        error = submission.future.exception()
        if isinstance(error, JobKilled) and self._workers.stopping:
            return None
        if isinstance(error, WorkerCrashed) and self._workers.broken:
            self.breakdown = error
            if error.started:
                self._lost.add(record.id)
            return None
        value, seconds = future.result() if error is None else (None, now - submission.since)
        if (attempt := self._work.interpret(record, value, error)) is None:
            return None
        retry = submission.handler.retry if attempt.retryable else _NO_RETRY
        decision = self._attempts.conclude(
            record.name, record, attempt.error, record.failures + 1, retry, now
        )
        return _Ended(record, submission.worker, attempt, decision, seconds)

    def _queue_outcome(self, ended: _Ended, attempt: AttemptResult | None) -> None:
        """Have `record` write this attempt, or give the job back if there is none."""
        job_id, state = ended.record.id, _STATES[ended.decision.kind]
        if attempt is None:
            self._unrecorded.append((Outcome(job_id, "todo"), None))
            return
        if state == "done":
            outcome = Outcome(job_id, state, attempt.result, None, self._settings.keep, attempt.receipt)
        else:
            summary = (attempt.summary or str(attempt.error)).encode(errors="backslashreplace").decode()
            delay = ended.decision.delay if state == "retry" else None
            outcome = Outcome(job_id, state, attempt.result, summary, delay)
        self._unrecorded.append((outcome, ended))

    def _abandon(self, submission: Submission) -> None:
        submission.future.kill()
        # An error that nobody reads is logged, and this one is expected.
        submission.future.add_done_callback(lambda future: future.cancelled() or future.exception())
        self._release(submission)
        self._drop(submission.record)

    def _release(self, submission: Submission) -> None:
        del self._held[submission.record.id]
        self._workers.forget(submission)
        self._claimer.release(submission.record)

    def _drop(self, record: Record) -> None:
        self._attempts.abandon(record.name, record)
        self._work.dropped(record)
