"""Starts the template: a fork of the caller where that is safe, else a fresh interpreter."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing import context
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .._codec import modules
from .._codec.caller import CallerCodec
from .._codec.naming import name_of, script_globals
from .._codec.plain import fingerprint
from .._codec.reach import names_reached_by
from .._shm.layout import Descriptors, Layout
from .._shm.segment import LINUX
from .._state import files, fork_safety, signals
from .._state.holdings import held_by, is_instance
from .._state.threads import module_that_needs_a_thread, other_threads
from .._worker import inheritance, locks, measuring, relay, template, tree
from .._worker.plan import Forked, Fresh, Plan, Setup, fresh_notice
from ..events import logger
from .settings import Settings

CAN_FORK = LINUX
"""macOS's system libraries do not survive a fork."""

_BOOT = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    "__import__('mpqueue._worker.template')._worker.template.run_fresh(int(__import__('sys').argv[1]))"
)


class Template:
    """The caller's handle on the template process."""

    def __init__(
        self,
        pid: int,
        link: Connection,
        fresh: subprocess.Popen[bytes] | None,
        pins: object,
        left_behind: Sequence[str] = (),
    ) -> None:
        self.pid, self.link, self._fresh, self._pins = pid, link, fresh, pins
        self.left_behind = left_behind
        """The names of the caller's threads that the fork did not copy."""

    def reap(self) -> int | None:
        """Wait for its end, and return its exit code if that is still to be had."""
        self.link.close()
        if self._fresh:
            return self._fresh.wait()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # the program ignores SIGCHLD, or reaps children itself
            return None

    def end(self) -> None:
        if not self.link.closed:
            tree.send(self.pid, signal.SIGKILL)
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


def launch(settings: Settings, codec: CallerCodec, layout: Layout, fds: Descriptors) -> Template:
    """Called with `signals_held`, so that none reaches the template before it has its own handlers."""
    locks.await_imports()
    why = why_fresh(settings, codec)
    handlers = signals.for_workers()
    if why:
        handlers = {signum: _sendable(handler, codec) for signum, handler in handlers.items()}
    setup = settings.setup._replace(handlers=tuple(handlers.items()))
    plan = _plan(settings, setup, why, codec, layout, fds)
    called_in_jobs = [*setup.middleware, *filter(signals.is_portable, handlers.values())]
    if any(setup.given) or called_in_jobs:
        # The data that the initializer names is its own business, but what it makes may run in any job.
        code = {name for name in names_reached_by(setup.given) if callable(script_globals().get(name))}
        codec.always = names_reached_by(called_in_jobs) | code
    if why is None:
        return _fork(plan, setup)
    logger.info("%s", fresh_notice(settings.name, why))
    codec.inherit_nothing(why)
    return _start_fresh(plan, codec, setup)


def _sendable(handler: signals.Handler, codec: CallerCodec) -> signals.Handler:
    return (
        handler
        if signals.is_portable(handler) and codec.can_pickle(handler)
        else signals.Unsent(name_of(handler))
    )


def _plan(
    settings: Settings, setup: Setup, why: str | None, codec: CallerCodec, layout: Layout, fds: Descriptors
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
        threads=settings.threads or max(1, settings.cpus // settings.workers),
        threads_are_explicit=settings.threads is not None,
        relayed_streams=tuple(relayed),
        log_levels={
            logger.name: logger.level for logger in relay.all_loggers() if logger.level or not logger.parent
        },
        log_disabled=logging.root.manager.disable,
        log_configured=bool(logging.root.handlers),
        cwd=codec.surroundings.now()[0],
        coverage=measuring.coverage_settings(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        why_fresh=why,
        forked=None,
        inherited=codec.inherited,
        setup=setup,
    )


def _fork(plan: Plan, setup: Setup) -> Template:
    writers = files.held_writers(plan.fds, setup.given)
    files.flush([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *writers])
    ours, theirs = Pipe()
    try:
        with fork_safety.remedies(), _no_warning_of_threads():
            forked = Forked(files.read_positions() if LINUX else [], writers)
            pid = os.fork()
        if not pid:
            ours.close()
            template.run(plan._replace(forked=forked), theirs)
    finally:
        if (
            os.getpid() != plan.caller
        ):  # whatever went wrong, the child must not go on with the caller's program
            os._exit(1)
        theirs.close()
    # Only now have the threads gone that stop for a fork, as OpenBLAS's do.
    return Template(pid, ours, None, None, other_threads())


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
        if is_instance(held.obj, "multiprocessing.synchronize", "SemLock") and held.obj._semlock.name is None:
            return True  # it was made for a fork
    with _Handover():
        return not codec.can_pickle(setup.given)


def _start_fresh(plan: Plan, codec: CallerCodec, setup: Setup) -> Template:
    paths = modules.files_of(list(sys.modules))
    with _Handover() as handover:
        packed = codec.pack(tuple(setup), 0)
    plain = {module: _plain_globals(codec, module) for module in paths}
    every = [packed, *(value for values in plain.values() for value in values.values())]
    # A global that only a signal handler needs, and that cannot be sent, must not keep the workers from starting.
    optional = names_reached_by(setup.handlers) - names_reached_by(setup.given)
    scope = codec.scope_with(frozenset().union(*(each.names for each in every)) - optional)
    fresh = Fresh(
        argv=sys.argv,
        package=script_globals().get("__package__"),
        authkey=bytes(multiprocessing.current_process().authkey),
        tracker=inheritance.tracker_descriptor(),
        files=paths,
        settings={
            module: {name: each.packet for name, each in values.items()} for module, values in plain.items()
        },
        scope=scope.key,
        setup=packed.packet,
    )
    ours, theirs = Pipe()
    with theirs:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        child = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, str(theirs.fileno()), *codec.surroundings.now()[1]],
            pass_fds=[
                fd for fd in (theirs.fileno(), *plan.fds, *handover.fds, fresh.tracker or -1) if fd >= 0
            ],
            start_new_session=True,
        )
    with contextlib.suppress(ConnectionError):  # the monitor finds out why
        ours.send(plan._replace(setup=fresh))
    return Template(child.pid, ours, child, (every, scope))


def _module_of(value: Any) -> str | None:
    named = issubclass(type(value), type | types.FunctionType)
    return value.__module__ if named else type(value).__module__


def _plain_globals(codec: CallerCodec, module: str) -> dict[str, Any]:
    found = {}
    for name, value in list(vars(sys.modules[module]).items()):
        # The module makes its own classes and functions again. One from elsewhere may be a setting.
        made_there = isinstance(value, types.ModuleType) or (callable(value) and _module_of(value) == module)
        if not made_there and not name.startswith("__") and fingerprint(value) is not None:
            with contextlib.suppress(Exception):  # then the module's own import has the last word
                found[name] = codec.pack(value, 256)
    return found
