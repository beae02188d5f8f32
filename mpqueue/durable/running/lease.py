"""A runner's own lease on its jobs."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..._engine.callbacks import OwnThread
from ...errors import StoreError
from ..liveness import About
from ..store import Store
from .workers import Crews


class LeaseKeeper:
    def __init__(self, store: Store, seconds: float, workers: Crews) -> None:
        self.runner = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(4).hex()}"
        """The name by which the store knows this runner."""
        self.taken = False
        """Whether a renewal has ever succeeded."""
        self._store = store
        self._seconds = seconds
        self._workers = workers
        self._about = ""

    def update_processes(self) -> None:
        """Look up the workers' processes for the next renewal."""
        self._about = str(About.of_this_process(self._workers.pids()))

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

        (thread := OwnThread("mpqueue-lease", beat)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
