"""The thread that moves jobs along when no other does, and that closes the pool."""

from __future__ import annotations

import contextlib
import math
import os
import select
import time
from typing import Any

from .._channel.layout import DRY, URGENT, Descriptors, Layout
from .._channel.ring import CallerEnd
from .._state.caller import CallerState
from .._worker import context
from .courier import OwnThread
from .crew import Crew
from .dispatch import Dispatcher
from .fault import Fault
from .launch import launch
from .lifetime import signals_held
from .settings import Settings
from .supervisor import Supervisor

_DOZE = 0.002
_PARK_AFTER = 1.0


def open_pool(settings: Settings) -> Dispatcher:
    """Make the segment of a pool. Its processes and threads start at its first use."""
    layout = Layout(settings.workers, tuple(settings.queues.values()), settings.slots)
    with contextlib.ExitStack() as undo:
        fds = Descriptors.open(layout)
        undo.callback(fds.close)
        ring = CallerEnd(layout, fds)
        undo.pop_all()
    return Dispatcher(settings, CallerState((fds.arena, fds.spill), settings.workers), ring, _start)


def _start(ledger: Dispatcher, first_job: Any) -> None:
    if context.state.loading and context.state.ring is not None:
        raise RuntimeError(
            "a module uses a Pool when it is imported, and a worker has to import it, which would never end. "
            "Use the Pool in a function, or under `if __name__ == '__main__':`"
        )
    name, ring = ledger.settings.name, ledger.ring
    with signals_held(), contextlib.ExitStack() as undo:
        template = launch(ledger.settings, ledger.codec, ring.layout, ring.fds, first_job)
        undo.callback(template.end)
        ledger.crew = Crew(ledger, template)
        monitor = _Monitor(ledger)
        for courier, job in (ledger.courier, "courier"), (ledger.callbacks, "callbacks"):
            courier.start(f"{name}-{job}", monitor.on_courier_idle)
            undo.callback(courier.stop)
        ledger.monitor = OwnThread(f"{name}-monitor", monitor.run)
        ledger.monitor.start()
        ledger.started = True
        undo.pop_all()


class _Monitor:
    def __init__(self, ledger: Dispatcher) -> None:
        self._ledger, self._crew = ledger, ledger.crew
        self._supervisor = Supervisor(ledger)
        self._busy_at = time.monotonic()
        self._look_at = 0.0
        self._stopping = False

    def on_courier_idle(self) -> None:
        ledger = self._ledger
        ledger.callbacks.nudge()
        if ledger.watchers or ledger.closing or ledger.maps:
            ledger.poke()

    def run(self) -> None:
        try:
            self._serve()
        except BaseException as error:  # a fault of mpqueue's own, or no memory: never a hang
            with self._ledger.mutex:
                self._crew.abandon("the pool's monitor failed", None, Fault.of(error))
                self._ledger.closing = self._ledger.cancelling = True
                self._ledger.cancel_all_waiting()
                for each in list(self._ledger.maps):
                    each.advance()
            raise
        finally:
            self._close()

    def _serve(self) -> None:
        ledger, crew = self._ledger, self._crew
        bell, link = ledger.ring.fds.bell_read, crew.template.link.fileno()
        poller = select.poll()
        poller.register(bell, select.POLLIN)
        poller.register(link, select.POLLIN)
        timeout = 0.0
        while True:
            for fd, _ in poller.poll(None if timeout == math.inf else timeout * 1000):
                if fd == bell:
                    os.read(bell, 1 << 16)
                    continue
                crew.hear_template()
                if crew.template.link.closed:
                    poller.unregister(link)
            with ledger.mutex:
                timeout = self._step(time.monotonic())
                if ledger.sealed and crew.is_gone():
                    ledger.harvest(URGENT)  # the workers' last words
                    return
            ledger.courier.nudge()
            ledger.callbacks.nudge()
            for tell in list(ledger.watchers):
                tell(None)

    def _step(self, now: float) -> float:
        """Do what is due, and return the seconds until more is."""
        ledger = self._ledger
        harvested = ledger.harvest(URGENT | DRY if any(ledger.backlogs) else URGENT)
        if ledger.cancelling and not ledger.cancelled:
            ledger.cancel_all_waiting()
        ledger.release_retries(now)
        if ledger.stop_at is not None and not self._stopping:
            self._stopping = True
            ledger.ring.announce_stop()
        if now >= self._look_at or ledger.closing or ledger.doomed:
            ledger.doomed = False
            self._look_at = now + min(self._supervisor.supervise(now), ledger.tick)
        self._look_at = min(self._look_at, now + ledger.tick)
        for each in list(ledger.maps):
            each.advance()
        ledger.feed()
        if ledger.closing and not ledger.sealed and ledger.is_idle():
            ledger.sealed = True
            self._crew.dismiss()
        if ledger.doomed:
            return 0
        doze = ledger.listen(harvested)
        if doze is None:
            return 0
        if harvested or ledger.closing or not ledger.is_idle():
            self._busy_at = now
        elif now - self._busy_at > _PARK_AFTER:
            return self._park()
        wake_at = min(self._look_at, ledger.retries[0][0] if ledger.retries else math.inf)
        return min(max(0, wake_at - now), _DOZE if doze else math.inf)

    def _park(self) -> float:
        """An idle pool gives its memory back, and takes no CPU."""
        ledger = self._ledger
        if not ledger.parked:
            ledger.parked, ledger.tick = True, ledger.usual_tick
            ledger.open = [0] * len(ledger.open)  # Ctrl-C between two counts may have left one wrong
            ledger.codec.trim()
            ledger.codec.arena.trim_workers()
        return math.inf

    def _close(self) -> None:
        ledger = self._ledger
        ledger.closing = ledger.sealed = True
        try:
            self._crew.template.end()
            for task in ledger.on_close:
                ledger.courier.post(task)
            ledger.courier.stop()
            ledger.callbacks.stop()
            ledger.codec.close()
            ledger.codec.trim()  # shared arrays may keep the arena's files alive
            ledger.codec.arena.trim_workers()
        finally:
            with ledger.mutex:
                ledger.release()
            for tell in list(ledger.watchers):
                tell(None)
