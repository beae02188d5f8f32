"""Starts the template: a fork of the caller where that is safe, else a fresh interpreter."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import types
import warnings
from multiprocessing import context
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .._codec import modules
from .._codec.caller import CallerCodec
from .._codec.naming import script_globals
from .._codec.plain import fingerprint
from .._codec.reach import names_reached_by, objects_reached_by
from .._shm.layout import Descriptors, Layout
from .._shm.segment import LINUX
from .._worker import inheritance, measuring, relay, template, tree
from .._worker.plan import Fresh, Plan, Setup
from .courier import OwnThread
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
        self, pid: int, link: Connection, fresh: subprocess.Popen[bytes] | None, pins: object
    ) -> None:
        self.pid, self.link, self._fresh, self._pins = pid, link, fresh, pins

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


def launch(settings: Settings, codec: CallerCodec, layout: Layout, fds: Descriptors) -> Template:
    """Called with `signals_held`, so that none reaches the template before it has its own handlers."""
    plan = _plan(settings, codec, layout, fds)
    if any(settings.setup):
        # The data that the initializer names is its own business, but what it makes may run in any job.
        code = {name for name in names_reached_by(settings.setup) if callable(script_globals().get(name))}
        codec.always = names_reached_by(settings.setup.middleware) | code
    if settings.start_method == "fork":
        return _fork(plan)
    why = _reason_not_to_fork(settings)
    if why is None:
        # Only now have the threads gone that stop for a fork, as OpenBLAS's do.
        forked = _fork(plan)
        if (why := _foreign_thread()) is None:
            return forked
        forked.end()
    if _can_only_be_inherited(settings.setup, codec):
        return _fork(plan)
    codec.inherit_nothing(why)
    return _start_fresh(plan, codec, settings.setup)


def _plan(settings: Settings, codec: CallerCodec, layout: Layout, fds: Descriptors) -> Plan:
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
        inherited=codec.inherited,
        setup=settings.setup,
    )


def _reason_not_to_fork(settings: Settings) -> str | None:
    if settings.start_method:
        return f"the {settings.start_method!r} mp_context"
    if not CAN_FORK:
        return f"the platform {sys.platform!r}"
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not isinstance(
            thread, OwnThread | threading._DummyThread
        ):
            return f"the thread {thread.name!r}"
    return None


def _foreign_thread() -> str | None:
    """A thread of a library's own, whose locks a fork may have copied while they were held."""
    ours = {thread.native_id for thread in threading.enumerate() if isinstance(thread, OwnThread)}
    ours.add(threading.get_native_id())
    for task in os.listdir("/proc/self/task"):
        if int(task) not in ours and (name := _name_unless_ending(task)):
            return f"the thread {name!r} (id {task}), which a library started,"
    return None


def _name_unless_ending(task: str) -> str | None:
    """A thread that was joined a moment ago is still listed, until it gets a core on which to end."""
    asleep = 0
    for _ in range(100):
        try:
            with open(f"/proc/self/task/{task}/stat", errors="replace") as stat:
                name, _, fields = stat.read().partition("(")[2].rpartition(") ")
        except (FileNotFoundError, ProcessLookupError):
            return None
        if (asleep := asleep + fields.startswith("S")) > 2:
            break
        time.sleep(0.0005)
    return name


def _fork(plan: Plan) -> Template:
    inheritance.flush_script_files([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    ours, theirs = Pipe()
    with theirs, warnings.catch_warnings():
        filters = list(warnings.filters)
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which `launch` has weighed
        if not (pid := os.fork()):
            ours.close()
            warnings.filters = filters
            template.run(plan, theirs)
    return Template(pid, ours, None, None)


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
    if synchronize := sys.modules.get("multiprocessing.synchronize"):
        locks = (obj for obj in objects_reached_by([setup]) if issubclass(type(obj), synchronize.SemLock))
        if any(lock._semlock.name is None for lock in locks):  # made for fork
            return True
    with _Handover():
        return not codec.can_pickle(setup)


def _start_fresh(plan: Plan, codec: CallerCodec, setup: Setup) -> Template:
    files = modules.files_of(list(sys.modules))
    with _Handover() as handover:
        packed = codec.pack(tuple(setup), 0)
    plain = {module: _plain_globals(codec, module) for module in files}
    every = [packed, *(value for values in plain.values() for value in values.values())]
    scope = codec.scope_with(frozenset().union(*(each.names for each in every)))
    fresh = Fresh(
        argv=sys.argv,
        package=script_globals().get("__package__"),
        authkey=bytes(multiprocessing.current_process().authkey),
        tracker=inheritance.tracker_descriptor(),
        files=files,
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
