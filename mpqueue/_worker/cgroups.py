"""The control groups that limit this process's memory and CPU time. `root` is where the system's files are."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from .._tuples import NamedTuple


class Usage(NamedTuple):
    limit: int
    used: int
    """Less the caches, which the kernel drops before it kills anything."""

    @property
    def free(self) -> int:
        return self.limit - self.used


class Cgroup(NamedTuple):
    folder: str
    version: int

    def number(self, file: str) -> int | None:
        """`None` if there is no such file, or it has the word "max"."""
        text = read(f"{self.folder}/{file}").strip()
        return int(text) if text.isdigit() else None

    def usage(self) -> Usage | None:
        """`None` if it has no limit."""
        limit_file, usage_file, caches = _FILES[self.version]
        if (limit := self.number(limit_file)) is None or (used := self.number(usage_file)) is None:
            return None
        stat = _table(f"{self.folder}/memory.stat")
        return Usage(limit, used - sum(stat.get(cache, 0) for cache in caches))


# The entry "file" would not do for the caches, since it includes shared memory.
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def cgroups(root: str = "", controller: str = "memory") -> Iterator[Cgroup]:
    """This process's group, and then those above it."""
    for line in read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, version = (f"/{controller}", 1) if controllers else ("", 2)
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                yield Cgroup(f"{root}/sys/fs/cgroup{mount}{'/'.join(parts[:depth])}", version)


def within_limits(free: int, root: str = "") -> int:
    """How much of the machine's free memory this process may still take."""
    limits = (usage.free for group in cgroups(root) if (usage := group.usage()))
    return max(0, min([free, *limits]))


def machine_memory(root: str = "") -> dict[str, int]:
    """Linux's figures in bytes, by names such as "MemTotal:"."""
    return {name: size << 10 for name, size in _table(f"{root}/proc/meminfo").items()}


def _table(path: str) -> dict[str, int]:
    """A file whose lines each begin with a name and a number."""
    return {name: int(number) for name, number, *_ in map(str.split, read(path).splitlines())}


def read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
