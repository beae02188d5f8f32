"""The policies that have a say in the caller: validators, events, retries and the breaker.

A job under any of them has a `Story`. The end of each of its attempts is reviewed on the courier's thread,
which tells the listeners before the future is done.
"""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._codec.exceptions import add_note
from .._codec.values import Detached, size_of
from .._policy.breaker import Verdict
from .._policy.redaction import digest
from ..errors import CircuitOpen, JobKilled
from ..events import Event, Kind, log_event, logger, notify
from ..validators import JobInfo
from .fault import Fault
from .future import FAILED, SUCCEEDED, Future

if TYPE_CHECKING:
    from .ledger import Ledger

_SECOND = 1_000_000_000


class Story:
    """What is known of a job over all its attempts. Times are by `time.monotonic_ns`."""

    __slots__ = (
        "args", "attempt", "ended", "error", "kwargs", "name", "nbytes", "probe", "shown_id", "start_told", "started",
        "told", "worker",
    )  # fmt: skip

    def __init__(self, shown_id: Any, name: str, args: Any, kwargs: Mapping[str, Any], told: bool) -> None:
        self.shown_id, self.name, self.args, self.kwargs = shown_id, name, args, kwargs
        self.told = told
        """Whether anyone listens to the events of a job that goes well."""
        self.attempt = 1
        self.nbytes = 1
        """Of the result."""
        self.error: BaseException | None = None
        """Of the attempt before this one."""
        self.probe = False
        self.started = self.ended = 0
        self.start_told = 0
        """The last attempt whose start the listeners know of."""
        self.worker: int | None = None


class Review:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._settings = ledger.settings
        self._breaker = ledger.settings.breaker
        self._clocks_read, self._wall_offset = -(1 << 62), 0.0
        self._passed: list[tuple[Future[Any], Any]] = []
        self._chance = random.Random().random  # jitter must not move the user's own random stream

    def open(self, job: Future[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], nbytes: int) -> Story:
        """Raises what a validator raises."""
        settings, job_id, name = self._settings, job.id, job._name
        if settings.validators:
            info = JobInfo(job_id, name, job._terms.queue, 1, args, kwargs, nbytes)
            for validator in settings.validators:
                validator(info)
        if callable(job._terms.id) and not settings.shows_ids:
            job_id = digest(job_id)
        told = bool(settings.listeners) or logger.isEnabledFor(logging.DEBUG)
        return Story(job_id, name, *settings.redact(args, kwargs), told)

    def announce(self, kind: Kind, job: Future[Any]) -> None:
        """Queue an event for the listeners."""
        if job._story and job._story.told:
            self._ledger.courier.post(self._tell_of, kind, job, time.monotonic_ns())

    def note_start(self, job: Future[Any], worker: int, when: int) -> None:
        """For a job that is still running. The start of a short one is told with its end."""
        if (story := job._story) and not story.started:
            story.worker, story.started = worker, when
            self._ledger.courier.post(self._tell_start, job, story)

    def announce_worker(self, kind: Kind, index: int, error: BaseException | None = None) -> None:
        if self._settings.listeners or logger.isEnabledFor(logging.INFO):
            event = Event(
                kind, None, self._settings.name, (), {}, None, None, index, time.time(), None, error
            )
            self._ledger.courier.post(self._tell, event)

    # These two are called under the ledger's mutex.

    def admits(self, job: Future[Any], *, starting: bool) -> bool:
        """Ask the breaker, and fail the job if it says no. Only a job that is `starting` can be the probe."""
        if self._breaker is None or job._story is None:
            return True
        story = job._story
        verdict = (self._breaker.admit if starting else self._breaker.verdict)(story.name, time.monotonic())
        story.probe = starting and verdict is Verdict.PROBE
        if verdict is Verdict.REFUSE:
            why = f"{self._breaker.failures} jobs of that name failed in a row"
            refusal = CircuitOpen(f"{job._label()} was not run: {why}")
            refusal.__cause__ = story.error
            self._ledger.finish(job, Fault.of(refusal), ran=False)
        return verdict is not Verdict.REFUSE

    def forget(self, story: Story) -> None:
        """The attempt ended in a way that says nothing of the job's health."""
        if story.probe and self._breaker:
            story.probe = False
            self._breaker.abandon(story.name, time.monotonic())

    def conclude(self, job: Future[Any], outcome: Detached | Fault, ran: bool) -> None:
        """Retry the job, or settle it. Runs on the courier's thread."""
        ledger, story = self._ledger, job._story
        assert story
        self._tell_start(job, story)
        value = error = None
        if not isinstance(outcome, Fault):
            story.nbytes = size_of(outcome)
            try:
                value = ledger.codec.unpack(outcome)
            except BaseException as trouble:
                outcome = Fault.unloadable(story.name, trouble)
        if isinstance(outcome, Fault):
            error = outcome.peek()
        if self._breaker:
            with ledger.mutex:
                if ran and not isinstance(error, JobKilled):
                    self._breaker.record(story.name, error is None, time.monotonic(), probe=story.probe)
                    story.probe = False
                self.forget(story)
        when, retry = story.ended or time.monotonic_ns(), job._terms.retry
        if error is None:
            if story.told:
                self._tell_of("succeeded", job, when)
            if not self._passed:
                ledger.courier.post(self._settle_passed)
            self._passed.append((job, value))
        elif ran and retry.allows(error, story.attempt) and not (job._doom or ledger.cancelling):
            self._tell_of("retrying", job, when, error)
            story.error = error
            ledger.retry(job, retry.delay(story.attempt, self._chance()))
        else:
            if retry.retries and ran:
                attempts = f"{story.attempt} attempt{'s' * (story.attempt > 1)}"
                add_note(error, f"{job._label()} failed after {attempts}")
            self._tell_of("failed", job, when, error)
            with ledger.mutex:
                ledger.settle(job, FAILED, outcome)

    def _settle_passed(self) -> None:
        """All in one hold of the mutex: taking turns at it with a submitting thread doubles a job's cost."""
        passed, self._passed = self._passed, []
        with self._ledger.mutex:
            for job, value in passed:
                self._ledger.settle(job, SUCCEEDED, value)

    def _tell_start(self, job: Future[Any], story: Story) -> None:
        if story.told and story.started and story.start_told < story.attempt:
            story.start_told = story.attempt
            self._tell_of("started", job, story.started)

    def _tell_of(self, kind: Kind, job: Future[Any], when: int, error: BaseException | None = None) -> None:
        story = job._story
        assert story
        if not -_SECOND < when - self._clocks_read < _SECOND:  # the wall clock can be set
            self._clocks_read = time.monotonic_ns()
            self._wall_offset = time.time() - self._clocks_read / 1e9
        worker = None if kind == "submitted" else story.worker
        duration = (when - story.started) / 1e9 if worker is not None and kind != "started" else None
        self._tell(tuple.__new__(Event, (  # in half the time of `Event(...)`
            kind, story.shown_id, story.name, story.args, story.kwargs,
            job._terms.queue, story.attempt, worker, when / 1e9 + self._wall_offset, duration, error,
        )))  # fmt: skip

    def _tell(self, event: Event) -> None:
        if logger.isEnabledFor(logging.INFO):
            notable = event.kind == "retrying" or (event.kind == "worker_exited" and event.error)
            log_event(self._settings.name, event, logging.INFO if notable else logging.DEBUG)
        notify(self._settings.listeners, event)
