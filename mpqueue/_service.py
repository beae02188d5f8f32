"""Long-lived workers that poll something. Each is one endless job on a `Pool` of its own size."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ._policy import checks
from ._pool import lifetime
from ._pool.courier import OwnThread
from ._pool.cpus import usable_cpus
from ._pool.dispatch import Dispatcher
from ._pool.future import Future
from ._pool.pool import Pool
from ._pool.records import WorkerInfo
from ._worker import context
from .errors import JobKilled
from .events import logger

Self = TypeVar("Self", bound="Service")

_POLL = 0.02
_UNCLAIMED = 0.5
_WAITING = "waiting to start"
_POOL_SETTINGS = {
    *("mp_context", "initializer", "initargs", "name", "max_memory", "threads_per_worker"),
    *("middleware", "on_event", "redact", "trace"),
}


class _Rehearsal(Pool):
    """Checks a pool's settings, and starts nothing."""

    def _start(self, *args: Any) -> None:
        pass


class ServiceWorker:
    """What a service's function is given."""

    def __init__(self, index: int) -> None:
        self.index = index

    @property
    def stopping(self) -> bool:
        return context.stopping()

    def sleep(self, seconds: float) -> None:
        """Sleep, but no longer than until a stop; also inside a critical section."""
        deadline = time.monotonic() + seconds
        while not self.stopping and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL) if context.in_critical_section() else min(left, 3600))

    def set_status(self, text: str) -> None:
        """Say what the worker is doing, for `Service.workers()`."""
        if job := context.current_job():
            job.set_status(text)


class Service:
    """Keeps `fn(worker)` running in each of `max_workers` processes. The `with` block starts and stops it.

    A function that returns is called again after `interval`; one that raises or crashes, after `restart_delay`.
    Other keywords go to `Pool`.
    """

    def __init__(
        self,
        fn: Callable[[ServiceWorker], object],
        max_workers: int | None = None,
        *,
        grace: float = 60,
        initial_delay: float = 0,
        stagger: float = 0,
        interval: float = 0,
        restart_delay: float = 5,
        **pool_settings: Any,
    ) -> None:
        self._fn = checks.function("fn", fn)
        if inspect.iscoroutinefunction(fn):
            raise TypeError(f"fn must be a plain function, which may call asyncio.run(), got {fn!r}")
        self._size = usable_cpus() if max_workers is None else checks.count("max_workers", max_workers)
        self._grace = checks.seconds("grace", grace)
        self._initial_delay = checks.seconds("initial_delay", initial_delay)
        self._stagger = checks.seconds("stagger", stagger)
        self._interval = checks.seconds("interval", interval)
        self._restart_delay = checks.seconds("restart_delay", restart_delay)
        if unknown := pool_settings.keys() - _POOL_SETTINGS:
            raise TypeError(
                f"Service passes only {sorted(_POOL_SETTINGS)} on to its Pool, got {sorted(unknown)}"
            )
        self._pool_settings = pool_settings
        _Rehearsal(self._size, **pool_settings)
        self._pool: Pool | None = None
        self._failure: BaseException | None = None
        self._jobs: dict[int, Future[None]] = {}
        self._claimed = False
        """Whether the program is waiting for the service's end, or has stopped it."""

    def __enter__(self: Self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._pool is not None and not self._pool._ledger.closing:
            raise RuntimeError("the service is running already")
        self.stop()
        self._pool = pool = Pool(self._size, grace=self._grace, **self._pool_settings)
        pool._ledger.endless = pool._ledger.may_wait_for_ever = True
        self._failure, self._jobs = None, {}
        self._claimed = False
        _running.add(self)
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _sigterm.enter_context(_handling([signal.SIGTERM], _on_sigterm))
        for index in range(self._size):
            self._launch(pool, index, self._initial_delay + index * self._stagger)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until SIGINT, SIGTERM or `stop()` has stopped the service. Returns False if the time is up first.

        A second signal does not wait for critical sections. Raises what made the service unable to run.
        """
        if self._pool is None:
            raise RuntimeError("the service has not been started")
        ledger = self._pool._ledger
        self._claimed = True

        def on_signal(signum: int, frame: object) -> None:
            lifetime.begin_stop(ledger, self._grace if ledger.stop_at is None else 0)

        with _handling([signal.SIGINT, signal.SIGTERM], on_signal):
            ledger.await_closed(timeout)
        if not ledger.is_closed():
            self._claimed = False
            return False
        self.stop()
        if self._failure:
            raise self._failure
        return True

    def stop(self, grace: float | None = None) -> None:
        """Interrupt the workers, give their critical sections `grace` seconds, and wait for their end."""
        self._claimed = True
        if self._pool is not None:
            self._pool.stop(grace)
        _running.discard(self)
        if not _running and threading.current_thread() is threading.main_thread():
            _sigterm.close()

    def workers(self) -> list[WorkerInfo]:
        """As `Pool.workers()`, but `running` means inside a critical section."""
        if self._pool is None:
            return [WorkerInfo(index, None, "stopped", "", None, 0, 0, 0.0) for index in range(self._size)]
        ledger = self._pool._ledger
        assert isinstance(ledger, Dispatcher)
        seats = self._pool.workers()
        indexes = {job.id: index for index, job in self._jobs.copy().items()}
        serving = {indexes[seat.job_id]: seat for seat in seats if seat.job_id in indexes}
        spare = (seat for seat in seats if all(seat is not each for each in serving.values()))
        found = []
        for index in range(self._size):
            seat = serving.get(index) or next(spare)
            state: Any = "stopped" if seat.state == "stopped" else "starting"
            if index in serving and seat.status != _WAITING:
                state = "running" if ledger.in_critical_section(seat.index) else "idle"
            found.append(dataclasses.replace(seat, index=index, state=state))
        return found

    def _launch(self, pool: Pool, index: int, delay: float) -> None:
        with contextlib.suppress(RuntimeError):  # it is stopping
            self._jobs[index] = job = pool.submit(
                _serve, self._fn, index, time.monotonic() + delay, self._interval
            )
            # A restart gets the decimal context and NumPy modes of the thread that started the service.
            starter = contextvars.copy_context()
            job.add_done_callback(lambda ended: starter.run(self._on_end, pool, index, ended))

    def _on_end(self, pool: Pool, index: int, job: Future[None]) -> None:
        error = None if job.cancelled() else job.exception()
        if error is None or isinstance(error, JobKilled):
            return
        if pool._ledger.closing:
            logger.error("%s: worker %d failed while stopping", pool.name, index, exc_info=error)
        elif job._doom or pool._ledger.broken:  # it cannot be pickled, or no worker can start
            logger.error("%s cannot run, and stops", pool.name, exc_info=error)
            self._failure = error
            lifetime.begin_stop(pool._ledger, self._grace)
        else:
            logger.error(
                "%s: worker %d failed, and restarts in %g s",
                pool.name,
                index,
                self._restart_delay,
                exc_info=error,
            )
            self._launch(pool, index, self._restart_delay)


_running: set[Service] = set()
_sigterm = contextlib.ExitStack()


def _on_sigterm(signum: int, frame: object) -> None:
    """Outside `wait`, SIGTERM still ends the program, but only after every service's critical sections."""
    pools = [(service, service._pool) for service in _running if service._pool]
    if all(pool._ledger.is_closed() for _, pool in pools):
        signal.signal(signum, signal.SIG_DFL)
        os.kill(os.getpid(), signum)
    for service, pool in pools:
        lifetime.begin_stop(pool._ledger, service._grace)
    OwnThread("mpqueue-sigterm", partial(_terminate_unless_claimed, pools)).start()


def _terminate_unless_claimed(pools: list[tuple[Service, Pool]]) -> None:
    for _, pool in pools:
        pool.stop()
    time.sleep(_UNCLAIMED)  # the program may have been just about to call `wait`
    if not any(service._claimed for service, _ in pools):
        os.kill(os.getpid(), signal.SIGTERM)


os.register_at_fork(after_in_child=_running.clear)


def _serve(fn: Callable[[ServiceWorker], object], index: int, start_at: float, interval: float) -> None:
    worker = ServiceWorker(index)
    if start_at > time.monotonic():
        worker.set_status(_WAITING)
        worker.sleep(max(0, start_at - time.monotonic()))
        worker.set_status("")
    while not worker.stopping:
        fn(worker)
        worker.sleep(interval)


@contextlib.contextmanager
def _handling(signums: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can have handlers. One that the program has set meanwhile is left alone."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {signum: signal.signal(signum, handler) for signum in signums if in_main}
    try:
        yield
    finally:
        for signum, previous in before.items():
            if signal.getsignal(signum) == handler:
                signal.signal(signum, signal.SIG_DFL if previous is None else previous)
