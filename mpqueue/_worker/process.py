"""Signals, sessions and titles of the template and the workers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import threading

from .._channel.ring import WorkerEnd
from .._channel.segment import LINUX, die_with_parent, libc
from .._state.forking import signals
from ..errors import Interrupted
from . import context, stacks, tree

SHIELDED = (signal.SIGINT, signal.SIGTERM)
"""The caller decides what these mean, even when they are sent to every process."""

TEMPLATE_NAME = "mpqueue-forker"

_PR_SET_NAME = 15

_forking = threading.local()


def ignore(signum: int, frame: object) -> None:
    """Unlike `SIG_IGN`, a handler does not outlive `exec`, so programs that jobs start get the default."""


def become_template(title: str) -> None:
    with contextlib.suppress(PermissionError):  # a fresh one leads a session already
        os.setsid()
    signal.set_wakeup_fd(-1)
    for signum in signals.installed():
        signal.signal(signum, signal.SIG_DFL)
    for signum in *SHIELDED, signal.SIGCHLD:
        signal.signal(signum, ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    context.state.ring = None  # the caller may be a worker itself
    _set_title(title, TEMPLATE_NAME)


def become_worker(ring: WorkerEnd, template: int, title: str, name: str) -> None:
    os.setsid()  # with `setpgid` alone, writing to the terminal could stop the worker
    die_with_parent()
    if os.getppid() != template:
        os._exit(1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(context.INTERRUPT, _on_interrupt)
    context.enter_worker(ring)
    report = threading.excepthook
    threading.excepthook = lambda died: None if died.exc_type is Interrupted else report(died)
    _set_title(title, name)


def _on_interrupt(signum: int, frame: object) -> None:
    """The caller wants the stack, and may have left an order on the row."""
    state = context.state
    if state.ring is None:
        return
    if state.ring.row.terminate:
        state.ring.row.terminate = False
        if signal.getsignal(signal.SIGTERM) is ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:  # The user's handler has raised, and that is no outcome of the job.
            state.leaving = True
            raise
    elif not state.leaving:
        stacks.write()
        context.on_interrupt(signum, frame)


def _before_fork() -> None:
    if context.state.ring is not None:  # so that `terminate()` cannot come before the child's handlers do
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)


def _after_fork_in_parent() -> None:
    if context.state.ring is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """A process that a job forks is no worker: it has the usual signals, and never reports the job."""
    if context.state.ring is not None:
        context.state.ring, context.state.leaving = None, True
        for signum, default in (signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL):
            if signal.getsignal(signum) is ignore:
                signal.signal(signum, default)
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)


def _set_title(title: str, name: str) -> None:
    """Show in `ps` and `top`. The title gets no more room than the command line had."""
    if not LINUX:
        return
    libc.prctl(_PR_SET_NAME, name.encode())
    start, end = _command_line()
    if room := end - start:
        text = "".join(filter(str.isprintable, title)).encode(errors="replace")
        ctypes.memmove(start, text[: room - 1].ljust(room, b"\0"), room)


@functools.cache
def _command_line() -> tuple[int, int]:
    """Where it begins and ends in memory, which a fork does not change."""
    # QEMU's user emulation makes this file up, and leaves these fields out.
    with contextlib.suppress(OSError, ValueError):
        start, end = tree.stat_of("self")[45:47]
        return int(start), int(end)
    return 0, 0
