"""Long-lived workers that poll something. Each is one endless job on a pool of the service's own."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import math
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ._codec.exceptions import RemoteTraceback
from ._codec.naming import name_of
from ._engine.callbacks import OwnThread
from ._engine.future import Future
from ._engine.lifecycle import State
from ._engine.process_engine import ProcessEngine
from ._engine.records import WorkerInfo
from ._policy import checks
from ._pool.pool import checked_index, settings_of
from ._worker import context
from ._worker.runner import Identity
from .errors import JobKilled
from .events import logger

Self = TypeVar("Self", bound="Service")

_POLL = 0.02
_UNAWAITED = 0.5
_WAITING = "waiting to start"
_POOL_SETTINGS = {
    *("mp_context", "initializer", "initargs", "name", "max_memory", "threads_per_worker"),
    *("middleware", "on_event", "redact", "trace"),
}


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
        self._initial_delay = checks.seconds("initial_delay", initial_delay)
        self._stagger = checks.seconds("stagger", stagger)
        self._interval = checks.seconds("interval", interval)
        self._restart_delay = checks.seconds("restart_delay", restart_delay)
        if unknown := pool_settings.keys() - _POOL_SETTINGS:
            raise TypeError(
                f"Service passes only {sorted(_POOL_SETTINGS)} on to its Pool, got {sorted(unknown)}"
            )
        settings = settings_of(max_workers, grace=grace, **pool_settings)
        self._settings = settings._replace(follow=False, endless=True, may_wait_for_ever=True)
        self._run: _ServiceRun | None = None

    def __enter__(self: Self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._run and self._run.engine.lifecycle.state < State.DRAINING:
            raise RuntimeError("the service is running already")
        self.stop()
        self._run = run = _ServiceRun(ProcessEngine(self._settings))
        _running.add(run)
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _sigterm.enter_context(signals_handled([signal.SIGTERM], _on_sigterm))
        run.engine.start()
        for index in range(self._settings.workers):
            self._launch(run, index, self._initial_delay + index * self._stagger)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until SIGINT, SIGTERM or `stop()` has stopped the service. Returns False if the time is up first.

        A second signal does not wait for critical sections. Raises what made the service unable to run.
        """
        if (run := self._run) is None:
            raise RuntimeError("the service has not been started")
        engine, run.awaited = run.engine, True

        def on_signal(signum: int, frame: object) -> None:
            engine.advance(
                State.STOPPING, self._settings.grace if engine.lifecycle.stop_at == math.inf else 0
            )

        with signals_handled([signal.SIGINT, signal.SIGTERM], on_signal):
            run.awaited = engine.await_closed(timeout)
        if not run.awaited:
            return False
        self.stop()
        if run.failure is not None:
            raise run.failure
        return True

    def stop(self, grace: float | None = None) -> None:
        """Interrupt the workers, give their critical sections `grace` seconds, and wait for their end."""
        if run := self._run:
            run.awaited = True
            run.engine.stop(self._settings.grace if grace is None else checks.seconds("grace", grace))
            _running.discard(run)
        if not _running and threading.current_thread() is threading.main_thread():
            _sigterm.close()

    def workers(self) -> list[WorkerInfo]:
        """As `Pool.workers()`, but `running` means inside a critical section."""
        indexes = range(self._settings.workers)
        if (run := self._run) is None:
            return [WorkerInfo(index, None, "stopped", "", None, 0, 0, 0.0) for index in indexes]
        processes = run.engine.workers()
        owners = {job.id: index for index, job in run.jobs.copy().items()}
        serving = {owners[each.job_id]: each for each in processes if each.job_id in owners}
        spare = (each for each in processes if all(each is not other for other in serving.values()))
        found = []
        for index in indexes:
            process = serving.get(index) or next(spare)
            state: Any = "stopped" if process.state == "stopped" else "starting"
            if index in serving and process.status != _WAITING:
                state = "running" if run.engine.channel.in_critical_section(process.index) else "idle"
            found.append(dataclasses.replace(process, index=index, state=state))
        return found

    def stack(self, index: int) -> str:
        """As `Pool.stack()`, for the worker that has this index in `workers()`."""
        checked_index(index, self._settings)
        if (run := self._run) and (job := run.jobs.get(index)):
            for process in run.engine.workers():
                if process.job_id == job.id:
                    return run.engine.stack(process.index)
        return ""

    def _launch(self, run: _ServiceRun, index: int, delay: float) -> None:
        args = self._fn, index, time.monotonic() + delay, self._interval
        with contextlib.suppress(RuntimeError):  # it is stopping
            job = run.engine.submit(_serve, args, {}, run.engine.options, Identity(name=name_of(self._fn)))
            run.jobs[index] = job
            # A restart gets the decimal context and NumPy modes of the thread that started the service.
            starter = contextvars.copy_context()
            job.add_done_callback(lambda ended: starter.run(self._on_end, run, index, ended))

    def _on_end(self, run: _ServiceRun, index: int, job: Future[None]) -> None:
        error = None if job.cancelled() else job.exception()
        name, lifecycle = self._settings.name, run.engine.lifecycle
        unsent = isinstance(error, pickle.PicklingError) and not isinstance(error.__cause__, RemoteTraceback)
        if lifecycle.state >= State.DRAINING:
            if error is not None and not isinstance(error, JobKilled):
                logger.error("%s: worker %d failed while stopping", name, index, exc_info=error)
        elif unsent or lifecycle.broken:
            logger.error("%s cannot run, and stops", name, exc_info=error)
            run.failure = error
            run.engine.advance(State.STOPPING, self._settings.grace)
        else:
            if error is not None:  # or middleware has swallowed it
                delay = self._restart_delay
                logger.error("%s: worker %d failed, and restarts in %g s", name, index, delay, exc_info=error)
            self._launch(run, index, self._restart_delay)


class _ServiceRun:
    """A service from one start to its stop."""

    def __init__(self, engine: ProcessEngine) -> None:
        self.engine = engine
        self.jobs: dict[int, Future[None]] = {}
        self.failure: BaseException | None = None
        self.awaited = False
        """Whether the program is waiting for its end, or has stopped it."""


_running: set[_ServiceRun] = set()
_sigterm = contextlib.ExitStack()


def _on_sigterm(signum: int, frame: object) -> None:
    """Outside `wait`, SIGTERM still ends the program, but only after every service's critical sections."""
    runs = list(_running)
    if all(run.engine.closed for run in runs):
        signal.signal(signum, signal.SIG_DFL)
        os.kill(os.getpid(), signum)
    for run in runs:
        run.engine.advance(State.STOPPING, run.engine.settings.grace)
    OwnThread("mpqueue-sigterm", partial(_terminate_unless_awaited, runs)).start()


def _terminate_unless_awaited(runs: list[_ServiceRun]) -> None:
    for run in runs:
        run.engine.await_closed(None)
    time.sleep(_UNAWAITED)  # the program may have been just about to call `wait`
    if not any(run.awaited for run in runs):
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
def signals_handled(signums: list[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can have handlers. One that the program has set meanwhile is left alone."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {signum: signal.signal(signum, handler) for signum in signums if in_main}
    try:
        yield
    finally:
        for signum, previous in before.items():
            if signal.getsignal(signum) == handler:
                signal.signal(signum, signal.SIG_DFL if previous is None else previous)
