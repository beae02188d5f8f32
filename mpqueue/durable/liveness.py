"""Whether another runner is alive: by its processes if it is on this machine, else by its lease."""

from __future__ import annotations

import json
import math
import os
import socket
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from .store import STATES, Lease, Store, record_of

LAPSE_GRACE = 0.5
"""The fewest seconds that a runner gets to renew a lapsed lease. After an outage of the store, all have lapsed."""


class About(NamedTuple):
    """What a runner tells the store of itself."""

    host: str
    machine: str
    """Equal for two runners only if a PID means the same to both."""
    processes: list[tuple[int, str | None]]
    """The runner and then its workers, each with its start time, because PIDs are reused."""

    @classmethod
    def of_this_process(cls, workers: Iterable[int]) -> About:
        return cls(
            socket.gethostname(), _machine(), [(pid, _start_time(pid)) for pid in (os.getpid(), *workers)]
        )

    @classmethod
    def of(cls, lease: Lease) -> About:
        return cls(**json.loads(lease.about))

    def __str__(self) -> str:
        return json.dumps(self._asdict())

    def gone(self, *, workers_too: bool) -> bool:
        """Whether the processes have ended. This is `False` on another machine, where nothing is known."""
        processes = self.processes if workers_too else self.processes[:1]
        return self.machine == _machine() and not any(
            _is_alive(pid, start_time) for pid, start_time in processes
        )


def seems_alive(lease: Lease) -> bool:
    return not lease.lapsed and not About.of(lease).gone(workers_too=False)


def may_go_on(lease: Lease) -> bool:
    """Whether the runner seems alive, or is on this machine and only stopped, as by Ctrl-Z."""
    about = About.of(lease)
    return not about.gone(workers_too=False) and (not lease.lapsed or about.machine == _machine())


def kill_paused_workers(lease: Lease) -> None:
    """Call this before taking a silent runner's jobs. It acts on this machine only.

    A job that was paused with its runner would wake beside the finished work of its next attempt. It would
    write over that, or remove it as `gzip` does when it is told to end.
    """
    from .._worker import tree  # a process that only pushes never needs it

    about = About.of(lease)
    for pid, start_time in about.processes[1:] if about.machine == _machine() else ():
        if _is_alive(pid, start_time) and tree.is_stopped(pid):
            tree.kill_each(tree.descendants(pid))
            tree.kill_group(pid)


def requeue(store: Store, job_id: str) -> bool:
    """Make the job `todo`, unless it is missing or a live runner has it."""
    holder = record.runner if (record := record_of(store, job_id)) else None
    for lease in store.leases() if holder else ():
        if lease.runner == holder and not seems_alive(lease):
            kill_paused_workers(lease)
            store.dismiss(lease.runner)
    return bool(store.move([job_id], [state for state in STATES if state != "running"], "todo"))


class _LastSeen(NamedTuple):
    ends: float
    renewed_after: float
    dead_at: float = math.inf
    """When its grace ends, if its lease has lapsed."""


class Peers:
    """One runner's view of the others, from one check of the leases to the next."""

    def __init__(self, me: str, lease: float) -> None:
        self._me, self._lease = me, lease
        self._checked_at = 0.0
        self._seen: dict[str, _LastSeen] = {}

    def dead(self, leases: Iterable[Lease], now: float) -> list[Lease]:
        # What has kept this runner from the store may have kept the others too, so they get as long to come back.
        grace = max(LAPSE_GRACE, min(now - (self._checked_at or now), self._lease))
        earlier, self._seen, dead = self._seen, {}, []
        for lease in leases:
            if lease.runner == self._me:
                continue
            seen = earlier.get(lease.runner, _LastSeen(lease.ends, 0.0))
            if seen.ends != lease.ends:
                seen = _LastSeen(lease.ends, self._checked_at)
            if lease.lapsed and seen.dead_at == math.inf:
                seen = seen._replace(dead_at=now + grace)
            if now >= seen.dead_at or About.of(lease).gone(workers_too=True):
                dead.append(lease)
            else:
                self._seen[lease.runner] = seen
        self._checked_at = now
        return dead

    def all_renewed_since(self, moment: float) -> bool:
        return self._checked_at > moment and all(seen.renewed_after > moment for seen in self._seen.values())


@cache
def _machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        import psutil

        return f"{socket.gethostname()} {psutil.boot_time()}"


def _is_alive(pid: int, start_time: str | None) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # the process is another user's, and its details may be hidden
        return _start_time(pid) in (start_time, None)
    return start_time is not None and _start_time(pid) == start_time


def _start_time(pid: int) -> str | None:
    """When the process started, or `None` if it is gone or a zombie."""
    if not os.path.exists("/proc/self/stat"):
        import psutil

        try:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
        except psutil.Error:
            return None
    # The field counts ticks since the boot. psutil adds the time of the boot, which moves when the clock is set.
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
