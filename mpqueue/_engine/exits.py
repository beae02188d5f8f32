"""What becomes of open pools when the program ends, or forks."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from multiprocessing import util
from typing import Any

from .._state.forking import signals
from .engine import Engine

_open: dict[Engine, None] = {}
_hooked_in: int | None = None


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """While a pool starts, since a handler could leave half of it behind by raising, or submit to half of it.

    Blocking the signals would not do: another thread could take them, and Python would still run the handlers here.
    A held handler is called, and its signal not raised again, which an event loop would hear of for a second time.
    """
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as held, contextlib.ExitStack() as handlers:
        for signum, handler in signals.installed().items() if is_main else ():
            handlers.callback(signal.signal, signum, handler)
            signal.signal(signum, signals.Deferred(handler, partial(_call_later, held, handler)))
        yield


def _call_later(held: contextlib.ExitStack[Any], handler: signals.Handler, signum: int) -> None:
    held.callback(handler, signum, inspect.currentframe())


def register(engine: Engine) -> None:
    global _hooked_in
    _open[engine] = None
    engine.on_close.append(lambda: _open.pop(engine, None))
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        # The first comes before every `atexit` function, which may remove what the jobs need. The second comes
        # after the program's last thread, which may submit more; and in `multiprocessing`'s children too.
        with contextlib.suppress(RuntimeError):  # the program is ending already
            threading._register_atexit(_at_exit, False)  # type: ignore[attr-defined]  # noqa: SLF001
        util.Finalize(None, _at_exit, (True,), exitpriority=100)


def _at_exit(close: bool) -> None:
    # In a REPL, the last exception is not what ends the program.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    try:
        for engine in list(_open):
            engine.leave(error, close=close)
    except KeyboardInterrupt:
        for engine in list(_open):
            engine.stop(engine.settings.grace)
        raise


def _after_fork() -> None:
    while _open:
        with contextlib.suppress(BufferError):  # another thread was in the middle of a read
            _open.popitem()[0].disown()


os.register_at_fork(after_in_child=_after_fork)
