"""How a pool ends: by a drain, a shutdown, a stop, the end of the program, or a fork."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import util

from .._state.signals import Deferred
from ..errors import StillRunning
from .ledger import Ledger

_OWNER_PATIENCE = 1.0
_KILL_WAIT = 1.0
_HELD = signal.SIGINT, signal.SIGTERM, signal.SIGALRM

_open: dict[Ledger, None] = {}
_hooked_in: int | None = None


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """While a pool starts, since a handler that raised in the middle would leave half of it behind.

    Blocking the signals would not do: another thread could take them, and Python would still run the handlers here.
    """
    with contextlib.ExitStack() as held, contextlib.ExitStack() as handlers:
        for signum in _HELD if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(signum)):
                handlers.callback(signal.signal, signum, handler)
                signal.signal(
                    signum, Deferred(handler, lambda signum: held.callback(signal.raise_signal, signum))
                )
        yield


def register(ledger: Ledger) -> None:
    global _hooked_in
    _open[ledger] = None
    ledger.on_close.append(lambda: _open.pop(ledger, None))
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        # The first comes before every `atexit` function, which may remove what the jobs need. The second comes
        # after the program's last thread, which may submit more; and in `multiprocessing`'s children too.
        with contextlib.suppress(RuntimeError):  # the program is ending already
            threading._register_atexit(_at_exit, False)  # type: ignore[attr-defined]
        util.Finalize(None, _at_exit, (True,), exitpriority=100)


@contextlib.contextmanager
def draining(ledger: Ledger) -> Iterator[None]:
    """While this lasts, maps run past their readers, and this thread may submit though the pool is closing."""
    ledger.insiders.append(me := threading.get_ident())
    try:
        yield
    finally:
        ledger.insiders.remove(me)


def drain_step(ledger: Ledger, seconds: float) -> bool:
    """Feed the open maps for about that long each. Returns whether all jobs have ended."""
    for each in list(ledger.maps):
        # An input may be bound to the thread that reads the map, so that thread gets the first chance.
        ours = each.owner is threading.current_thread() or not each.owner.is_alive()
        if ours or time.monotonic() - each.fed_at > _OWNER_PATIENCE:
            each.owner = threading.current_thread()
            each.feed(seconds)
    return ledger.is_idle()


def drain(ledger: Ledger, timeout: float | None) -> None:
    ledger.refuse_to_deadlock()
    if _is_feeding(ledger):
        raise RuntimeError("cannot drain a pool from the input of one of its maps")
    with draining(ledger):
        if not ledger.await_progress(lambda: drain_step(ledger, 0.02), timeout):
            raise StillRunning(f"pool {ledger.settings.name!r} has not drained within {timeout} s")
    ledger.note_drain()


def begin_closing(ledger: Ledger) -> None:
    """Takes no lock, since the garbage collector may call it anywhere."""
    if not ledger.foreign:
        ledger.closing = True
        ledger.poke()


def shutdown(ledger: Ledger, *, wait: bool, cancel: bool) -> None:
    if ledger.foreign:
        return
    if cancel:
        ledger.closing = ledger.cancelling = True
        ledger.poke()
        if not ledger.cannot_wait_here():
            ledger.await_progress(lambda: ledger.cancelled or ledger.sealed, None)
    begin_closing(ledger)
    if wait and _may_wait(ledger) and not _is_feeding(ledger):
        drain(ledger, None)
        ledger.await_closed(None)


def begin_stop(ledger: Ledger, grace: float) -> None:
    if not ledger.foreign:
        ledger.closing = ledger.cancelling = True
        stop_at = time.monotonic() + grace
        ledger.stop_at = stop_at if ledger.stop_at is None else min(stop_at, ledger.stop_at)
        ledger.poke()


def stop(ledger: Ledger, grace: float) -> None:
    try:
        begin_stop(ledger, grace)
        if _may_wait(ledger):
            ledger.await_closed(None)
    except KeyboardInterrupt:  # a second Ctrl-C does not wait for critical sections
        begin_stop(ledger, 0)
        ledger.await_closed(_KILL_WAIT)
        raise


def leave(ledger: Ledger, error: BaseException | None, *, close: bool = True) -> None:
    """The `with` block, or the program, is ending; because of `error`, if there is one."""
    if isinstance(error, KeyboardInterrupt) or (ledger.endless and close):
        return stop(ledger, ledger.settings.grace)
    try:
        if error is not None:
            cancel_maps(ledger)
        if close:
            shutdown(ledger, wait=True, cancel=False)
        elif not ledger.endless:
            drain(ledger, None)
    except KeyboardInterrupt:
        stop(ledger, ledger.settings.grace)
        raise


def cancel_maps(ledger: Ledger) -> None:
    for each in list(ledger.maps):
        each.cancel()


def _may_wait(ledger: Ledger) -> bool:
    """A callback, listener or signal handler may close the pool, but the closing waits for it to return."""
    return not ledger.cannot_wait_here() and threading.get_ident() != ledger.callbacks.ident


def _is_feeding(ledger: Ledger) -> bool:
    return any(each.feeder == threading.get_ident() for each in list(ledger.maps))


def _at_exit(close: bool) -> None:
    # In a REPL, the last exception is not what ends the program.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    try:
        for ledger in list(_open):
            leave(ledger, error, close=close)
    except KeyboardInterrupt:
        for ledger in list(_open):
            stop(ledger, ledger.settings.grace)
        raise


def _after_fork() -> None:
    while _open:
        with contextlib.suppress(BufferError):  # another thread was in the middle of a read
            _open.popitem()[0].disown()


os.register_at_fork(after_in_child=_after_fork)
