"""A worker's life: get ready, run jobs until dismissed or worn out, leave."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import time
from functools import partial

from .._channel.arena import FIRST_WORKER, Arena
from .._channel.layout import INLINE, NO_JOB, START_FAILED
from .._channel.messages import Sender
from .._channel.ring import WorkerEnd
from .._channel.scoreboard import INITIALIZING, LEAVING, READY
from .._channel.segment import LINUX
from .._codec.exceptions import pack_error
from .._codec.naming import script_globals
from .._state.forking import files
from .._state.holdings import globals_of, held_by
from .._state.libraries.generators import generators_among
from .._state.randomness.streams import Streams
from .._state.worker import WorkerState
from ..errors import Interrupted
from . import imports, inheritance, process, relay, stacks, threads
from .context import in_critical_section, state
from .heap import KeptHeap
from .plan import Fresh, Plan, Setup, fresh_notice
from .runner import Runner
from .serving import UnreadResults, serve


def main(
    plan: Plan, index: int, serial: int, template: int, limiter: threads.Limiter, stack_file: int | None
) -> None:
    ring = WorkerEnd(plan.layout, plan.fds, index, plan.generation)
    process.become_worker(ring, template, f"mpqueue worker {index} ({plan.name})", f"mpqueue-w{index}")
    if stack_file is not None:
        stacks.write_to(stack_file)
    heap = KeptHeap(plan.layout.workers, plan.keep_memory)
    arena = Arena((plan.fds.arena, plan.fds.spill), FIRST_WORKER + index, plan.layout.workers)
    sender = Sender(plan.fds.messages_write, ring.row)
    streams = Streams(plan.seed, plan.serial, serial)
    streams.seed_modules()
    streams.derive(plan.forked.generators if plan.forked else ())
    warn = partial(relay.warn, sender)
    worker_state = WorkerState(plan.key, arena, plan.inherited, plan.settings, streams, warn)
    writers = plan.forked.writers if plan.forked else []
    try:
        try:
            setup = _get_ready(plan, ring, sender, worker_state, limiter, streams)
        except BaseException as error:
            packed = pack_error(worker_state, error, INLINE)
            ring.exchange(NO_JOB, START_FAILED, packed.packet, claim=False)
            sys.exit(1)
        if setup.initializer:  # It may have set a limit.
            heap.adapt()
        results = UnreadResults(ring)
        arena.make_room = results.await_reading
        note = plan.why_fresh and fresh_notice(plan.name, plan.why_fresh)
        enter, middleware, reclaim = worker_state.enter, setup.middleware, results.reclaim
        runner = Runner(ring.row, worker_state, enter, middleware, plan.queues, plan.cwd, note, reclaim)
        runner.allowance = min(plan.max_tasks or runner.allowance, runner.allowance)
        state.describe = runner.describe
        ring.row.state = READY
        worker_state.arrays.borrowed.clear()
        serve(ring, runner, results, sender, worker_state, plan, writers, heap)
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
    plan: Plan,
    ring: WorkerEnd,
    sender: Sender,
    worker_state: WorkerState,
    limiter: threads.Limiter,
    streams: Streams,
) -> Setup:
    if plan.forked and LINUX:
        inheritance.own_positions(plan.forked.positions)
    multiprocessing.set_start_method(plan.start_method, force=True)
    relay.relay_streams(sender, plan)
    relay.relay_logs(sender, plan)
    relay.relay_tracker(sender)
    limiter.apply()
    imports.install(
        worker_state.files, lambda module: streams.derive(generators_among(held_by(globals_of([module]))))
    )
    state.loading = True
    if plan.scope:
        worker_state.enter(plan.scope)
    setup = Setup(*worker_state.unpack(plan.setup.setup)) if isinstance(plan.setup, Fresh) else plan.setup
    state.loading = False
    for signum, handler in setup.handlers:
        signal.signal(signum, handler)
    ring.row.state = INITIALIZING
    if setup.initializer is not None:
        before = set(script_globals())
        with relay.own_logging_allowed(plan):
            setup.initializer(*setup.initargs)
        worker_state.mirror.note_initializer(set(script_globals()) - before)
    return setup
