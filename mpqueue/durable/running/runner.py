"""The runner's loop: it keeps the workers supplied, waits out the store's outages, and stops in order."""

from __future__ import annotations

import atexit
import contextvars
import math
import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..._engine.callbacks import OwnThread
from ..._service import signals_handled
from ...errors import StoreError
from ...events import logger
from ..job_events import JobEvents
from ..liveness import Peers, kill_paused_workers
from ..settings import QueueSettings
from ..store import Store
from .dispatcher import Dispatcher
from .lease import LeaseKeeper
from .work import Work
from .workers import Crews

_RENEW_INTERVAL = 0.5
"""Seconds between renewals of the lease. Each is followed by a check for dead runners."""
_BUSY_POLL = 0.025
"""Seconds between polls of the store while some workers have jobs and others have none."""
_IDLE_POLL = 0.25
"""The longest wait on the store, which a stop cannot cut short."""
_RECONNECT_INTERVAL = 0.1
_STOP_TIMEOUT = 5.0
"""Seconds for which a runner that is stopping tries to reach its store."""
_SAME_SIGNAL = 0.05
"""A signal this soon after the first is the same request: `timeout` signals its child and then the group."""


class QueueRunner:
    """Used once: `run` in this thread, or `start` in another."""

    def __init__(
        self,
        store: Store,
        settings: QueueSettings,
        work: Work,
        max_workers: int | None = None,
        *,
        until_empty: bool = False,
        max_attempts: float = math.inf,
        **pool_settings: Any,
    ) -> None:
        self._store = store
        self._settings = settings
        self._work = work
        self._until_empty = until_empty
        self._max_attempts = max_attempts
        events = JobEvents(str(store), settings)
        self.workers = Crews(max_workers, settings.grace, work, events, **pool_settings)
        self._lease = LeaseKeeper(store, settings.lease, self.workers)
        self._dispatcher = Dispatcher(
            store, self._lease.runner, settings, work, self.workers, events, self._wake
        )
        self._peers = Peers(self._lease.runner, settings.lease)
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._begun = False
        # Released to wake the loop. An `Event` could deadlock in a signal handler, and before Python 3.13 a
        # `SimpleQueue` may wait for ever when its timeout is short.
        self._asleep = threading.Lock()
        self._lease_tried = threading.Event()
        self._ended = threading.Event()
        self._stop_requests: list[tuple[float, float]] = []
        """The moment and the grace of each."""
        self._stopping = False
        """Whether the loop has acted on the first request."""
        self._signalled_at = math.inf
        self._renew_at = 0.0
        self._busy_at = time.monotonic()
        self._wait_token: object = None
        self._empty_since: float | None = None
        self._outage_since: float | None = None
        self.signal: int | None = None
        """The first signal that asked for a stop."""
        self.locked_by: bytes | None = None
        """The cause, if a lock on the store ended a run `until_empty`."""
        self.error: BaseException | None = None
        """What ended a runner in the background."""

    @property
    def active(self) -> bool:
        return not self._ended.is_set() and os.getpid() == self._pid

    @property
    def attempts(self) -> int:
        """How many attempts have run to their end."""
        return self._dispatcher.attempts_ended

    @property
    def overdue(self) -> bool:
        """Whether a stop has been requested and its grace is over."""
        return self._grace_left() <= 0

    def run(self) -> None:
        self._thread = threading.current_thread()
        with signals_handled([signal.SIGINT, signal.SIGTERM], self._on_signal):
            self._start_workers()
            self._serve()

    def start(self) -> None:
        """This does nothing if the runner has begun already."""
        if self._begun:
            return
        self._start_workers()
        atexit.register(self.stop)
        # In a copy of this context, jobs get this thread's decimal context and NumPy modes.
        OwnThread(
            "mpqueue-runner", partial(contextvars.copy_context().run, self._serve_in_background)
        ).start()
        self._lease_tried.wait()  # so that `health()` counts this runner as soon as `start` returns

    def stop(self, grace: float | None = None) -> None:
        """Request a stop and wait for it. A listener does not wait, because the stop waits for listeners."""
        self._request_stop(self._settings.grace if grace is None else grace)
        thread = threading.current_thread()
        if self.active and thread is not self._thread and not isinstance(thread, OwnThread):
            try:
                self._ended.wait()
            except KeyboardInterrupt:
                self.stop(0)
                raise

    def interrupt(self) -> None:
        """Stop with no grace, other than for critical sections."""
        self._request_stop(self._settings.grace)
        self.workers.stop()
        if self._begun:
            self.stop()

    def _request_stop(self, grace: float) -> None:
        self._stop_requests.append((time.monotonic(), grace))
        self._wake()

    def _grace_left(self) -> float:
        """Seconds until the first grace ends. Time in which the jobs were paused does not count."""
        least = math.inf
        for moment, grace in self._stop_requests:
            if (left := moment + grace - time.monotonic()) <= 0 < grace:
                left += self.workers.paused_since(moment)
            least = min(least, left)
        return least

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the lock has been released already
            self._asleep.release()

    def _on_signal(self, number: int, frame: object) -> None:
        """The first SIGINT or SIGTERM gives the grace, and a second one skips it."""
        now = time.monotonic()
        self.signal, self._signalled_at = self.signal or number, min(self._signalled_at, now)
        self._request_stop(0 if now - self._signalled_at > _SAME_SIGNAL else self._settings.grace)

    def _start_workers(self) -> None:
        self._begun = True
        try:
            self.workers.start()
        except BaseException:
            self._ended.set()
            self.workers.close()
            raise

    def _serve_in_background(self) -> None:
        try:
            self._serve()
        except BaseException:
            logger.exception("%s: the runner has stopped", self._store)
        finally:
            atexit.unregister(self.stop)

    def _serve(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._lease_tried.set)
            cleanup.callback(self._ended.set)
            cleanup.callback(self._end_lease)
            cleanup.enter_context(self._lease.heartbeat())
            cleanup.callback(self.workers.close)
            try:
                while self._step():
                    pass
            except BaseException as error:
                self.error = error
                raise

    def _step(self) -> bool:
        """Do what there is to do and wait for more. Return `False` when the runner is to end."""
        dispatcher = self._dispatcher
        if self._stop_requests:
            if not self._stopping:
                self._stopping = True
                dispatcher.give_back()
                self._work.stopping(dispatcher.held)
            if self.overdue:
                self.workers.stop(0)  # the jobs that this ends go back, and their attempt is not counted
        if 0 < self._renew_at < time.monotonic() - self._settings.lease:
            with suppress(StoreError):  # after a freeze, jobs that others have taken must not be reported
                self._renew_lease()
        dispatcher.give_back_stale()
        dispatcher.collect()
        if dispatcher.breakdown is not None:
            raise dispatcher.breakdown
        if (self._work.broken or self.workers.stopping) and not self._stopping:
            self._request_stop(self._settings.grace)
        elif self._work.halted and not self._stopping:
            self._request_stop(math.inf)
        try:
            if (pause := self._sync_with_store()) is None:
                return False
            if self._outage_since is not None:
                self._outage_since = None
                logger.warning("%s: the store answers again", self._store)
            self._wait(pause)
        except StoreError as error:
            if self._stop_requests and dispatcher.settled:
                self._outage_since = time.monotonic()  # spares `_end_lease` another wait for the store
                return False
            self._wait_for_store(error)
        return True

    def _sync_with_store(self) -> float | None:
        """Record outcomes and claim new jobs. Return how long to wait, or `None` when the runner is to end."""
        dispatcher = self._dispatcher
        dispatcher.record()
        if time.monotonic() >= self._renew_at:
            self._lease.update_processes()
            self._renew_lease()
            self._dismiss_dead_runners()
            self._renew_at = time.monotonic() + _RENEW_INTERVAL
        if self._stop_requests:
            return None if dispatcher.settled else _RENEW_INTERVAL
        if self.attempts >= self._max_attempts:
            return None
        survey = self._store.survey()
        if survey.due_in is not None and survey.due_in <= 0:
            self._store.tick()
            survey = self._store.survey()
        waiting, running = survey.runnable(self._work.handlers(), self._settings.queues)
        self._work.surveyed(waiting + running)
        if survey.lock is None:
            dispatcher.claim(survey, min(self._max_attempts - self.attempts, self._work.room))
        supply_in = self._work.supply(waiting)
        if self._until_empty and dispatcher.settled:
            if waiting and survey.lock is not None:
                self.locked_by = survey.lock
                return None
            if not waiting and supply_in is None and (not running or self._other_runners_are_alive()):
                return None
        if waiting:
            self._empty_since = None
        return min(pause for pause in (_RENEW_INTERVAL, survey.due_in, supply_in) if pause is not None)

    def _other_runners_are_alive(self) -> bool:
        """Whether each has renewed its lease since the queue ran empty, so that its jobs can be left to it."""
        self._empty_since = self._empty_since or time.monotonic()
        return self._peers.all_renewed_since(self._empty_since)

    def _renew_lease(self) -> None:
        self._dispatcher.reconcile(self._lease.renew())
        self._lease_tried.set()
        self._dispatcher.record()

    def _dismiss_dead_runners(self) -> None:
        for lease in self._peers.dead(self._store.leases(), time.monotonic()):
            logger.info("%s: runner %s is dead, so its jobs run again", self._store, lease.runner)
            kill_paused_workers(lease)
            self._dispatcher.dismiss(lease.runner)

    def _wait(self, pause: float) -> None:
        dispatcher, now = self._dispatcher, time.monotonic()
        pause = max(0.0, min(pause, self._renew_at - now, self._grace_left()))
        if dispatcher.held:
            self._busy_at = now
        if dispatcher.needs_attention():
            pause = 0
        elif not dispatcher.held and self._asleep.locked():
            # A stop is likeliest just after the last job, as at the end of a map, so the waits start short.
            pause = min(pause, _IDLE_POLL, now - self._busy_at + 0.001)
            self._wait_token = self._store.wait(self._wait_token, pause)
            return
        elif not dispatcher.full:
            pause = min(pause, _BUSY_POLL)
        self._asleep.acquire(timeout=pause)

    def _wait_for_store(self, error: StoreError) -> None:
        """Pause before the next try, or raise the error if there is to be none."""
        self._lease_tried.set()
        if self._until_empty and not self._lease.taken:
            raise error  # someone is waiting for the end, and this store has never worked
        now = time.monotonic()
        if self._outage_since is None:
            self._outage_since = now
            logger.warning("%s; trying again", error)
        only_outcomes_left = self._stopping and not self._dispatcher.held
        if only_outcomes_left and (self.overdue or now > self._outage_since + _STOP_TIMEOUT):
            raise error
        self._renew_at = 0.0  # the renewal finds any claim that went through although its reply was lost
        self._asleep.acquire(timeout=_RECONNECT_INTERVAL)

    def _end_lease(self) -> None:
        """If the store is out of reach, the lease is left for other runners, which will find this one dead."""
        self._dispatcher.collect()
        self._work.ending()
        if self._lease.taken and self._outage_since is None:
            with suppress(StoreError):
                self._renew_lease()
                self._dispatcher.dismiss(self._lease.runner)
