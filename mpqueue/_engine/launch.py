"""Starts the template: a fork of the caller where that is safe, else a fresh interpreter."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import os
import re
import select
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .._channel.layout import Descriptors, Layout
from .._channel.segment import LINUX, occupy_closed_streams
from .._codec.caller import CallerCodec
from .._codec.naming import name_of, script_globals
from .._codec.values import Packed
from .._state import files, fork_safety, signals
from .._state.caller import CallerState
from .._state.holdings import held_by, is_instance
from .._state.randomness import caller_seed
from .._state.scope import Scope
from .._state.threads import module_that_needs_a_thread, other_threads
from .._worker import inheritance, locks, measuring, template, tree
from .._worker.plan import (
    BUSY,
    NEWS,
    REQUEST,
    STACK_FILE,
    Forked,
    Fresh,
    Plan,
    Setup,
    fresh_notice,
    socket_of,
)
from ..events import logger
from .settings import Settings

CAN_FORK = LINUX
"""macOS's system libraries do not survive a fork."""

_LAST_MOMENT = 0.25
_serials = itertools.count()

_BOOT = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    "__import__('mpqueue._worker.template')._worker.template.run_fresh(int(__import__('sys').argv[1]))"
)


class Template:
    """The caller's handle on the template process, and on the spares that replace it."""

    def __init__(
        self,
        pid: int,
        link: Connection,
        fresh: subprocess.Popen[bytes] | None,
        pins: object,
        left_behind: Sequence[str] = (),
    ) -> None:
        self.link = link
        self.left_behind = left_behind
        """The names of the caller's threads that the fork did not copy."""
        self._pid = self._group = pid
        self._fresh, self._pins = fresh, pins
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)

    def ask_for(self, indexes: Iterable[int]) -> None:
        """Have these workers forked."""
        with contextlib.suppress(OSError):  # its death is the next news
            os.write(self.link.fileno(), b"".join(REQUEST.pack(self._pid, index) for index in indexes))

    def tell_busy(self) -> None:
        """It never waits, since the template may be stopped."""
        with contextlib.suppress(OSError), socket_of(self.link) as link:
            link.send(REQUEST.pack(*BUSY), socket.MSG_DONTWAIT)

    def has_news(self) -> bool:
        return not self.link.closed and bool(self._poller.poll(0))

    def news(self) -> list[tuple[int, int, int]]:
        """Call it when the link is readable. It is empty once the template is gone, and no spare is left.

        The number of a `STACK_FILE` is its descriptor, or -1 if this process can open no more.
        """
        try:
            with socket_of(self.link) as link:  # a read takes at most one message that has a descriptor
                data, fds, _, _ = socket.recv_fds(link, NEWS.size << 10, 1)
        except ConnectionError:
            return []
        file = fds[0] if fds else -1
        if fds:
            os.set_inheritable(file, False)
        return [
            (kind, index, file if kind == STACK_FILE else number)
            for kind, index, number in NEWS.iter_unpack(data)
        ]

    def children(self) -> list[int]:
        return tree.children(self._pid) if self._pid else []

    def reap(self, successor: int = 0) -> int | None:
        """The exit code of the template that has died, if it was this process's child."""
        dead, self._pid = self._pid, successor
        if self._fresh and self._fresh.pid == dead:
            return self._fresh.wait()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(dead, 0)[1]) if dead else None
        except ChildProcessError:  # it was a spare, or the program ignores SIGCHLD or reaps children itself
            return None

    def end(self) -> None:
        """It gets a moment in which to reap its spare, which might otherwise stay a zombie."""
        if self.link.closed:
            return
        with self.link, socket_of(self.link) as link:
            try:
                link.settimeout(_LAST_MOMENT)
                link.shutdown(socket.SHUT_WR)
                while link.recv(4096):
                    pass
            except TimeoutError:
                tree.kill_group(self._group)
                tree.send(self._pid, signal.SIGKILL)
            except OSError:  # it is gone
                pass
        self.reap()


def why_fresh(settings: Settings, codec: CallerCodec) -> str | None:
    """Why the template cannot be a fork, as a clause to follow "because"; `None` if it can."""
    if settings.start_method == "fork":
        return None
    if settings.start_method:
        why: str | None = f"its mp_context is {settings.start_method!r}"
    elif not CAN_FORK:
        why = f"a fork is not safe on the platform {sys.platform!r}"
    elif runtime := fork_safety.active_runtime():
        why = f"{runtime} has started threads that a fork would lose"
    else:
        why = module_that_needs_a_thread()
    return None if why is None or _can_only_be_inherited(settings.setup, codec) else why


def launch(
    settings: Settings, codec: CallerState, layout: Layout, fds: Descriptors, first_job: Any
) -> Template:
    """Called with signals held, so that none reaches the template before it has its own handlers."""
    occupy_closed_streams()  # the program may have closed one since it made the pool
    handlers = signals.for_workers()
    reached = settings.setup.given, [*filter(signals.is_portable, handlers.values())]
    if CAN_FORK if settings.start_method is None else settings.start_method == "fork":
        # This comes before the choice, since to look at a value can start a library's threads.
        codec.prepare_fork(reached, first_job)
    locks.await_imports()
    if (why := why_fresh(settings, codec)) is None:
        if not codec.inherited_modules:
            codec.prepare_fork(reached, first_job)
        setup = settings.setup._replace(handlers=tuple(handlers.items()))
        scope = codec.scope_of_setup()
        return _fork(_plan(settings, setup, scope, codec, layout, fds), setup, codec, scope)
    logger.info("%s", fresh_notice(settings.name, why))
    codec.prepare_fresh(reached, why)
    setup = settings.setup._replace(
        handlers=tuple((key, _sendable(each, codec)) for key, each in handlers.items())
    )
    with _Handover() as handover:
        packed = codec.pack(tuple(setup), 0)
    scope = codec.scope_of_setup(packed.names)
    return _start_fresh(_plan(settings, setup, scope, codec, layout, fds), codec, packed, handover.fds, scope)


def _sendable(handler: signals.Handler, codec: CallerCodec) -> signals.Handler:
    return (
        handler
        if signals.is_portable(handler) and codec.can_pickle(handler)
        else signals.Unsent(name_of(handler))
    )


def _plan(
    settings: Settings,
    setup: Setup,
    scope: Scope | None,
    codec: CallerState,
    layout: Layout,
    fds: Descriptors,
) -> Plan:
    relayed = [name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")]
    return Plan(
        name=settings.name,
        caller=os.getpid(),
        key=codec.key,
        layout=layout,
        fds=fds,
        queues=tuple(settings.queues),
        max_tasks=settings.max_tasks,
        max_memory=settings.max_memory,
        cpus=settings.cpus,
        threads=settings.threads or max(1, settings.cpus // settings.workers),
        threads_are_explicit=settings.threads is not None,
        relayed_streams=tuple(relayed),
        log_configured=bool(logging.root.handlers),
        cwd=codec.surroundings.now()[0],
        coverage=measuring.coverage_settings(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        why_fresh=codec.why_fresh,
        forked=None,
        inherited=codec.inherited,
        settings=codec.settings_at_start,
        scope=scope.key if scope else None,
        seed=caller_seed(),
        serial=next(_serials),
        setup=setup,
    )


def _fork(plan: Plan, setup: Setup, codec: CallerState, pins: object) -> Template:
    writers = files.held_writers(plan.fds, setup.given)
    files.flush([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *writers])
    ours, theirs = Pipe()
    asking, answering = socket.socketpair(type=socket.SOCK_DGRAM)
    codec.forked(asking)
    try:
        with fork_safety.remedies(), _no_warning_of_threads():
            forked = Forked(files.read_positions() if LINUX else [], writers, answering)
            pid = os.fork()
        if not pid:
            ours.close()
            asking.close()
            template.run(plan._replace(forked=forked), theirs)
    finally:
        # Whatever went wrong, the child must not go on with the caller's program.
        if os.getpid() != plan.caller:
            os._exit(1)
        theirs.close()
        answering.close()
    # Only now have the threads gone that stop for a fork, as OpenBLAS's do.
    return Template(pid, ours, None, pins, other_threads())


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


def _start_fresh(
    plan: Plan, codec: CallerState, setup: Packed, handed_over: list[int], pins: object
) -> Template:
    fresh = Fresh(
        package=script_globals().get("__package__"),
        authkey=bytes(multiprocessing.current_process().authkey),
        tracker=inheritance.tracker_descriptor(),
        setup=setup.packet,
    )
    ours, theirs = Pipe()
    with theirs:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
        child = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, str(theirs.fileno()), *codec.surroundings.now()[1]],
            pass_fds=[
                fd for fd in (theirs.fileno(), *plan.fds, *handed_over, fresh.tracker or -1) if fd >= 0
            ],
            start_new_session=True,
        )
    with contextlib.suppress(ConnectionError):  # the scheduler finds out why
        ours.send(plan._replace(setup=fresh))
    return Template(child.pid, ours, child, (setup, pins))
