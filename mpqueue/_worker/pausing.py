"""Stops the workers and their programs for as long as the caller is stopped, as by Ctrl-Z.

Workers lead sessions of their own, so the terminal's signals do not reach them. A handler in the caller could pass
those on, but only from the main thread, and only between bytecodes. So the template looks at the caller's state.
"""

from __future__ import annotations

import signal
from collections.abc import Iterable

from . import tree
from .process import TEMPLATE_NAME


class Pause:
    """The processes that have been stopped, until `end`."""

    def __init__(self) -> None:
        self._stopped: dict[int, list[int]] = {}

    def include(self, workers: Iterable[int]) -> None:
        for worker in workers:
            if worker not in self._stopped:
                tree.send_to_group(worker, signal.SIGSTOP)
                self._stopped[worker] = _stop_family(worker)

    def end(self) -> None:
        for worker, family in self._stopped.items():
            for pid in reversed(family):
                tree.send(pid, signal.SIGCONT)
            tree.send_to_group(worker, signal.SIGCONT)


def _stop_family(worker: int) -> list[int]:
    """Each is stopped before its children are listed, so that it cannot start one unseen."""
    family = [worker]
    for pid in family:
        tree.send(pid, signal.SIGSTOP)
        # The template of a job's own pool has to see the stop, in order to pause that pool's time limits.
        family += [child for child in tree.children(pid) if tree.name_of(child) != TEMPLATE_NAME]
    return family
