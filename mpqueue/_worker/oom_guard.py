"""Ends the largest worker just before memory runs out, where the kernel would then end the whole program.

The kernel kills all processes of a cgroup that has `memory.oom.group` set, if the limit that was reached is that
group's, one above it, or the machine's. The guard runs in the template, which never waits for the caller's GIL.
"""

from __future__ import annotations

import itertools
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping

from . import footprint, stacks, tree
from .cgroups import Usage, cgroups, machine_memory
from .pausing import Pause

_FASTEST = 8 << 30  # bytes a second that a worker is taken to be able to fill
_SHORTEST_LOOK = 0.002
_RECENT = 0.06
_LEAST = 8 << 20
_RESPITE = 0.05  # after a shortage that is not the workers' doing
_STACK_WAIT, _EXIT_WAIT = 0.003, 1.0


class OomGuard:
    def __init__(self, on_kill: Callable[[int, int], object], root: str = "") -> None:
        """`on_kill` gets the index of the worker that is about to be killed, and its bytes."""
        self._on_kill, self._root = on_kill, root
        self._groups = [group for group in cgroups(root) if group.version == 2]
        self._fatal = list(
            itertools.dropwhile(lambda each: not each.number("memory.oom.group"), self._groups)
        )
        self._recent: deque[tuple[float, int]] = deque()

    def check(self, workers: Mapping[int, int], now: float) -> float:
        """Takes the workers' pids by their indexes. Returns the seconds until the next look is due."""
        if not (self._fatal and workers):
            return math.inf
        usage, recent = self._tightest(), self._recent
        recent.append((now, usage.free))
        while recent[0][0] < now - _RECENT:
            recent.popleft()
        # A program may live close to its limit. It is in danger once it could not take as much again as it just has.
        taken = max(free for _, free in recent) - usage.free
        if taken and usage.free < (reserve := max(_LEAST, min(taken, usage.limit // 8))):
            recent.clear()
            return _SHORTEST_LOOK if self._kill_largest(workers, taken, reserve) else _RESPITE
        return max(_SHORTEST_LOOK, usage.free / (_FASTEST * len(workers)))

    def _tightest(self) -> Usage:
        """Of the fatal limits, the one with the least room. What can still be swapped out counts as free."""
        machine = machine_memory(self._root)
        swap = machine.get("SwapFree:", 0)
        for group in self._groups if swap else ():
            if (most := group.number("memory.swap.max")) is not None:
                swap = min(swap, max(0, most - (group.number("memory.swap.current") or 0)))
        total = machine.get("MemTotal:", 1 << 62)
        whole = Usage(total, total - machine.get("MemAvailable:", total))
        usages = whole, *filter(None, (group.usage() for group in self._fatal))
        limit, used = min(usages, key=lambda each: each.free)
        return Usage(limit + swap, used)

    def _kill_largest(self, workers: Mapping[int, int], taken: int, reserve: int) -> bool:
        """All workers stand still meanwhile, since to measure them takes long enough for one to reach the limit."""
        pause = Pause()
        pause.include(workers.values())
        sizes = {index: footprint.of(pid) for index, pid in workers.items()}
        largest = max(sizes, key=sizes.__getitem__)
        to_blame = sizes[largest] >= _LEAST and sum(sizes.values()) >= taken // 2
        # The first look may have fallen between two of the kernel's counts, or another pool may have made room since.
        if kills := to_blame and self._tightest().free < reserve:
            self._on_kill(largest, sizes[largest])
            _kill(workers[largest])
        pause.end()
        return kills


def _kill(worker: int) -> None:
    """Return once its memory is free."""
    family = [worker]
    for pid in family:
        family += tree.children(pid)
    tree.send(worker, stacks.FORCE)
    tree.send(worker, signal.SIGCONT)
    time.sleep(_STACK_WAIT)
    tree.kill_group(worker)
    for pid in family:
        tree.send(pid, signal.SIGKILL)
    tree.await_end(family, _EXIT_WAIT)
