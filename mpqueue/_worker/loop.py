"""A worker's life: get ready, run jobs until dismissed or worn out, leave."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections import deque
from functools import partial
from typing import Any

from .._channel.arena import FIRST_WORKER, Arena
from .._channel.layout import INLINE, NO_JOB, REPORT_HEAD, START_FAILED
from .._channel.messages import Sender
from .._channel.ring import WorkerEnd
from .._channel.scoreboard import DONE, INITIALIZING, LEAVING, NOT_YET, READY, STARTED
from .._channel.segment import LINUX
from .._codec.exceptions import pack_error
from .._codec.naming import script_globals
from .._codec.values import Packed
from .._state import files
from .._state.randomness import Streams
from .._state.worker import WorkerState
from ..errors import Interrupted
from . import footprint, imports, inheritance, process, relay, stacks, threads
from .context import in_critical_section, state
from .idling import Idler
from .plan import Fresh, Plan, Setup, fresh_notice
from .runner import Runner


def main(
    plan: Plan, index: int, serial: int, template: int, limiter: threads.Limiter, stack_file: int | None
) -> None:
    ring = WorkerEnd(plan.layout, plan.fds, index)
    process.become_worker(ring, template, f"mpqueue worker {index} ({plan.name})", f"mpqueue-w{index}")
    if stack_file is not None:
        stacks.write_to(stack_file)
    arena = Arena((plan.fds.arena, plan.fds.spill), FIRST_WORKER + index, plan.layout.workers)
    sender = Sender(plan.fds.messages_write, ring.row)
    streams = Streams(plan.seed, plan.serial, serial)
    streams.seed_modules()
    codec = WorkerState(plan.key, arena, plan.inherited, plan.settings, streams, partial(relay.warn, sender))
    writers = plan.forked.writers if plan.forked else []
    try:
        try:
            setup = _get_ready(plan, ring, sender, codec, limiter)
        except BaseException as error:
            packed = pack_error(codec, error, INLINE)
            ring.exchange(NO_JOB, START_FAILED, packed.packet, claim=False)
            sys.exit(1)
        results = _Results(ring)
        arena.make_room = results.await_reading
        note = plan.why_fresh and fresh_notice(plan.name, plan.why_fresh)
        runner = Runner(
            ring.row, codec, codec.enter, setup.middleware, plan.queues, plan.cwd, note, results.reclaim
        )
        runner.allowance = plan.max_tasks or runner.allowance
        state.describe = runner.describe
        ring.row.state = READY
        codec.arrays.borrowed.clear()
        _serve(ring, runner, results, sender, codec, plan.max_memory, writers)
        ring.row.started = time.monotonic_ns()
        ring.row.state = LEAVING
    except Interrupted:
        ring.lock.abandon()
        while in_critical_section():  # another thread's; the caller kills the worker when it must not wait
            time.sleep(0.005)
        sys.exit(1)
    finally:
        ring.lock.abandon()
        files.flush([*files.writers_made_here(), *writers])


def _get_ready(
    plan: Plan, ring: WorkerEnd, sender: Sender, codec: WorkerState, limiter: threads.Limiter
) -> Setup:
    if plan.forked and LINUX:
        inheritance.own_positions(plan.forked.positions)
    multiprocessing.set_start_method(plan.start_method, force=True)
    relay.relay_streams(sender, plan)
    relay.relay_logs(sender, plan)
    relay.relay_tracker(sender)
    limiter.apply()
    imports.install(codec.files)
    state.loading = True
    if plan.scope:
        codec.enter(plan.scope)
    setup = Setup(*codec.unpack(plan.setup.setup)) if isinstance(plan.setup, Fresh) else plan.setup
    state.loading = False
    for signum, handler in setup.handlers:
        signal.signal(signum, handler)
    ring.row.state = INITIALIZING
    if setup.initializer is not None:
        before = set(script_globals())
        with relay.own_logging_allowed(plan):
            setup.initializer(*setup.initargs)
        codec.mirror.initialized = set(script_globals()) - before
    return setup


class _Results:
    """Keeps the blocks of this worker's results until the caller has read their reports."""

    def __init__(self, ring: WorkerEnd) -> None:
        self._ring = ring
        self._unread: deque[tuple[int, list[Packed]]] = deque()

    def keep(self, results: list[Packed]) -> None:
        if sum(packed.size for packed in results) > 1 << 20:
            self._ring.ring_bell()  # the sooner they are read, the fewer there are
        self._unread.append((self._ring.reported, results))

    def reclaim(self) -> None:
        while self._unread and self._unread[0][0] <= self._ring.words[REPORT_HEAD]:
            self._unread.popleft()

    def await_reading(self) -> bool:
        """Wait until a block can be dropped. Returns False if none is kept."""
        kept = len(self._unread)
        while kept and len(self._unread) == kept:
            self._ring.ring_bell()
            time.sleep(0.001)
            self.reclaim()
        return bool(kept)


def _serve(
    ring: WorkerEnd,
    runner: Runner,
    results: _Results,
    sender: Sender,
    codec: WorkerState,
    max_memory: int | None,
    writers: list[Any],
) -> None:
    row, run, exchange = ring.row.words, runner.run, ring.exchange
    arrays, shared = codec.arrays, codec.shared
    idler, claim = Idler(ring, shared), None
    while claim := claim or idler.await_job():
        kind, payload = run(claim)
        if arrays.borrowed:
            arrays.borrowed.clear()
        if shared.loaded:
            shared.sweep()
        if writers:  # before the report, so that a later crash cannot lose what a finished job wrote
            inheritance.flush_writers(writers)
        if sender.pending:  # what a job has logged or printed is out before its result, but is not its time
            started, row[STARTED] = row[STARTED], NOT_YET
            sender.flush()
        else:
            started = 0
        row[DONE] = runner.done
        fit = runner.done < runner.allowance and not (max_memory and _bloated(max_memory))
        claim = exchange(claim[0], kind, payload, fit, started)
        if runner.results:
            results.keep(runner.results)
            runner.results = []
        if not fit:
            return


def _bloated(limit: int) -> bool:
    """Whether the last job left so much behind that the next would be killed for it."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (peak > limit or _has_programs()) and footprint.past(os.getpid(), limit) is not None


def _has_programs() -> bool:
    if LINUX:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which neither waits nor reaps
            return True
    return False
