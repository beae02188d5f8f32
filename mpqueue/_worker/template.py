"""The template: one single-threaded process that forks every worker, reaps it, and cleans up after the caller."""

from __future__ import annotations

import contextlib
import gc
import itertools
import multiprocessing
import multiprocessing.popen_fork  # or each template would import it before its first worker
import os
import select
import signal
import sys
import traceback
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess
from typing import NoReturn

from .._state import baseline
from . import inheritance, loop, measuring, process, threads, tree
from .plan import EXITED, SPAWNED, UNBORN, Fresh, Plan, Setup

_CALLER_CHECK_MS = 1000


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
    resource_tracker._resource_tracker._fd = plan.setup.tracker  # type: ignore[attr-defined]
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
        inheritance.own_standard_streams(kept)
        _Template(plan, link).serve()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class _Template:
    def __init__(self, plan: Plan, link: Connection) -> None:
        self._plan, self._link = plan, link
        self._pid = os.getpid()
        self._workers: dict[int, ForkProcess] = {}
        self._serials = itertools.count()
        self._answering: list[int] = []
        self._limiter = threads.Limiter(plan.threads, plan.threads_are_explicit)
        self._signalled = os.pipe()
        os.set_blocking(self._signalled[1], False)
        signal.set_wakeup_fd(self._signalled[1], warn_on_full_buffer=False)
        multiprocessing.current_process().daemon = False  # or it could have no children

    def serve(self) -> None:
        poller = select.poll()
        for fd in self._link.fileno(), self._signalled[0]:
            poller.register(fd, select.POLLIN)
        if forked := self._plan.forked:
            poller.register(forked.questions, select.POLLIN)
        # The link closes with the caller, unless a child of the caller holds it too: hence the second test.
        with contextlib.suppress(EOFError, ConnectionError):
            while os.getppid() == self._plan.caller:
                for fd, _ in poller.poll(_CALLER_CHECK_MS):
                    if fd == self._signalled[0]:
                        os.read(fd, 4096)
                        self._reap()
                    elif forked and fd == forked.questions.fileno():
                        self._answering += baseline.answer(forked.questions, self._plan.inherited)
                    else:
                        for seat in self._link.recv():
                            self._spawn(seat)
                            os.sched_yield()  # a worker that shares this core gets to its first job sooner
        self._kill_all()

    def _spawn(self, seat: int) -> None:
        worker = ForkProcess(
            target=self._become_worker,
            args=(seat, next(self._serials)),
            name=f"{self._plan.name}-worker-{seat}",
        )
        try:
            worker.start()
        except OSError as error:
            self._link.send((UNBORN, seat, str(error)))
        else:
            self._workers[seat] = worker
            self._link.send((SPAWNED, seat, worker.pid))

    def _become_worker(self, seat: int, serial: int) -> None:
        signal.set_wakeup_fd(-1)
        self._link.close()
        if self._plan.forked:
            self._plan.forked.questions.close()
        for fd in self._signalled:
            os.close(fd)
        with measuring.measured(self._plan.coverage):
            loop.main(self._plan, seat, serial, self._pid, self._limiter)

    def _reap(self) -> None:
        self._answering = [pid for pid in self._answering if not os.waitpid(pid, os.WNOHANG)[0]]
        for seat, worker in list(self._workers.items()):
            if (code := worker.exitcode) is not None:
                if code and worker.pid:
                    tree.kill_group(worker.pid)
                del self._workers[seat]
                worker.close()
                self._link.send((EXITED, seat, code))

    def _kill_all(self) -> None:
        strays = tree.descendants(self._pid) if self._workers else []
        for worker in self._workers.values():
            worker.kill()
            assert worker.pid
            tree.kill_group(worker.pid)
        tree.kill_each(strays)
        for worker in self._workers.values():
            worker.join()
