"""The template: one single-threaded process that forks every worker, reaps it, and cleans up after the caller.

It keeps an idle copy of itself, the spare, which takes over if it is killed. Only a copy can: a new fork of the caller
would not have the state that waiting jobs were promised.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import multiprocessing
import multiprocessing.popen_fork  # or each template would import it before its first worker
import os
import select
import signal
import socket
import sys
import time
import traceback
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess
from typing import NoReturn

from .._channel.scoreboard import any_running
from .._state.following import baseline
from . import inheritance, loop, measuring, process, stacks, threads, tree
from .oom_guard import OomGuard
from .pausing import Pause
from .plan import (
    BUSY,
    BUSY_EVERY,
    CLOSING,
    EXITED,
    NEWS,
    NOT_FORKED,
    PAUSED,
    REPLACED,
    REQUEST,
    RESUMED,
    SPAWNED,
    STACK_FILE,
    TOO_LARGE,
    Fresh,
    Plan,
    Setup,
    socket_of,
)

_FIRST_LOOK, _BUSY_LOOK, _IDLE_LOOK = 0.005, 0.05, 1.0  # seconds until a look at the caller and at memory


def run_fresh(fd: int) -> NoReturn:
    """The entry of a fresh interpreter."""
    link = Connection(fd)
    try:
        plan: Plan = link.recv()
    except EOFError:
        os._exit(1)
    assert isinstance(plan.setup, Fresh)
    sys.modules["__main__"].__package__ = plan.setup.package
    multiprocessing.current_process().authkey = plan.setup.authkey
    resource_tracker._resource_tracker._fd = plan.setup.tracker  # type: ignore[attr-defined]  # noqa: SLF001
    for each in fd, *plan.fds:
        if each >= 0:
            os.set_inheritable(each, False)
    run(plan, link)


def run(plan: Plan, link: Connection) -> NoReturn:
    """Never returns, for in a fork of the caller the rest of the stack is the caller's program."""
    try:
        process.become_template(f"mpqueue template ({plan.name})")
        kept = {link.fileno(), *plan.fds}
        if plan.forked:
            assert isinstance(plan.setup, Setup)
            kept.add(plan.forked.questions.fileno())
            inheritance.take_over(plan.forked, plan.setup, kept)
        gc.freeze()  # untouched pages stay shared with the workers
        inheritance.own_standard_streams()
        _Forker(plan, link).serve()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class _Forker:
    """The template's loop. `_engine` has the caller's handle on it."""

    def __init__(self, plan: Plan, link: Connection) -> None:
        self._plan, self._link = plan, link
        self._pid = os.getpid()
        self._generation = 0
        self._workers: dict[int, ForkProcess] = {}
        self._serials = itertools.count()
        self._helpers: list[int] = []
        """Children that are only to be reaped, such as those that answer questions."""
        self._spare: tuple[int, int] | None = None  # its pid, and a pipe whose closing wakes it
        self._pause: Pause | None = None
        self._look_at, self._busy_until = math.inf, 0.0
        self._limiter = threads.Limiter(plan.threads, plan.threads_are_explicit)
        self._signalled = os.pipe()
        os.set_blocking(self._signalled[1], False)
        signal.set_wakeup_fd(self._signalled[1], warn_on_full_buffer=False)
        signal.signal(stacks.FORCE, signal.SIG_IGN)  # until a new worker has its handler
        multiprocessing.current_process().daemon = False  # or it could have no children

    def serve(self) -> None:
        poller, forked = select.poll(), self._plan.forked
        for fd in self._link.fileno(), self._signalled[0], *([forked.questions.fileno()] if forked else ()):
            poller.register(fd, select.POLLIN)
        # The link closes with the caller, unless a child of the caller holds it too: hence the second test.
        with contextlib.suppress(EOFError, ConnectionError):
            while self._caller_lives():
                # One at a time, since a spare takes over inside this loop.
                for fd, _ in poller.poll(self._keep_watch() * 1000)[:1]:
                    if fd == self._signalled[0]:
                        os.read(fd, 4096)
                        self._reap()
                    elif forked and fd == forked.questions.fileno():
                        self._helpers += baseline.answer(forked.questions, self._plan.inherited)
                    else:
                        self._take_requests()
        self._kill_all()

    def _caller_lives(self) -> bool:
        return tree.exists(self._plan.caller) if self._generation else os.getppid() == self._plan.caller

    def _keep_watch(self) -> float:
        """Returns the seconds until the next look is due."""
        if not (self._workers or self._pause):
            return _IDLE_LOOK
        now = time.monotonic()
        if now >= self._look_at:
            self._follow_caller()
            # A caller that holds the GIL for long, or is stopped, cannot say that it is busy.
            busy = (
                self._pause
                or now < self._busy_until
                or any_running(self._plan.fds.segment, self._plan.layout)
            )
            due = math.inf if self._pause or not busy else self._oom_guard.check(self._pids(), now)
            self._look_at = now + min(due, _BUSY_LOOK if busy else _IDLE_LOOK)
        return max(0, self._look_at - time.monotonic())

    @functools.cached_property
    def _oom_guard(self) -> OomGuard:
        """It is made at the first look, so as not to delay the first workers."""
        return OomGuard(functools.partial(self._tell, TOO_LARGE))

    def _follow_caller(self) -> None:
        if tree.state_of(self._plan.caller) == "T":
            if self._pause is None:
                self._tell(PAUSED, 0, time.monotonic_ns())
                self._pause = Pause()
            self._pause.include(self._pids().values())
        elif self._pause:
            self._pause.end()
            self._pause = None
            self._tell(RESUMED, 0, time.monotonic_ns())

    def _pids(self) -> dict[int, int]:
        return {index: worker.pid for index, worker in self._workers.items() if worker.pid}

    def _take_requests(self) -> None:
        if not (data := os.read(self._link.fileno(), REQUEST.size << 12)):
            raise EOFError
        now = time.monotonic()
        self._look_at, self._busy_until = min(self._look_at, now + _FIRST_LOOK), now + 2 * BUSY_EVERY
        messages = list(REQUEST.iter_unpack(data))
        requests = [each for each in messages if each not in (BUSY, CLOSING)]
        for number, (template, index) in enumerate(requests, 1):
            if number == min(2, len(requests)):  # while the first worker gets ready
                self._keep_spare()
            if template == self._pid:
                self._spawn(index)
                os.sched_yield()  # a worker that shares this core gets to its first job sooner
        if CLOSING in messages:
            self._end_spare()

    def _tell(self, kind: int, index: int, number: int) -> None:
        os.write(self._link.fileno(), NEWS.pack(kind, index, number))

    def _spawn(self, index: int) -> None:
        serial = self._generation << 32 | next(self._serials)
        name = f"{self._plan.name}-worker-{index}"
        stack_file = stacks.open_file()
        worker = ForkProcess(target=self._become_worker, args=(index, serial, stack_file), name=name)
        try:
            worker.start()
        except OSError as error:
            self._tell(NOT_FORKED, index, error.errno or 0)
        else:
            self._workers[index] = worker
            if stack_file is not None:
                with socket_of(self._link) as link:
                    socket.send_fds(link, [NEWS.pack(STACK_FILE, index, 0)], [stack_file])
            self._tell(SPAWNED, index, worker.pid or 0)
        if stack_file is not None:
            os.close(stack_file)

    def _become_worker(self, index: int, serial: int, stack_file: int | None) -> None:
        signal.set_wakeup_fd(-1)
        self._link.close()
        if self._plan.forked:
            self._plan.forked.questions.close()
        for fd in *self._signalled, *(self._spare or ())[1:]:
            os.close(fd)
        with measuring.measured(self._plan.coverage):
            loop.main(self._plan, index, serial, self._pid, self._limiter, stack_file)

    def _keep_spare(self) -> None:
        """In the spare, this returns once it has become the template, and has a spare of its own."""
        while self._spare is None:
            try:
                asleep, alarm = os.pipe()
                pid = os.fork()
            except OSError:  # the workers need the last descriptors and processes more
                return
            os.close(asleep if pid else alarm)
            if pid:
                self._spare = pid, alarm
            else:
                self._take_over(asleep)

    def _end_spare(self) -> None:
        if self._spare:
            (pid, alarm), self._spare = self._spare, None
            tree.send(pid, signal.SIGKILL)
            os.close(alarm)
            self._helpers.append(pid)

    def _take_over(self, asleep: int) -> None:
        os.read(asleep, 1)
        os.close(asleep)
        while os.getppid() == self._pid:  # its workers are killed as its children get a new parent
            time.sleep(0.001)
        self._pid, self._workers, self._helpers, self._pause = os.getpid(), {}, [], None
        self._generation += 1
        signal.set_wakeup_fd(self._signalled[1], warn_on_full_buffer=False)  # asyncio unsets it in a fork
        self._tell(REPLACED, 0, self._pid)

    def _reap(self) -> None:
        self._helpers = [pid for pid in self._helpers if not os.waitpid(pid, os.WNOHANG)[0]]
        for index, worker in list(self._workers.items()):
            if (code := worker.exitcode) is not None:
                if code and worker.pid:
                    tree.kill_group(worker.pid)
                del self._workers[index]
                worker.close()
                self._tell(EXITED, index, code)
        if self._spare and os.waitpid(self._spare[0], os.WNOHANG)[0]:
            os.close(self._spare[1])
            self._spare = None
            self._keep_spare()

    def _kill_all(self) -> None:
        self._end_spare()
        strays = tree.descendants(self._pid) if self._workers else []
        for pid in self._helpers:
            tree.send(pid, signal.SIGKILL)
        for worker in self._workers.values():
            worker.kill()
            assert worker.pid
            tree.kill_group(worker.pid)
        tree.kill_each(strays)
        for worker in self._workers.values():
            worker.join()
        for pid in self._helpers:
            os.waitpid(pid, 0)
