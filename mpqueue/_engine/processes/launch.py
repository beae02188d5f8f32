"""Starts the template: a fork of the caller where that is safe, else a fresh interpreter."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing import context
from multiprocessing.connection import Pipe
from typing import Any

from ..._channel.layout import Descriptors, Layout
from ..._channel.primitives import Directory
from ..._channel.segment import LINUX, occupy_closed_streams
from ..._codec import modules
from ..._codec.caller import CallerCodec
from ..._codec.catalog import Holder
from ..._codec.naming import name_of, script_globals
from ..._codec.values import Packed
from ..._state.attributes import MISSING, attributes_of, find_in, is_instance
from ..._state.caller import CallerState
from ..._state.forking import files, signals, threads
from ..._state.holdings import globals_of, held_by
from ..._state.libraries import forking
from ..._state.libraries.generators import generators_among
from ..._state.libraries.threaded import module_that_needs_a_thread
from ..._state.randomness.streams import caller_seed
from ..._state.scope import Scope
from ..._state.settings import Values
from ..._worker import locks, measuring, template
from ..._worker.inheritance import tracker_descriptor
from ..._worker.plan import Forked, Fresh, Plan, Setup, fresh_notice
from ...events import logger
from ..settings import Settings
from .template import Template

CAN_FORK = LINUX
"""macOS's system libraries do not survive a fork."""

_serials = itertools.count()

_BOOT = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    "__import__('mpqueue._worker.template')._worker.template.run_fresh(int(__import__('sys').argv[1]))"
)


def why_fresh(settings: Settings, codec: CallerCodec) -> str | None:
    """Why the template cannot be a fork, as a clause to follow "because"; `None` if it can."""
    if settings.start_method == "fork":
        return None
    if settings.start_method:
        why: str | None = f"its mp_context is {settings.start_method!r}"
    elif not CAN_FORK:
        why = f"a fork is not safe on the platform {sys.platform!r}"
    elif runtime := forking.active_runtime():
        why = f"{runtime} has started threads that a fork would lose"
    else:  # A new import would lose what a program for the standard pools has put into its modules.
        why = None if settings.is_standard else module_that_needs_a_thread()
    return None if why is None or _can_only_be_inherited(settings.setup, codec) else why


class ThreadAwake(Exception):
    """No fork was made. Its argument says why, as a clause."""


class Launcher:
    """Starts a pool's templates. Call it with signals held, so that none reaches one before it has its own handlers."""

    def __init__(self, settings: Settings, state: CallerState, layout: Layout, fds: Descriptors) -> None:
        self.generation = -1
        self._settings, self._state, self._layout, self._fds = settings, state, layout, fds
        self._locked: Collection[tuple[int, int]] = ()

    def launch(self, hand_over: Callable[[Template], object]) -> None:
        """A fork if that is safe, and else a fresh template."""
        locks.await_imports()
        if (why := why_fresh(self._settings, self._state)) is None:
            try:
                return self.fork(hand_over)
            except ThreadAwake as awake:
                why = awake.args[0]
            if self._settings.start_method == "fork" or _can_only_be_inherited(
                self._settings.setup, self._state
            ):
                return self.fork(hand_over, beside_threads=True)
        self._start_fresh(why, hand_over)

    def why_not_fork_again(self) -> str | None:
        """Why a new fork would not be as harmless as a new pool."""
        if why := why_fresh(self._settings, self._state):
            return why
        locked = files.locked()
        path = next((locked[each] for each in locked if each not in self._locked), None)
        return path and f"the file {path!r} has been locked, and new workers would keep that lock"

    def fork(self, hand_over: Callable[[Template], object], *, beside_threads: bool = False) -> None:
        """If it raises, nothing has changed."""
        occupy_closed_streams()  # the program may have closed one since it made the pool
        state, handlers = self._state, signals.for_workers()
        setup = self._settings.setup._replace(handlers=tuple(handlers.items()))
        own = ["__main__", *modules.own_files()]
        held = list(held_by(globals_of(own)))
        writers = [each.obj for each in (*held, *held_by([("", setup.given)])) if files.buffer_of(each.obj)]
        arrays = [each.obj for each in held if find_in(type(each.obj), "__array_finalize__") is not MISSING]
        callables = () if self._settings.follow else (each for name in own for each in _callables_in(name))
        inheritance, locked = state.inheritance([*arrays, *callables]), files.locked()
        plan = self._plan(setup, None, inheritance.objects, state.settings_now())._replace(why_fresh=None)
        files.flush([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *writers])
        ours, theirs = Pipe()
        asking, answering = socket.socketpair(type=socket.SOCK_DGRAM)
        with contextlib.ExitStack() as undo:
            undo.enter_context(ours), undo.enter_context(asking)
            try:
                with forking.remedies(), _no_warning_of_threads():
                    positions = files.read_positions() if LINUX else []
                    forked = Forked(positions, writers, generators_among(held), arrays, answering)
                    pid = os.fork() if beside_threads else _fork_once_threads_sleep()
                if not pid:
                    undo.close()
                    template.run(plan._replace(forked=forked), theirs)
            finally:
                # Whatever went wrong, the child must not go on with the caller's program.
                if os.getpid() != plan.caller:
                    os._exit(1)
                theirs.close()
                answering.close()
            undo.pop_all()
        self.generation, self._locked = plan.generation, locked
        # Only now have the threads gone that stop for a fork, as OpenBLAS's do.
        hand_over(Template(pid, ours, None, None, threads.other_threads()))
        state.forked(inheritance, asking, plan.settings, _users_code(setup))

    def _start_fresh(self, why: str, hand_over: Callable[[Template], object]) -> None:
        if getattr(sys, "frozen", False) and not hasattr(sys, "_mpqueue_hook"):
            raise RuntimeError(
                f"{fresh_notice(self._settings.name, why)}. But this program is frozen, so it has no interpreter to "
                "start. Freeze it with PyInstaller, or give the pool mp_context=multiprocessing.get_context('fork')"
            )
        occupy_closed_streams()
        state, handlers = self._state, signals.for_workers()
        logger.info("%s", fresh_notice(self._settings.name, why))
        setup = self._settings.setup._replace(handlers=tuple(handlers.items()))
        settings = {"environment": state.settings_now()["environment"]}
        state.prepare_fresh(why, settings, _users_code(setup))
        setup = setup._replace(
            handlers=tuple((key, _sendable(each, state)) for key, each in handlers.items())
        )
        with _Handover() as handover:
            packed = state.pack(tuple(setup), 0)
        scope = state.scope_of_setup(packed.names)
        plan = self._plan(setup, scope, {}, settings)
        started = _start_interpreter(plan, state, packed, handover.fds, scope)
        self.generation = plan.generation
        hand_over(started)

    def _plan(self, setup: Setup, scope: Scope | None, inherited: dict[int, Holder], values: Values) -> Plan:
        settings, state = self._settings, self._state
        relayed = [
            name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")
        ]
        cwd = Directory().now()
        if not settings.follow:
            state.surroundings.fix_directory(None if settings.is_standard else cwd)
        return Plan(
            name=settings.name,
            caller=os.getpid(),
            key=state.key,
            layout=self._layout,
            fds=self._fds,
            queues=tuple(settings.queues),
            max_tasks=settings.max_tasks,
            max_memory=settings.max_memory,
            # A job that never ends would give its worker no moment in which to give memory back.
            keep_memory=settings.keep_memory and not (settings.max_memory or settings.may_wait_for_ever),
            cpus=settings.cpus,
            threads=settings.threads or max(1, settings.cpus // settings.workers),
            threads_are_explicit=settings.threads is not None,
            relayed_streams=tuple(relayed),
            log_configured=bool(logging.root.handlers),
            cwd=cwd,
            coverage=measuring.coverage_settings(),
            start_method=multiprocessing.get_start_method(allow_none=True),
            why_fresh=state.why_fresh,
            forked=None,
            inherited=inherited,
            settings=values,
            scope=scope.key if scope else None,
            seed=caller_seed(),
            serial=next(_serials),
            generation=self.generation + 1,
            setup=setup,
        )


def _users_code(setup: Setup) -> object:
    return setup.given, [handler for _, handler in setup.handlers if signals.is_portable(handler)]


def _callables_in(module: str) -> Iterable[Any]:
    return filter(callable, list(attributes_of(sys.modules.get(module)).values()))


def _fork_once_threads_sleep() -> int:
    if threading.active_count() == 1:
        return os.fork()
    with threads.others_held_up():
        if name := threads.await_sleep():
            raise ThreadAwake(f"the thread {name!r} stayed inside a native call for {threads.PATIENCE:g} s")
        return os.fork()


def _sendable(handler: signals.Handler, codec: CallerCodec) -> signals.Handler:
    return (
        handler
        if signals.is_portable(handler) and codec.can_pickle(handler)
        else signals.Unsent(name_of(handler))
    )


@contextlib.contextmanager
def _no_warning_of_threads() -> Iterator[None]:
    """`catch_warnings` would undo what other threads do to the filters meanwhile."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", re.compile(".* is multi-threaded"), DeprecationWarning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset them
            filters.remove(ignore)


class _Handover:
    """Poses as `multiprocessing`'s starter of a process, for which queues, locks and values can be pickled."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def __enter__(self) -> _Handover:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *exc_info: object) -> None:
        context.set_spawning_popen(None)

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd

    @staticmethod
    def DupFd(fd: int) -> Any:
        from multiprocessing.popen_spawn_posix import _DupFd

        return _DupFd(fd)


def _can_only_be_inherited(setup: Setup, codec: CallerCodec) -> bool:
    for held in held_by([("", setup.given)]):
        if is_instance(held.obj, "multiprocessing.synchronize", "SemLock") and held.obj._semlock.name is None:  # noqa: SLF001
            return True  # it was made for a fork
    with _Handover():
        return not codec.can_pickle(setup.given)


def _start_interpreter(
    plan: Plan, state: CallerState, setup: Packed, handed_over: list[int], pins: object
) -> Template:
    fresh = Fresh(
        package=script_globals().get("__package__"),
        authkey=bytes(multiprocessing.current_process().authkey),
        tracker=tracker_descriptor(),
        setup=setup.packet,
    )
    ours, theirs = Pipe()
    with theirs:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
        boot = ["--mpqueue-template"] if getattr(sys, "frozen", False) else [*flags, "-c", _BOOT]
        child = subprocess.Popen(
            [sys.executable, *boot, str(theirs.fileno()), *state.surroundings.now()[1]],
            pass_fds=[
                fd for fd in (theirs.fileno(), *plan.fds, *handed_over, fresh.tracker or -1) if fd >= 0
            ],
            start_new_session=True,
        )
    with contextlib.suppress(ConnectionError):  # the scheduler finds out why
        ours.send(plan._replace(setup=fresh))
    return Template(child.pid, ours, child, (setup, pins))
