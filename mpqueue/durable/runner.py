"""The runner's life: it starts a pool, keeps its lease, rides out the store's outages, and stops in order."""

from __future__ import annotations

import atexit
import contextvars
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from .._pool.courier import OwnThread
from .._pool.pool import Pool
from ..errors import JobFailed, StoreError
from ..events import logger
from .execution import install
from .liveness import About, Peers
from .settings import Settings
from .shift import Shift
from .store import DIED, WAITING, Store, Survey
from .work import Attempt, Work

_TEND = 0.5
"""Seconds between renewals of the lease and looks for dead runners."""
_BUSY_LOOK = 0.025
"""Seconds between looks at the store while some workers have jobs and others have none."""
_IDLE_LOOK = 0.25
"""The longest wait on the store, which a stop cannot cut short."""
_RECONNECT = 0.1
_LAST_TRY = 5.0
"""Seconds for which a runner that is stopping tries to reach its store."""
_ECHO = 0.05
"""A signal this soon after the first is the same request: `timeout` signals its child and then the group."""


class Runner:
    """Used once: `run` in this thread, or `start` in another."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        work: Work,
        max_workers: int | None = None,
        *,
        until_empty: bool = False,
        max_attempts: float = math.inf,
    ) -> None:
        self._store = store
        self._settings = settings
        self._work = work
        self._max_workers = max_workers
        self._until_empty = until_empty
        self._max_attempts = max_attempts
        self._pid = os.getpid()
        self._id = f"{socket.gethostname()}:{self._pid}:{os.urandom(4).hex()}"
        # Released to wake the loop. An `Event` could deadlock in a signal handler, and before Python 3.13 a
        # `SimpleQueue` may wait for ever when its timeout is short.
        self._asleep = threading.Lock()
        self._shift = Shift(store, self._id, settings, work, self._wake)
        self._peers = Peers(self._id)
        self._announced = threading.Event()
        """Set after the first try to take the lease."""
        self._over = threading.Event()
        self._thread: threading.Thread | None = None
        self._stop_at = math.inf
        self._next_tend = 0.0
        self._busy_at = time.monotonic()
        self._token: object = None
        self._empty_since: float | None = None
        self._out_since: float | None = None
        self._about = ""
        self._leased = False
        self._restarts = -1
        self._signalled_at = math.inf
        self.signal: int | None = None
        self.locked_by: bytes | None = None
        """The cause, if a lock on the store ended a run `until_empty`."""
        self.error: BaseException | None = None
        """What ended a runner in the background."""

    @property
    def active(self) -> bool:
        return not self._over.is_set() and os.getpid() == self._pid

    @property
    def attempts(self) -> int:
        """How many attempts have run to their end."""
        return self._shift.attempts

    def run(self) -> None:
        self._thread = threading.current_thread()
        with self._signals():
            self._open()
            self._serve()

    def start(self) -> None:
        self._open()
        atexit.register(self.stop)
        # In a copy of this context, jobs get this thread's decimal context and NumPy modes.
        OwnThread(
            "mpqueue-runner", partial(contextvars.copy_context().run, self._serve_in_background)
        ).start()
        self._announced.wait()  # so that `health()` counts it

    def stop(self, grace: float | None = None) -> None:
        """Wait for the end too, unless a listener is calling."""
        self._ask_to_stop(self._settings.grace if grace is None else grace)
        caller = threading.current_thread()
        if self.active and caller is not self._thread and not isinstance(caller, OwnThread):
            try:
                self._over.wait()
            except KeyboardInterrupt:
                self.stop(0)
                raise

    def interrupt(self) -> None:
        """Stop with no grace, other than for critical sections."""
        self._ask_to_stop(self._settings.grace)
        self._shift.pool.stop()
        self.stop()

    def _ask_to_stop(self, grace: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + grace)
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # released already
            self._asleep.release()

    @contextmanager
    def _signals(self) -> Iterator[None]:
        def handle(number: int, frame: object) -> None:
            now = time.monotonic()
            self.signal = self.signal or number
            self._signalled_at = min(self._signalled_at, now)
            self._ask_to_stop(0 if now - self._signalled_at > _ECHO else self._settings.grace)

        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        earlier = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _open(self) -> None:
        shift = self._shift
        try:
            pool = Pool(
                self._max_workers,
                initializer=install,
                initargs=(
                    {name: handler.call for name, handler in shift.inherited.items()},
                    self._work.prepare,
                ),
                grace=self._settings.grace,
                on_event=shift.on_pool_event if shift.reporter.wants("started") else None,
                redact=lambda args, kwargs: (args[:1], {}),  # a job's `seq`, by which the shift knows it
            )
            pool.start()
        except BaseException:
            self._over.set()
            raise
        pool._ledger.endless = True  # more jobs keep coming, so the program's end must not wait for a drain
        shift.begin(pool, pool._max_workers)

    def _serve_in_background(self) -> None:
        try:
            self._serve()
        except BaseException:
            logger.exception("%s: the runner has stopped", self._store)
        finally:
            atexit.unregister(self.stop)

    def _serve(self) -> None:
        with ExitStack() as ending:
            ending.callback(self._announced.set)
            ending.callback(self._over.set)
            ending.callback(self._leave)
            ending.enter_context(self._heartbeat())
            ending.callback(self._shift.pool.stop, 0)
            try:
                while self._turn():
                    pass
            except BaseException as error:
                self.error = error
                raise

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Keep the lease while the loop is held up, as by a slow listener or a full pipe."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self._settings.lease / 3):
                if self._leased:
                    with suppress(StoreError):  # the loop reports it
                        self._store.renew(self._id, self._about, self._settings.lease)

        thread = OwnThread("mpqueue-lease", beat)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _turn(self) -> bool:
        """Do what there is to do and wait for more. `False` at the end."""
        shift = self._shift
        if self._stop_at < math.inf:
            if not shift.stopping:
                shift.stopping = True
                shift.give_back()
                self._work.stopping(len(shift.held))
            if time.monotonic() >= self._stop_at:
                shift.pool.stop(0)  # the jobs that this ends go back, and their attempt is not counted
        shift.give_back_stale()
        shift.collect()
        if shift.breakdown:
            raise shift.breakdown
        if (self._work.broken or shift.interrupting) and not shift.stopping:
            self._ask_to_stop(self._settings.grace)
        try:
            if (pause := self._exchange()) is None:
                return False
            if self._out_since is not None:
                self._out_since = None
                logger.warning("%s: the store answers again", self._store)
            self._wait(pause)
        except StoreError as error:
            if self._stop_at < math.inf and shift.settled:
                self._leased = False  # or leaving would wait for the store once more
                return False
            self._ride_out(error)
        return True

    def _exchange(self) -> float | None:
        """Bring the store up to date and take new jobs. Return how long to wait, or `None` at the end."""
        shift = self._shift
        shift.record()
        if time.monotonic() >= self._next_tend:
            self._tend()
        if self._stop_at < math.inf:
            return None if shift.settled else _TEND
        if shift.attempts >= self._max_attempts:
            return None
        survey = self._store.survey()
        if survey.due_in is not None and survey.due_in <= 0:
            self._store.tick()
            survey = self._store.survey()
        waiting, running = self._count_own(survey)
        self._work.surveyed(waiting + running)
        if survey.lock is None:
            shift.claim(survey, self._max_attempts - shift.attempts)
        if self._until_empty and shift.settled:
            if waiting and survey.lock is not None:
                self.locked_by = survey.lock
                return None
            if not waiting and (not running or self._others_have_the_rest()):
                return None
        if waiting:
            self._empty_since = None
        return _TEND if survey.due_in is None else survey.due_in

    def _count_own(self, survey: Survey) -> tuple[int, int]:
        names, waiting, running = self._work.handlers(), 0, 0
        for (state, queue, name), n in survey.counts.items():
            if name in names and self._shift.claimer.serves(queue):
                waiting += n * (state in WAITING)
                running += n * (state == "running")
        return waiting, running

    def _others_have_the_rest(self) -> bool:
        """Jobs that run elsewhere are left to their runners, once each of them has shown that it is alive."""
        self._empty_since = self._empty_since or time.monotonic()
        return self._peers.all_renewed_since(self._empty_since)

    def _tend(self) -> None:
        pool = self._shift.pool
        if (restarts := pool.stats().restarts) != self._restarts:
            pids = [worker.pid for worker in pool.workers()]
            self._restarts = restarts if all(pids) else -1
            self._about = str(About.of_this_process(filter(None, pids)))
        self._shift.reconcile(self._store.renew(self._id, self._about, self._settings.lease))
        self._leased = True
        self._announced.set()
        self._shift.record()
        for runner in self._peers.dead(self._store.leases()):
            logger.info("%s: runner %s is dead, so its jobs run again", self._store, runner)
            for record in self._store.get(sorted(self._store.dismiss(runner))).values():
                self._shift.reporter.job("failed", record, error=JobFailed(DIED))
                if record.name in self._work.handlers():
                    self._work.recorded(record, "fail", Attempt(None, JobFailed(DIED), DIED))
        self._next_tend = time.monotonic() + _TEND

    def _wait(self, pause: float) -> None:
        shift, now = self._shift, time.monotonic()
        pause = max(0.0, min(pause, self._next_tend - now, self._stop_at - now))
        if shift.held:
            self._busy_at = now
        if shift.needs_attention():
            pause = 0
        elif not shift.held and self._asleep.locked():
            # A stop is likeliest just after the last job, as at the end of a map, so the waits start short.
            self._token = self._store.wait(self._token, min(pause, _IDLE_LOOK, now - self._busy_at + 0.001))
            return
        elif not shift.full:
            pause = min(pause, _BUSY_LOOK)
        self._asleep.acquire(timeout=pause)

    def _ride_out(self, error: StoreError) -> None:
        self._announced.set()
        if self._until_empty and not self._leased:
            raise error  # someone is waiting for the end, and this store has never worked
        now = time.monotonic()
        if self._out_since is None:
            self._out_since = now
            logger.warning("%s; trying again", error)
        only_notes_left = self._shift.stopping and not self._shift.held
        if only_notes_left and now > min(self._stop_at, self._out_since + _LAST_TRY):
            raise error
        self._next_tend = 0.0  # a claim may have gone through although its reply was lost
        self._asleep.acquire(timeout=_RECONNECT)

    def _leave(self) -> None:
        """If the store is out of reach, other runners will find this one dead, which comes to the same."""
        self._shift.collect()
        with suppress(StoreError):
            if self._leased and self._out_since is None:
                self._shift.reconcile(self._store.renew(self._id, self._about, self._settings.lease))
                self._shift.record()
                self._store.dismiss(self._id)
