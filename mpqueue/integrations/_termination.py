"""How `multiprocessing.Pool` ends its workers: by SIGTERM, so that a handler which they have installed runs."""

from __future__ import annotations

import signal

from mpqueue._engine.lifecycle import State
from mpqueue._engine.process_engine import ProcessEngine

_HANDLER_TIME = 5.0


class TerminableEngine(ProcessEngine):
    terminated = False

    def stop(self, grace: float) -> None:
        """The end of the program calls this too."""
        first, self.terminated = not self.terminated, True
        if not (first and self._processes) or self.lifecycle.inherited:
            return super().stop(grace)
        self._processes.end_all(signal.SIGTERM)  # first, or idle workers would be dismissed without it
        self.advance(State.STOPPING)
        if self.may_await_closing(feeding=True):
            try:
                self.await_closed(_HANDLER_TIME)
            finally:
                super().stop(grace)
