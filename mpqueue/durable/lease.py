"""A runner's own lease on its jobs."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import StoreError
from .liveness import About
from .store import Store
from .workers import Workers, start_thread


class LeaseKeeper:
    def __init__(self, store: Store, seconds: float, workers: Workers) -> None:
        self.runner = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(4).hex()}"
        """The name by which the store knows this runner."""
        self.taken = False
        """Whether a renewal has ever succeeded."""
        self._store = store
        self._seconds = seconds
        self._workers = workers
        self._about = ""
        self._restarts: object = None

    def update_processes(self) -> None:
        """Look up the workers' processes for the next renewal, if they may have changed."""
        if (restarts := self._workers.restarts()) != self._restarts:
            pids = self._workers.pids()
            self._restarts = None if None in pids else restarts
            self._about = str(About.of_this_process(pid for pid in pids if pid is not None))

    def renew(self) -> set[str]:
        """Take or extend the lease, and return the IDs of the jobs that it covers."""
        held = self._store.renew(self.runner, self._about, self._seconds)
        self.taken = True
        return held

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Renew from a thread too, in case a slow listener or a full pipe holds up the runner's loop."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self._seconds / 3):
                if self.taken:
                    with suppress(StoreError):  # the runner's loop reports the outage
                        self.renew()

        thread = start_thread("mpqueue-lease", beat)
        try:
            yield
        finally:
            done.set()
            thread.join()
