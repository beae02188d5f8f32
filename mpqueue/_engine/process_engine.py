"""The engine whose jobs run in worker processes. It starts and ends the pool's processes and threads."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import select
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial

from .._channel import messages
from .._codec.exceptions import add_note
from .._mutex import Mutex, held_here
from .._policy.brief import brief
from .._state.caller import CallerState
from .._state.scope import Scope
from .._worker import context, locks
from . import exits
from .callbacks import OwnThread
from .engine import Engine
from .lifecycle import State
from .processes import output
from .processes.launch import Launcher, ThreadAwake
from .processes.pauses import Pauses
from .processes.template import Template
from .processes.watchdog import Watchdog
from .processes.workers import PROCESS_LIMITS, Broken, Processes
from .records import WorkerInfo
from .ring_channel import RingChannel, open_ring
from .settings import Settings
from .stored_error import StoredError
from .wakeup import Wakeup


class ProcessEngine(Engine):
    channel: RingChannel

    def __init__(self, settings: Settings) -> None:
        with exits.signals_held(), contextlib.ExitStack() as undo:
            self._ring = ring = open_ring(settings)
            undo.callback(ring.fds.close)
            undo.callback(ring.close)
            caller_state = CallerState(
                (ring.fds.arena, ring.fds.spill), settings.workers, follows=settings.follow
            )
            super().__init__(settings, caller_state, partial(RingChannel, ring))
            self._processes: Processes | None = None
            self._launcher = Launcher(settings, caller_state, ring.layout, ring.fds)
            self._restart_for: str | None = None
            """The label of the variable for which the workers were last replaced."""
            self._pauses = Pauses()
            self._thread: OwnThread | None = None
            self._reader: OwnThread | None = None
            self._starting, self._starter = Mutex(), 0
            exits.register(self)
            undo.pop_all()

    def start(self) -> bool:
        if self.lifecycle.started:
            return False
        try:
            with self._starting:
                if not self._starter:
                    with self._launching():
                        if self.lifecycle.state is State.NEW:  # which a signal handler can no longer close
                            self._launch()
                            return True
        finally:
            self.wake()
        return False

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        """Use it under `_starting`."""
        with exits.signals_held():
            try:
                self._starter = threading.get_ident()
                yield
            except (BlockingIOError, RuntimeError) as error:
                if isinstance(error, BlockingIOError) or "start new thread" in str(error):
                    add_note(error, f"The pool could not start. {PROCESS_LIMITS}")
                raise
            finally:
                self._starter = 0

    def _launch(self) -> None:
        if context.state.loading and context.state.ring is not None:
            raise RuntimeError(
                "a module uses a Pool when it is imported, and a worker has to import it, which would never end. "
                "Use the Pool in a function, or under `if __name__ == '__main__':`"
            )
        settings, ring, insiders = self.settings, self._ring, self.lifecycle.insiders
        with contextlib.ExitStack() as undo:

            def take(template: Template) -> None:
                undo.callback(self.lifecycle.advance, State.STOPPING)  # its workers may have touched the ring
                undo.callback(template.end)
                watchdog = Watchdog(settings.max_memory, self.channel.running_item, self._pauses)
                made.append(Processes(settings, ring, template, watchdog, self._pauses))

            made: list[Processes] = []
            self._launcher.launch(take)
            deliver = partial(output.deliver_all, ring.fds.messages_read, ring.rows, self._warn)
            self._reader = reader = OwnThread(f"{settings.name}-output", deliver)
            reader.start()
            undo.callback(reader.join)
            undo.callback(messages.end, ring.fds.messages_write)
            for thread, name in (self._events, "events"), (self._callbacks, "callbacks"):
                thread.start(f"{settings.name}-{name}", self._on_idle)
                undo.callback(thread.stop)
                insiders.append(thread.ident or 0)
            scheduler = OwnThread(f"{settings.name}-scheduler", partial(self._run, made[0], reader))
            scheduler.start()
            self._processes, self._thread, self.caller_state.restarter = made[0], scheduler, self
            self.lifecycle.advance(State.OPEN)
            undo.pop_all()

    # Restarts. The ring and the scheduler stay, and jobs wait in the ring for the new workers.

    def restart(self) -> None:
        if self.start():
            return
        while True:
            super().restart()
            with self.caller_state.mutex, self._starting, self._launching():
                if self.lifecycle.broken:
                    raise RuntimeError(
                        f"pool {self.settings.name!r} is broken, and cannot restart; make a new one"
                    )
                if not self.channel.jobs:  # or another thread has submitted meanwhile
                    self._restart_for = None
                    return self._launcher.launch(self._hand_over)

    def why_not_restart(self, scope: Scope | None) -> str | None:
        if self.settings.setup.initializer:
            return "it has an initializer"
        if self.lifecycle.broken or self.lifecycle.state >= State.STOPPING or self._starter:
            return "it was starting or stopping"
        if held_here(self.channel.mutex) or self.channel.is_waking_here():
            return "a signal handler had interrupted it"
        return self._why_busy(scope) or self._launcher.why_not_fork_again()

    def try_restart(self, label: str) -> str | None:
        if self._restart_for:
            first_job = max(row.first_job for row in self._ring.rows) / 1e9
            self.caller_state.pacer.charge(self._restart_for, first_job, elsewhere=True)
        self._restart_for = None
        try:
            with self._starting, self._launching():
                locks.await_imports()
                self._launcher.fork(self._hand_over)
        except (ThreadAwake, OSError) as error:
            return str(error)
        self._restart_for = label
        return None

    def _hand_over(self, template: Template) -> None:
        assert self._processes
        with self.channel.mutex:
            if is_open := self.lifecycle.state < State.CLOSED:
                self._processes.successors.append(template)
                self._ring.retire_workers(self._launcher.generation)
        self.wake() if is_open else template.end()

    # The scheduler's thread.

    def _run(self, processes: Processes, reader: OwnThread) -> None:
        self._scheduler.workers = processes
        self.lifecycle.insiders.append(threading.get_ident())  # it adds what signal handlers have submitted
        try:
            self._serve(processes)
        except BaseException as error:  # a fault of mpqueue's own, or no memory: never a hang
            processes.abandon()
            self.lifecycle.advance(State.STOPPING)
            self._scheduler.give_up(Broken("the pool's scheduler failed", None, StoredError.of(error)).error)
            raise
        finally:
            self.lifecycle.advance(State.CLOSED)
            try:
                processes.end_templates()
                messages.end(self._ring.fds.messages_write)
                reader.join()
                for task in self.on_close:
                    self._events.post(task)
                self._events.stop()
                self._callbacks.stop()
            finally:
                self._release()

    def _serve(self, processes: Processes) -> None:
        bell, link, link_fd = self._ring.fds.bell_read, None, -1
        timeout = 0.0
        while not (self.lifecycle.state is State.CLOSED and processes.are_gone()):
            if link is not processes.template.link or (link_fd >= 0 and processes.template.link.closed):
                link, poller = processes.template.link, select.poll()
                link_fd = -1 if link.closed else link.fileno()
                for fd in {bell, link_fd} - {-1}:
                    poller.register(fd, select.POLLIN)
            ready = dict(poller.poll(None if timeout == math.inf else timeout * 1000))
            if bell in ready:
                os.read(bell, 1 << 16)
            timeout = self._scheduler.step(time.monotonic(), news=link_fd in ready, eager=bool(self.watchers))
            self._events.wake()
            self._callbacks.wake()
            self._tell_watchers()

    def _on_idle(self) -> None:
        self._callbacks.wake()
        if self.watchers or self._scheduler.maps or not self.lifecycle.accepting:
            self.channel.wake()

    def _warn(self, subject: str, text: str) -> None:
        self.caller_state.warn(subject, text)
        self.caller_state.issue_warnings()

    def _release(self) -> None:
        try:
            self.caller_state.close()
            self.caller_state.trim()  # shared arrays may keep the arena's files alive
            self.caller_state.arena.trim_workers()
        finally:
            self.channel.close()
            self.closed = True
            self._tell_watchers()

    def wake(self) -> None:
        if (
            not self.lifecycle.started
            and not self.lifecycle.accepting
            and self._starting.acquire(blocking=False)
        ):
            try:  # there is no scheduler to close it
                if not (self.lifecycle.started or self._starter or self.lifecycle.state is State.CLOSED):
                    self.lifecycle.advance(State.CLOSED)
                    for task in self.on_close:
                        task()
                    self._release()
            finally:
                self._starting.release()
        self.channel.wake()

    def cannot_wait_here(self) -> str | None:
        if held_here(self._starting) or self.channel.is_waking_here():
            return "a signal handler that has interrupted the pool itself"
        in_handler = threading.current_thread() is self._reader  # workers wait for it
        return "a handler of its workers' log records" if in_handler else super().cannot_wait_here()

    def await_closed(self, timeout: float | None) -> bool:
        # An interrupted `join` takes the thread for dead before Python 3.13, so it comes only after the wait.
        if (closed := super().await_closed(timeout)) and self._thread and not self.lifecycle.inherited:
            self._thread.join()
        return closed

    def workers(self) -> list[WorkerInfo]:
        self.start()
        indexes = range(self.settings.workers)
        if (processes := self._processes) is None:
            return [WorkerInfo(index, None, "stopped", "", None, 0, 0, 0.0) for index in indexes]
        measured = ((info, *processes.measure(info)) for info in self._describe(processes, indexes))
        return [dataclasses.replace(info, rss=rss, cpu_percent=cpu) for info, rss, cpu in measured]

    def pids(self) -> list[int | None]:
        """Those of `workers`, without the import of psutil that measuring them needs."""
        processes, indexes = self._processes, range(self.settings.workers)
        return [info.pid for info in self._describe(processes, indexes)] if processes else [None]

    def paused_since(self, moment: float) -> float:
        """The seconds for which the workers were stopped with the caller, as by Ctrl-Z."""
        # The scheduler was stopped too, perhaps within a step. It has read of the pause once the next one ends.
        for _ in range(2):
            self.watchers.append(step_ended := Wakeup())
            try:
                self.wake()
                step_ended.wait(0 if self.closed else 1)
            finally:
                self.watchers.remove(step_ended)
        return self._pauses.between(moment, time.monotonic())

    def _describe(self, processes: Processes, indexes: Iterable[int]) -> list[WorkerInfo]:
        if not self.cannot_wait_here():
            self.await_progress(processes.have_pids, 5)
        with self.channel.mutex:
            closed = self.channel.is_closed or self.lifecycle.inherited
            return [processes.describe(index, self.channel.jobs, closed=closed) for index in indexes]

    def stack(self, index: int) -> str:
        if (processes := self._processes) is None:
            return ""
        # The worker may go on to another job, which must not be named above this one's stack.
        for _ in range(3):
            [before] = self._describe(processes, [index])
            stack = processes.stack(index) if before.state in ("starting", "running") else ""
            if self._describe(processes, [index])[0].job_id == before.job_id:
                return f"{_headline(before)}\n{stack}".strip()
        return stack

    def end_workers(self, signum: int) -> None:
        self.shutdown(wait=False, cancel=True)
        if self._processes and not self.lifecycle.inherited:
            self._processes.end_all(signum)
            self.wake()

    def disown(self) -> None:
        super().disown()
        self._starting = Mutex()
        if self._processes:
            self._processes.disown()
        # The pool's own template needs the ring.
        self.channel.close(release=self._starter != threading.get_ident())


def _headline(worker: WorkerInfo) -> str:
    if worker.elapsed is None:
        return ""
    item = "" if worker.item is None else f", item {brief(worker.item)},"
    return f"job {worker.name!r} (id {worker.job_id!r}){item} has run for {worker.elapsed:.1f} s"
